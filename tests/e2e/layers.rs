//! No import cycle crosses a folder, in any crate of the workspace. Test code may import anything.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

/// From the crate's root.
type ItemPath = Vec<String>;
/// The code of each module.
type Sources = BTreeMap<ItemPath, String>;

fn read_sources(folder: &Path, module: &[String], sources: &mut Sources) {
    for entry in fs::read_dir(folder).unwrap() {
        let path = entry.unwrap().path();
        let name = path.file_stem().unwrap().to_str().unwrap();
        let own = if ["lib", "mod"].contains(&name) { module.to_vec() } else { [module, &[name.into()]].concat() };
        if name != "tests" && path.is_dir() {
            read_sources(&path, &own, sources);
        } else if name != "tests" && path.extension().is_some_and(|extension| extension == "rs") {
            let text = fs::read_to_string(&path).unwrap();
            let lines = text.lines().take_while(|line| *line != "mod tests {");
            sources.insert(own, lines.filter(|line| !line.trim().starts_with("//")).collect::<Vec<_>>().join("\n"));
        }
    }
}

/// Adds each path of the tree that `text` starts with, such as `a::{b, c::d}`, and returns the text after it.
fn read_tree<'a>(text: &'a str, mut path: ItemPath, paths: &mut Vec<ItemPath>) -> &'a str {
    if let Some(mut rest) = text.strip_prefix('{') {
        while !rest.starts_with('}') {
            rest = read_tree(rest.trim_start_matches(',').trim_start(), path.clone(), paths);
            rest = &rest[rest.find([',', '}']).unwrap()..];
        }
        return &rest[1..];
    }
    let (name, rest) = text.split_at(text.find(|c: char| !c.is_alphanumeric() && c != '_').unwrap_or(text.len()));
    match name {
        "crate" => path.clear(),
        "super" => drop(path.pop()),
        "self" | "" => {}
        _ => path.push(name.into()),
    }
    match rest.strip_prefix("::") {
        Some(rest) => read_tree(rest, path, paths),
        None => {
            paths.push(path);
            rest
        }
    }
}

/// Every path in a module that starts with `crate`, `super` or `self`.
fn paths_in(module: &ItemPath, code: &str) -> Vec<ItemPath> {
    let mut paths = Vec::new();
    for start in ["crate::", "super::", "self::"] {
        for (at, _) in code.match_indices(start).filter(|(at, _)| !code[..*at].ends_with("::")) {
            read_tree(&code[at..], module.clone(), &mut paths);
        }
    }
    paths
}

/// The imports between sibling modules that lie on a cycle with a folder in it.
fn cycles(sources: &Sources) -> Vec<String> {
    let imports: BTreeMap<_, _> = sources.iter().map(|(module, code)| (module, paths_in(module, code))).collect();
    let mut edges = BTreeSet::new();
    for (module, path) in imports.iter().flat_map(|(module, paths)| paths.iter().map(move |path| (*module, path))) {
        let depth = module.iter().zip(path).take_while(|(own, other)| own == other).count();
        let (Some(from), Some(to)) = (module.get(..=depth), path.get(..=depth)) else { continue };
        // An item that the parent imports from a child counts as that child's.
        let (name, parent) = to.split_last().unwrap();
        let defines = |path: &&ItemPath| path.starts_with(parent) && path.len() > to.len() && path.last() == Some(name);
        let to = imports[&parent.to_vec()].iter().find(defines).map_or(to, |path| &path[..=depth]);
        if from != to && sources.contains_key(to) {
            edges.insert((from, to));
        }
    }
    let mut reaches = edges.clone();
    for via in sources.keys() {
        let (before, after): (Vec<_>, Vec<_>) =
            reaches.iter().filter(|(from, to)| from == via || to == via).partition(|(_, to)| to == via);
        reaches.extend(before.into_iter().flat_map(|(from, _)| after.iter().map(move |&(_, to)| (from, to))));
    }
    let is_folder =
        |module: &[String]| sources.keys().any(|other| other.len() > module.len() && other.starts_with(module));
    let crossing =
        edges.iter().filter(|&&(from, to)| reaches.contains(&(to, from)) && (is_folder(from) || is_folder(to)));
    crossing.map(|(from, to)| format!("{} imports {}", from.join("::"), to.join("::"))).collect()
}

#[test]
fn no_import_cycle_crosses_a_folder() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let manifest = fs::read_to_string(root.join("Cargo.toml")).unwrap();
    let members = manifest.split_once("members = [").unwrap().1.split_once(']').unwrap().0;
    let mut found = Vec::new();
    for member in members.split('"').skip(1).step_by(2).chain(["."]) {
        let mut sources = Sources::new();
        read_sources(&root.join(member).join("src"), &[], &mut sources);
        assert!(sources.len() > 1, "{member} has no sources");
        found.extend(cycles(&sources).into_iter().map(|import| format!("{member}: {import}")));
    }
    assert_eq!(found, [""; 0]);
}

#[test]
fn a_cycle_is_found_through_other_modules_and_re_exports() {
    let with_last = |code| {
        let files = [
            ("", "pub use self::c::Item;"),
            ("a", ""),
            ("a/inner", "use super::super::{\n    b::{self, X},\n};"),
            ("b", "fn f() -> crate::Item {}"),
            ("c", code),
        ];
        let module = |path: &str| path.split_terminator('/').map(String::from).collect();
        cycles(&files.into_iter().map(|(path, code)| (module(path), code.into())).collect())
    };
    assert_eq!(with_last("use crate::a::inner::Y;"), ["a imports b", "c imports a"]);
    assert_eq!(with_last("use crate::b::X;"), [""; 0], "two files in one folder may import each other");
}
