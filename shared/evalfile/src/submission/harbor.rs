//! Finds the Harbor tasks that the command line or an eval file names, and adds them to the eval.

use std::path::Path;

use evalq_core::diagnostics::{Diagnostic, Diagnostics, excerpt};
use evalq_core::files::asset_name;

use super::Assets;
use crate::harbor::{self, ImportReport, Source};
use crate::options::Options;
use crate::spec::Draft;
use crate::task_source::{self, TaskSet};

/// Where the tasks that an eval file fetches seem to lie beside it.
const FETCHED: &str = ".fetched/";

/// `path` is a folder of tasks, or the eval's file. `None` if the eval has no Harbor tasks.
pub(super) fn add_tasks(
    draft: &mut Draft,
    path: &Path,
    assets: &mut Assets,
    fetched: &mut Option<TaskSet>,
    options: &Options,
) -> Result<Option<ImportReport>, Diagnostics> {
    if path.is_dir() {
        return harbor::add_tasks(draft, Source { root: path, prefix: "" }, assets, options).map(Some);
    } else if !draft.places().has(&["harbor"]) {
        let flags = [
            ("--oracle", options.oracle),
            ("--skip-unsupported", options.skip_unsupported),
            ("--registry", options.registry.is_some()),
        ];
        let Some((flag, _)) = flags.into_iter().find(|(_, is_given)| *is_given) else { return Ok(None) };
        let message = format!("{flag} is for Harbor tasks; name their folder, or an eval file that has `harbor`");
        return Err(Diagnostic::in_file(path.display(), message).into());
    }
    draft.faults_so_far()?;
    let (written, places) = (draft.eval.harbor.take().unwrap_or_default(), draft.places().clone());
    let refuse =
        |cause: &dyn std::fmt::Display| places.diagnostic(&["harbor"], format!("`{}`: {cause}", excerpt(&written)));
    if written.starts_with("file://") {
        return Err(
            refuse(&"an eval file cannot name a repository on this machine; give it on the command line").into()
        );
    }
    *fetched = task_source::fetch(written.as_ref(), options.registry.as_deref())?;
    if let Some(TaskSet { folder, .. }) = fetched {
        assets.mount(FETCHED, folder.canonicalize().map_err(|error| refuse(&error))?);
        return harbor::add_tasks(draft, Source { root: folder, prefix: FETCHED }, assets, options).map(Some);
    }
    let real = assets.locate(&written).map_err(|error| refuse(&error))?;
    if !real.is_dir() {
        return Err(refuse(&"this is not a folder").into());
    }
    let name = asset_name(&written);
    let prefix = if name == "." { String::new() } else { format!("{name}/") };
    assets.mount(&prefix, real);
    let root = super::folder_of(path).join(&name);
    harbor::add_tasks(draft, Source { root: &root, prefix: &prefix }, assets, options).map(Some)
}
