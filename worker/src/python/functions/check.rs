//! Imports a submission's functions, in their sandbox, to find their mistakes and their packages before anything is run.

use std::collections::HashSet;
use std::time::Duration;

use evalq_core::diagnostics::Diagnostics;
use evalq_core::plan::package_name;
use evalq_core::transcript::ToolKind;
use evalq_evalfile::json_schema::Schema;
use evalq_evalfile::submission::Submission;

use super::tool::Definition;
use super::{confine, pool};
use crate::python::confined::EvalFile;
use crate::python::{Access, Failure, Interpreter, Request};

const IMPORT_TIMEOUT: Duration = Duration::from_secs(180);

/// Gives the eval's mistakes, and adds the versions of the packages that it imports to its `python.packages`. An error
/// means that this machine cannot run functions.
pub async fn check_functions(submission: &mut Submission) -> anyhow::Result<Diagnostics> {
    let Some(python) = &submission.eval.python else { return Ok(Diagnostics(Vec::new())) };
    let plan = submission.compile(&Default::default());
    let (mut functions, mut seen, mut mistakes) = (plan.functions(), HashSet::new(), Vec::new());
    functions.retain(|it| seen.insert((it.function, it.kind as u8, it.has_schema)));
    if functions.is_empty() {
        return Ok(Diagnostics(mistakes));
    }
    let files = submission.assets.iter().filter(|asset| python.files.contains(&asset.name));
    let files = files.map(|asset| EvalFile { name: asset.name.clone(), kind: asset.kind, copy: asset.file.clone() });
    let pool = pool(confine(files.collect()).await?, Default::default())?.with_size(1);
    for used in &functions {
        let request = Request { name: used.function, timeout: Some(IMPORT_TIMEOUT), ..Request::new("check", used) };
        let mistake = match pool.request::<Option<Definition>>(request, Access::None).await {
            Ok(definition) => match definition.map(ToolKind::from) {
                Some(ToolKind::Function { schema, .. }) => Schema::compile(&schema).err(),
                _ => None,
            },
            Err(Failure::Trial(error)) => return Err(error.into()),
            Err(Failure::Raised { kind, message }) if kind == "invalid" => Some(message),
            Err(failure) => Some(format!("importing it failed: {failure}")),
        };
        mistakes.extend(mistake.map(|why| submission.places.diagnostic(&used.key, why)));
    }
    if mistakes.is_empty() {
        let imported: Vec<String> = pool.request(Request::new("distributions", &()), Access::None).await?;
        let (installed, python) = (Interpreter::find().await?.packages, submission.eval.python.get_or_insert_default());
        python.packages = python.packages.iter().map(|(name, version)| (package_name(name), version.clone())).collect();
        for name in imported.iter().map(|name| package_name(name)) {
            if let Some(version) = installed.get(&name) {
                python.packages.entry(name).or_insert(version.clone());
            }
        }
    }
    Ok(Diagnostics(mistakes))
}
