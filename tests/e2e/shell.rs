//! `shell`, with a command and on a terminal.

use std::process::Command;

use serde_json::{Value, json};

use crate::forks::three_lines;
use crate::reuse::paid;
use crate::support::{Cluster, Lab, test_image};

fn a_command_sees_the_files_of_any_turn(lab: &Lab) {
    lab.write("notes/first.txt", "sent\n");
    let mut eval = three_lines();
    eval["sandbox"] = json!({"files": {"notes": {"path": "notes"}}});
    let run = lab.run(eval, &[]);
    let shell = |flags: &[&str]| lab.evalq(&[&["shell", "latest", "1"], flags].concat());
    let (printed, calls) = paid(lab, || {
        [&["--", "cat", "log"][..], &["--turn", "2", "--", "cat", "log"], &["--turn", "0", "--", "cat notes/*; ls"]]
            .map(|flags| shell(flags).exits(0).stdout)
    });
    assert_eq!((printed, calls), (["one\ntwo\nthree\n", "one\ntwo\n", "sent\nnotes\n"].map(String::from), 0));

    let failed = shell(&["--", "sh", "-c", "rm log; echo 'it is' gone >&2; exit 7"]).exits(7);
    assert!(failed.stderr.ends_with("it is gone\n"), "{}", failed.stderr);
    shell(&["--", "test", "-e", "log"]).exits(0);
    shell(&["--turn", "9"]).exits(2);
    shell(&["--epoch", "2"]).exits(2);
    let runs: Vec<Value> = lab.json(&["runs"]);
    assert_eq!(Vec::from_iter(runs.iter().map(|it| &it["id"])), [&json!(run.id)]);
}

#[test]
fn a_command_runs_on_a_trials_files_and_changes_nothing() {
    a_command_sees_the_files_of_any_turn(&Lab::new());
}

#[test]
fn a_clusters_trial_is_opened_on_the_clients_machine() {
    let lab = Lab::new();
    let cluster = Cluster::new(&lab);
    let _worker = cluster.worker(&[]);
    a_command_sees_the_files_of_any_turn(&lab);
}

#[test]
fn a_terminal_gets_an_interactive_shell() {
    for sandbox in [json!({}), json!({"image": test_image()})] {
        let (lab, mut eval) = (Lab::new(), three_lines());
        eval["sandbox"] = sandbox;
        lab.run(eval, &[]);
        let (shell, mut typist) = (lab.command(&["shell", "latest", "1"]), Command::new("python3"));
        typist.args(["-c", include_str!("shell/typist.py")]).arg(shell.get_program()).args(shell.get_args());
        typist.env_clear().envs(shell.get_envs().filter_map(|(name, value)| Some((name, value?))));
        lab.start(typist.current_dir(lab.path(""))).exits(5);
    }
}
