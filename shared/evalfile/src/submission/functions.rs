//! The files that an eval's Python functions see. They are listed in `python.files`, and sent as assets.

use std::fs;
use std::path::Path;

use evalq_core::files::asset_name;
use evalq_core::plan::split_function;
use indexmap::IndexSet;

use super::assets::Assets;
use crate::dataset::Problem;
use crate::spec::{AssetUse, Eval};
use crate::template::is_template;

/// Adds each function's file, the modules beside it, and the `files` that are the same for every sample.
pub(super) fn add_files(eval: &mut Eval, assets: &mut Assets) -> Result<(), Problem> {
    let plan = eval.clone().compile(&Default::default());
    let (functions, mut files, mut folders) = (plan.functions(), IndexSet::new(), IndexSet::new());
    for (n, file) in eval.python.iter().flat_map(|python| &python.files).enumerate() {
        let key = ["python", "files", &n.to_string()];
        assets.require(file, AssetUse::Anything).map_err(|cause| Problem::at(&key, cause))?;
        files.insert(asset_name(file));
    }
    if functions.is_empty() {
        return Ok(());
    }
    for used in functions {
        let file = asset_name(split_function(used.function).unwrap_or_default().0);
        assets.require(&file, AssetUse::Module).map_err(|cause| Problem::at(&used.key, cause))?;
        let folder = file.rsplit_once('/').map_or(".", |(folder, _)| folder).to_owned();
        let beside = if folders.insert(folder.clone()) { modules_in(&folder, assets) } else { Vec::new() };
        for module in beside {
            assets.require(&module, AssetUse::Module).map_err(|cause| Problem::at(&used.key, cause))?;
            files.insert(module);
        }
        files.insert(file);
    }
    // Where one of these is missing, its own key says so.
    let named = eval.uses("").files.into_iter().filter(|file| file.wanted == AssetUse::Anything);
    let named = named.filter(|file| !is_template(file.name) && !file.name.split('/').any(|part| part == ".."));
    files.extend(named.filter(|file| assets.require(file.name, file.wanted).is_ok()).map(|file| asset_name(file.name)));
    eval.python.get_or_insert_default().files = files.into_iter().collect();
    Ok(())
}

fn is_module(path: &Path) -> bool {
    path.extension().is_some_and(|it| it == "py")
}

/// The `.py` files in a folder and in its packages, less links to other kinds of file.
/// A server finds none, since an upload lists them already.
fn modules_in(folder: &str, assets: &Assets) -> Vec<String> {
    let entries = assets.locate(folder).and_then(fs::read_dir).into_iter().flatten().flatten();
    let mut modules = Vec::new();
    for entry in entries {
        let Some(name) = entry.file_name().to_str().filter(|name| !name.starts_with('.')).map(String::from) else {
            continue;
        };
        let path = asset_name(&format!("{folder}/{name}"));
        if entry.file_type().is_ok_and(|kind| kind.is_dir()) && entry.path().join("__init__.py").is_file() {
            modules.extend(modules_in(&path, assets));
        } else if is_module(Path::new(&name))
            && assets.locate(&path).is_ok_and(|real| is_module(&real) && real.is_file())
        {
            modules.push(path);
        }
    }
    modules.sort_unstable();
    modules
}
