//! The manual's references list what the binary has, and its links lead somewhere.

use std::fs;
use std::path::Path;

use crate::support::Lab;
use crate::support::markdown::{ROOT, pages};

fn page(name: &str) -> String {
    fs::read_to_string(Path::new(ROOT).join(name)).unwrap()
}

/// Each text between backticks.
fn quoted(text: &str) -> impl Iterator<Item = &str> {
    text.split('`').skip(1).step_by(2)
}

fn first_cells(page: &str) -> impl Iterator<Item = &str> {
    page.lines().filter_map(|line| line.strip_prefix("| ")?.split(" |").next()).flat_map(quoted)
}

#[test]
fn the_settings_page_has_every_key_and_variable() {
    let lab = Lab::new();
    lab.write("evalq.toml", "no_such_key = 1");
    let refusal = lab.evalq(&["runs"]).exits(2).stderr;
    let settings = page("docs/settings.md");
    let known = quoted(refusal.split_once("expected one of").unwrap().1);
    assert_eq!(Vec::from_iter(first_cells(&settings)), Vec::from_iter(known));
    for name in evalq_evalfile::settings::VARIABLES {
        assert!(settings.contains(&format!("| `{name}` | `EVALQ_{}` |", name.to_uppercase())), "{name}");
    }
}

#[test]
fn the_commands_page_has_every_command() {
    let help = Lab::new().evalq(&["--help"]).exits(0).stdout;
    let listed = help.split_once("Commands:\n").unwrap().1.lines().take_while(|line| !line.is_empty());
    let mut commands =
        Vec::from_iter(listed.filter_map(|line| line.split_whitespace().next()).filter(|name| *name != "help"));
    let reference = page("docs/commands.md");
    let mut documented = Vec::from_iter(first_cells(&reference).filter_map(|usage| usage.split(' ').next()));
    commands.sort_unstable();
    documented.sort_unstable();
    documented.dedup();
    assert_eq!(documented, commands);
}

#[test]
fn every_link_leads_to_a_file_and_a_heading() {
    for path in [".", "docs", "docs/guides"].into_iter().flat_map(pages) {
        let text = fs::read_to_string(&path).unwrap();
        let links = text.split("](").skip(1).filter_map(|rest| rest.split(')').next());
        for link in links.filter(|link| !link.starts_with("http")) {
            let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { path.clone() } else { path.with_file_name(file) };
            assert!(target.exists(), "{}: {link}", path.display());
            let slug = |heading: &str| {
                heading
                    .trim_start_matches(['#', ' '])
                    .to_lowercase()
                    .replace(' ', "-")
                    .replace(['`', ',', ':', '\''], "")
            };
            let has_heading = || {
                fs::read_to_string(&target).unwrap().lines().any(|line| line.starts_with('#') && slug(line) == anchor)
            };
            assert!(anchor.is_empty() || has_heading(), "{}: {link}", path.display());
        }
    }
}
