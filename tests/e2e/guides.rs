//! Follows each page of `docs/guides` as a reader would, in one shell, with the stand-in in place of the providers.
//!
//! - A block after a line that is only "`PATH`:" is written to that file.
//! - Any other `sh` block is run, and every command in it must succeed.
//! - A `text` block has lines that the `sh` block before it must print, in that order. `…` stands for any text.
//! - The section "Before you start", which installs things and sets keys, is not run.

use std::fs;
use std::os::unix::process::CommandExt;
use std::path::Path;

use rustix::process::{Pid, Signal, kill_process_group};
use serde_json::json;

use crate::support::markdown::{Block, ROOT, blocks, pages};
use crate::support::{API_KEY, Lab, Services, call, free_address, say, test_image, test_python};

const NOT_RUN: &str = "Before you start";
/// Printed after each `sh` block, to tell their outputs apart.
const END_OF_BLOCK: &str = "== end of block ==";

fn lab() -> Lab {
    let lab = Lab::new();
    fs::remove_file(lab.path("evalq.toml")).unwrap();
    lab.set_env("OPENAI_BASE_URL", lab.model.base_url());
    lab.set_env("OPENAI_API_KEY", API_KEY);
    lab
}

/// Gives all that the guide's commands printed.
fn follow(lab: &Lab, guide: &str) -> String {
    let page = fs::read_to_string(Path::new(ROOT).join("docs/guides").join(guide)).unwrap();
    // A test has no registry to pull from, and no port of its own.
    let page = page.replace("debian:13", &test_image()).replace("127.0.0.1:7700", &free_address().to_string());
    let (mut script, mut expected) = (String::from("set -euo pipefail\nexec >&2\n"), Vec::new());
    for Block { file, language, body, .. } in blocks(&page).filter(|block| block.heading != NOT_RUN) {
        match (file, language) {
            (Some(file), _) => lab.write(file, format!("{body}\n")),
            (None, "sh") => {
                script += &format!("{body}\necho '{END_OF_BLOCK}'\n");
                expected.push("");
            }
            (None, "text") => *expected.last_mut().unwrap() = body,
            _ => panic!("this block is not a file, commands or their output:\n{body}"),
        }
    }
    let printed = run(lab, &script);
    assert_eq!(printed.matches(END_OF_BLOCK).count(), expected.len());
    for (printed, expected) in printed.split(END_OF_BLOCK).zip(expected) {
        let mut lines = printed.lines();
        for pattern in expected.lines().filter(|line| !["", "…"].contains(line)) {
            assert!(lines.any(|line| matches(pattern, line)), "no line `{pattern}` at its place in:\n{printed}");
        }
    }
    printed
}

/// Whatever the script leaves in the background is killed with it.
fn run(lab: &Lab, script: &str) -> String {
    let shell = lab.start(lab.shell(script).process_group(0));
    let group = Pid::from_child(&shell.child);
    scopeguard::defer! { let _ = kill_process_group(group, Signal::KILL); }
    shell.exits(0).stderr
}

/// Runs of spaces count as one, since a table's columns are as wide as its values.
fn matches(pattern: &str, line: &str) -> bool {
    let [pattern, line] = [pattern, line].map(|text| Vec::from_iter(text.split_whitespace()).join(" "));
    let mut parts = pattern.split('…');
    let (first, last) = (parts.next().unwrap(), parts.next_back());
    let Some(last) = last else { return line == first };
    let middle = line.strip_prefix(first).and_then(|rest| rest.strip_suffix(last));
    middle.and_then(|middle| parts.try_fold(middle, |rest, part| Some(rest.split_once(part)?.1))).is_some()
}

#[test]
fn the_first_eval_guide_works() {
    let lab = lab();
    for (model, australia) in [("gpt-6-luna", "Sydney."), ("gpt-6.2-sol", "Canberra.")] {
        for (country, reply) in
            [("France", "Paris."), ("Peru", "Lima."), ("Kenya", "Nairobi."), ("Australia", australia)]
        {
            lab.model.when_asked(model, country, [say(reply)]);
        }
    }
    let printed = follow(&lab, "first-eval.md");
    let suggested = printed.lines().find_map(|line| line.strip_prefix("To test a difference: ")).unwrap();
    let comparison = lab.start(&mut lab.shell(suggested)).exits(0).stdout;
    assert!(comparison.contains("Better in B on correct (1): au"), "{comparison}");
}

#[test]
fn the_inspect_guide_works() {
    let lab = lab();
    lab.set_env("EVALQ_PYTHON", test_python());
    lab.model.fix("gpt-6-luna", say("42"));
    follow(&lab, "inspect.md");
    assert!(lab.path("logs/sums.eval").is_file());
}

#[test]
fn the_harbor_guide_works() {
    let lab = lab();
    lab.install_agent("codex");
    let count = call("exec_command", json!({"cmd": "grep -c ERROR /app/server.log > /app/count.txt"}));
    lab.model.when_asked("gpt-6-luna", "Count the lines", [count, say("There are 2.")]);
    follow(&lab, "harbor.md");
}

#[test]
fn the_cluster_guide_works() {
    // The guide's script finds these running. Unlike services that it starts, they stop even if the test is killed.
    let (services, lab) = (Services::start(), lab());
    lab.set_env("EVALQ_SERVICES_DIR", services.folder().display());
    std::os::unix::fs::symlink(Path::new(ROOT).join("scripts"), lab.path("scripts")).unwrap();
    follow(&lab, "cluster.md");
    assert!(!services.folder().exists());
}

#[test]
fn every_guide_has_a_test() {
    for page in pages("docs/guides") {
        let name = page.file_name().unwrap().display();
        assert!(include_str!("guides.rs").contains(&format!("follow(&lab, \"{name}\")")), "{name}");
    }
}
