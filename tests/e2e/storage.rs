//! Equal bytes are stored once, checkpoints have no limit of their own, and files may go to an object store.

use evalq_core::report::RunStatus;
use evalq_core::trial::RunState;
use serde_json::{Value, json};

use crate::support::{Cluster, Lab, Service, Services, bash, noise, png, say, script, submit, until, until_some};

const MB: u64 = 1 << 20;

fn tools() -> Value {
    json!({"bash": {"builtin": "bash"}})
}

/// After this command the model idles until it is told to submit.
fn idles_after(command: &str) -> Value {
    json!({"dataset": [script([bash(command), bash("sleep 0.2").behind("idle")])], "tools": tools()})
}

/// Its scorer passes only if the file that the first turn made is whole.
fn workspace_of(bytes: u64) -> Value {
    let mut eval = idles_after(&format!("head -c {bytes} /dev/urandom > big; cksum big > sum"));
    eval["scorers"] = json!({"ok": {"type": "command", "run": "cksum big | cmp - sum"}});
    eval
}

/// Pauses the run while its trial idles. The model submits at once when it goes on.
fn pause_and_resume(lab: &Lab, run: &RunStatus) -> RunStatus {
    until("the trial idles", || lab.model.arrivals("idle") > 0);
    lab.evalq(&["pause", &run.id.0]).answers();
    lab.model.open("idle");
    until("the trial is handed back", || lab.status(run).trials.running == 0);
    lab.model.fix("script", submit());
    lab.evalq(&["resume", &run.id.0]).answers();
    lab.wait(run)
}

#[test]
fn equal_files_are_stored_once_whatever_their_names_and_times() {
    let lab = Lab::new();
    lab.write("big.bin", noise(8 * MB));
    let row = |n| script([bash(&format!("split -b 3000 big.bin part{n}-; cp big.bin copy")), submit()]);
    let eval = json!({
        "dataset": Vec::from_iter((0..3).map(row)),
        "tools": tools(),
        "sandbox": {"files": {"big.bin": {"path": "big.bin"}}},
        "scorers": {"ok": {"type": "command", "run": "cat part* | cmp - copy && cmp copy big.bin"}},
    });
    let (first, second) = (lab.run(eval.clone(), &[]), lab.run(eval.clone(), &[]));
    assert!(lab.bytes_in(".evalq") < 15 * MB, "{}", lab.bytes_in(".evalq"));

    lab.evalq(&["delete", &first.id.0]).exits(0);
    let again: RunStatus = lab.json(&["rescore", &second.id.0, lab.eval(eval)]);
    assert_eq!(again.scores["ok"].mean, Some(1.));
    for run in [second, again] {
        lab.evalq(&["delete", &run.id.0]).exits(0);
    }
    assert_eq!(lab.bytes_in(".evalq/blobs"), 0);
}

#[test]
fn an_image_in_many_rows_is_stored_once() {
    let lab = Lab::new();
    lab.write("chart.png", png(MB));
    lab.model.fix("sees", say("42"));
    let eval = json!({
        "model": "mock/sees",
        "dataset": Vec::from_iter((0..12).map(|n| json!({"input": format!("Question {n}"), "target": "42"}))),
        "input": [{"role": "user", "content": [{"text": "{{ row.input }}"}, {"image": "chart.png"}]}],
        "scorers": {"ok": {"type": "exact"}},
    });
    let run = lab.run(eval.clone(), &[]);
    let sent = lab.model.last_request()["messages"][0]["content"][1]["image_url"]["url"].take();
    let again: RunStatus = lab.json(&["rescore", &run.id.0, lab.eval(eval)]);
    lab.evalq(&["delete", &run.id.0]).exits(0);
    assert!(lab.bytes_in(".evalq") < 4 * MB, "{}", lab.bytes_in(".evalq"));

    let (trials, followed) = (lab.results(&again), lab.evalq(&["results", &again.id.0, "--follow"]).exits(0).stdout);
    assert_eq!((trials.len(), again.scores["ok"].mean), (12, Some(1.)));
    for (trial, line) in trials.iter().zip(followed.lines()) {
        let data = &trial.messages[0].images()[0].data;
        assert!(
            sent == format!("data:image/png;base64,{data}") && data.len() as u64 > MB && line.len() > 2 * data.len()
        );
        assert!(trial.input.messages() == trial.messages[..1]);
    }
}

#[test]
fn a_large_workspace_has_checkpoints() {
    let lab = Lab::new();
    let cluster = Cluster::new(&lab);
    let _worker = cluster.worker(&[]);
    let run = pause_and_resume(&lab, &lab.submit(workspace_of(260 * MB)));
    assert_eq!(run.scores["ok"].mean, Some(1.));
}

