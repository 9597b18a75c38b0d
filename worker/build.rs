//! Lists the files of the Python package, which the worker embeds for its hosts.

use std::error::Error;
use std::path::PathBuf;
use std::{env, fs};

fn main() -> Result<(), Box<dyn Error>> {
    let root = PathBuf::from(env::var("CARGO_MANIFEST_DIR")?).join("python").canonicalize()?;
    println!("cargo::rerun-if-changed={}", root.display());
    let (mut folders, mut entries) = (vec![root.clone()], Vec::new());
    while let Some(folder) = folders.pop() {
        for entry in fs::read_dir(folder)? {
            let path = entry?.path();
            if path.is_dir() {
                folders.push(path);
            } else if path.extension().is_some_and(|extension| extension == "py") {
                entries.push(format!("({:?}, include_str!({path:?})),", path.strip_prefix(&root)?));
            }
        }
    }
    entries.sort();
    Ok(fs::write(PathBuf::from(env::var("OUT_DIR")?).join("python_files.rs"), format!("&[{}]", entries.concat()))?)
}
