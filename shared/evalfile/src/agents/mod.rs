//! Finds the recipe of each named agent, and pins it in the eval. The built-in ones are the files beside this.

use std::fs;
use std::sync::LazyLock;

use evalq_core::diagnostics::{Diagnostic, Diagnostics, excerpt, suggest};
use evalq_core::plan::{AgentInput, Package, Recipe};
use indexmap::IndexMap;

use crate::settings::user_folder;
use crate::spec::{self, Eval, Format, Places};

const BUILT_IN: [(&str, &str); 5] = [
    ("codex", include_str!("codex.yaml")),
    ("claude-code", include_str!("claude-code.yaml")),
    ("mini-swe-agent", include_str!("mini-swe-agent.yaml")),
    ("openhands", include_str!("openhands.yaml")),
    ("aider", include_str!("aider.yaml")),
];

/// Where recipes are looked for, after the eval's own.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Lookup {
    /// The user's folder, then the built-in ones.
    Local,
    /// For a coordinator, which reads no file for a submitter.
    BuiltIn,
}

fn built_in(name: &str) -> Option<Result<Recipe, Diagnostics>> {
    let (_, text) = BUILT_IN.iter().find(|(known, _)| *known == name)?;
    Some(spec::parse_recipe(name, text.as_bytes(), Format::Yaml))
}

/// Whether a built-in recipe installs just this, when it is asked for no other version.
pub fn is_built_in(package: &Package) -> bool {
    static PACKAGES: LazyLock<Vec<Package>> =
        LazyLock::new(|| BUILT_IN.iter().filter_map(|(name, _)| Some(built_in(name)?.ok()?.package(None))).collect());
    PACKAGES.contains(package)
}

/// `None` if there is no recipe of this name, which has passed validation.
pub fn find(name: &str, lookup: Lookup) -> Result<Option<Recipe>, Diagnostics> {
    if let Some(folder) = user_folder("XDG_CONFIG_HOME", ".config").filter(|_| lookup == Lookup::Local) {
        let path = folder.join(format!("agents/{name}.yaml"));
        match fs::read(&path) {
            Ok(bytes) => return spec::parse_recipe(&path.display().to_string(), &bytes, Format::Yaml).map(Some),
            // A process may have been given a home that is not its own.
            Err(_) if !path.exists() => {}
            Err(error) => return Err(Diagnostic::in_file(path.display(), error).into()),
        }
    }
    built_in(name).transpose()
}

/// Leaves in `recipes` just those that the eval's agents name, and refuses an agent that cannot take what it is given.
pub(crate) fn pin(eval: &mut Eval, places: &Places, lookup: Lookup) -> Result<(), Diagnostics> {
    let (mut pinned, mut diagnostics) = (IndexMap::<String, Recipe>::new(), Vec::new());
    for parts in eval.parts() {
        let Some((agent, (name, _))) = parts.agent.and_then(|agent| Some((agent, agent.recipe()?))) else { continue };
        if !pinned.contains_key(name) {
            let found = eval.recipes.get(name).map_or_else(|| find(name, lookup), |own| Ok(Some(own.clone())))?;
            let recipe = found.ok_or_else(|| places.diagnostic(&parts.key_of(&["agent"]), unknown(name, eval)))?;
            if eval.model.is_none() {
                let message = format!("the agent `{name}` needs a model; name one, or pass --model");
                diagnostics.push(places.diagnostic(&["model"], message));
            }
            if eval.system.is_some() && !recipe.takes.contains(&AgentInput::System) {
                diagnostics.push(places.diagnostic(&["system"], format!("the agent `{name}` cannot take a `system`")));
            }
            pinned.insert(name.into(), recipe);
        }
        let lack = pinned[name].lacks(agent);
        diagnostics.extend(lack.map(|(key, why)| places.diagnostic(&parts.key_of(&["agent", key]), why)));
    }
    eval.recipes = pinned;
    if diagnostics.is_empty() { Ok(()) } else { Err(Diagnostics(diagnostics)) }
}

fn unknown(name: &str, eval: &Eval) -> String {
    let built_in = BUILT_IN.map(|(name, _)| name);
    let hint = suggest(name, built_in.into_iter().chain(eval.recipes.keys().map(String::as_str)));
    format!(
        "there is no agent `{}` under `recipes`, in ~/.config/evalq/agents or among the built-in {}{hint}",
        excerpt(name),
        built_in.join(", ")
    )
}