#[test]
fn a_checkpoint_that_cannot_be_taken_is_noted() {
    let lab = Lab::new();
    let cluster = Cluster::new(&lab);
    let _worker = cluster.worker(&[]);
    let run = pause_and_resume(&lab, &lab.submit(idles_after("sleep 999 >/dev/null 2>&1 &")));
    assert!(run.notes.iter().any(|note| note.contains("no checkpoint because a background")), "{:?}", run.notes);
}

#[test]
fn a_worker_that_cannot_read_long_texts_errors_nothing_and_a_lost_one_ends_its_trial() {
    let lab = Lab::new();
    let folder = lab.path("objects");
    lab.set_env("EVALQ_BLOB_URL", format!("file://{}", folder.display()));
    let cluster = Cluster::new(&lab);
    let _blind = cluster.worker_with(&[], &[("EVALQ_BLOB_URL", "")]);
    until("it is listed", || lab.json::<Vec<Value>>(&["workers"]).len() == 1);
    let eval = json!({"dataset": [{"input": "word ".repeat(20_000)}], "epochs": 4, "scorers": {"ok": {"type": "exact"}},
                      "target": "yes"});
    let run = lab.submit(eval.clone());
    let paused = until_some("it pauses", || Some(lab.status(&run)).filter(RunStatus::is_at_rest));
    assert_eq!((paused.state, paused.trials.pending), (RunState::Paused, 4));
    assert!(paused.reason.unwrap().contains("`blob_url` is not set"));

    let _seeing = cluster.worker(&[]);
    until("both are listed", || lab.json::<Vec<Value>>(&["workers"]).len() == 2);
    lab.evalq(&["resume", &run.id.0]).answers();
    assert_eq!(lab.wait(&run).trials.completed, 4);

    std::fs::remove_dir_all(folder).unwrap();
    let run = lab.submit(eval);
    let run = until_some("it ends", || Some(lab.status(&run)).filter(RunStatus::is_at_rest));
    assert_eq!((run.state, run.trials.errored), (RunState::Completed, 4));
}

#[test]
fn files_go_to_an_object_store_which_is_waited_for() {
    let (lab, s3) = (Lab::new(), Services::start_only(&[Service::S3]));
    s3.keep_files_of(&lab);
    let doctor = |changed: &[(&str, &str)]| {
        let mut command = lab.command(&["doctor", "--json"]);
        let doctor = lab.start(command.env_remove("EVALQ_SERVER").envs(changed.iter().copied()));
        let checks: Vec<Value> = doctor.exits_with_one_of(&[0, 3]).json();
        checks.into_iter().find(|check| check["check"] == "object store").unwrap()
    };
    until("the doctor reaches it", || doctor(&[])["ok"] == true);
    let wrong_key = [("AWS_SECRET_ACCESS_KEY", "wrong")];
    assert!(doctor(&wrong_key)["detail"].as_str().unwrap().contains("403"));

    let cluster = Cluster::new(&lab);
    let mut worker = cluster.worker(&[]);
    let run = lab.submit(workspace_of(5 * MB));
    until("the trial idles", || lab.model.arrivals("idle") > 0);
    s3.stop(Service::S3);
    lab.model.fix("script", submit());
    lab.model.open("idle");
    until("the worker waits", || worker.logged().contains("waiting for the object store"));
    assert!(lab.status(&run).state == RunState::Running && doctor(&[])["ok"] == false);
    s3.restart(Service::S3);
    assert_eq!((lab.wait(&run).scores["ok"].mean, lab.results(&run)[0].attempts), (Some(1.), 1));
    assert_eq!(cluster.sql("SELECT sum(length(data)) FROM chunks"), "0");

    s3.restart(Service::S3);
    let again: RunStatus = lab.json(&["rescore", &run.id.0, "eval.json"]);
    assert_eq!(lab.wait(&again).scores["ok"].mean, Some(1.));
    assert!(worker.is_running());
    for (changed, why) in [
        (wrong_key[0], "403"),
        (("EVALQ_BLOB_URL", ""), "`blob_url` is not set"),
        (("EVALQ_BLOB_URL", "s3://evalq/elsewhere"), "names another store"),
    ] {
        assert!(cluster.worker_with(&[], &[changed]).exits(3).stderr.contains(why), "{why}");
    }

    for run in [run, again] {
        lab.evalq(&["delete", &run.id.0]).exits(0);
    }
    let left = "SELECT (SELECT count(*) FROM chunks) + count(*) FROM loose_objects WHERE condemned = 1";
    until("the chunks are collected", || cluster.sql(left) == "0");
}
