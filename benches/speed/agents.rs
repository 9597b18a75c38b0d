//! Trials with sandboxes, at a usual size and at ten times that.

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::data::{quiz, with, write_rows};
use crate::measure::{self, Table, evalq, get, median, time};
use crate::support::cluster::TOKEN;
use crate::support::{Cluster, Lab, bash, script, submit, test_image, until};

/// Each trial appends to a log once in each turn, and scores 1 if every line is there.
pub fn shell_task(lab: &Lab, trials: usize, turns: usize, sandbox: Value) -> Value {
    let steps = || (0..turns).map(|turn| bash(&format!("echo {turn} >> /tmp/log; seq 100"))).chain([submit()]);
    let check = format!("test $(wc -l < /tmp/log) = {turns}");
    json!({
        "dataset": write_rows(lab, (0..trials).map(|_| script(steps()))),
        "sandbox": sandbox,
        "tools": {"bash": {"builtin": "bash"}},
        "limits": {"turns": turns + 1},
        "scorers": {"correct": {"type": "command", "where": "live", "run": check}},
    })
}

pub fn agents() {
    let mut table = Table::default();
    let on_cluster = ("Native, cluster", "native", Some(test_image()));
    for (title, runtime, image) in crate::data::backends().into_iter().chain([on_cluster]) {
        table.column(title);
        let (lab, sandbox, clustered) = (Lab::new().on(runtime), json!({"image": image}), title.ends_with("cluster"));
        let cluster = clustered.then(|| Cluster::new(&lab));
        let _worker = cluster.as_ref().map(|cluster| cluster.worker(&[]));
        let mut timed = |row: String, eval: Value| {
            let mut measured = measure::run(&lab, eval, &[]);
            assert_eq!(measured.run().scores["correct"].mean, Some(1.0), "{row}");
            table.cell(&row, measured);
        };
        for trials in [20, 200] {
            let scorers = json!({"correct": {"type": "command", "run": "grep -q 42", "stdin": "{{ output }}"}});
            timed(
                format!("`command` scorer, {trials} trials"),
                with(with(quiz(&lab, trials), "scorers", scorers), "sandbox", sandbox.clone()),
            );
        }
        for turns in [100, 1000] {
            timed(format!("One trial of {turns} turns"), shell_task(&lab, 1, turns, sandbox.clone()));
        }
        for calls in [100, 1000] {
            timed(format!("{calls} calls through the model proxy"), proxied(calls, sandbox.clone()));
        }
        for files in [2000, 20_000] {
            timed(format!("Make {files} files, and score a snapshot"), workspace(files, submit(), sandbox.clone()));
        }
        if let Some(cluster) = &cluster {
            let run = measure::run(&lab, shell_task(&lab, 1, 1000, json!({})), &[]).run().id;
            let page = format!("{}/trial?run={run}&n=0", cluster.coordinator.url());
            table.cell("Page: a transcript of 1000 turns", median(|| get(&page, TOKEN)));
        } else {
            [2000, 20_000].into_iter().for_each(|files| checkpoint(&mut table, &lab, files, sandbox.clone()));
        }
    }
    table.print();
}

fn proxied(calls: usize, sandbox: Value) -> Value {
    let agent = format!(
        "import json, os, urllib.request as web\n\
         for n in range({calls}): \
         web.urlopen(os.environ['OPENAI_BASE_URL'] + '/chat/completions', \
         json.dumps({{'model': 'any', 'messages': [{{'role': 'user', 'content': str(n)}}]}}).encode()).read()"
    );
    json!({
        "model": crate::data::MODEL,
        "dataset": [{"input": agent, "target": "42"}],
        "sandbox": sandbox,
        "agent": {"run": "python3 -"},
        "limits": {"turns": calls},
        "scorers": {"correct": {"type": "numeric"}},
    })
}

/// The agent makes files of 1 KB in folders of a hundred, and then takes the step `last`.
fn workspace(files: usize, last: crate::support::script::Step, sandbox: Value) -> Value {
    let make = format!(
        "for d in $(seq {}); do mkdir $d; base64 /dev/urandom | head -c 102400 | split -b 1024 - $d/; done",
        files / 100
    );
    json!({
        "dataset": [script([bash(&make), last, submit()])],
        "sandbox": sandbox,
        "tools": {"bash": {"builtin": "bash"}},
        "scorers": {"correct": {"type": "command", "run": format!("test $(find . -type f | wc -l) = {files}")}},
    })
}

fn checkpoint(table: &mut Table, lab: &Lab, files: usize, sandbox: Value) {
    let gate = format!("{files}");
    let running = lab.start_run(workspace(files, bash("true").behind(&gate), sandbox), &[]);
    until("the files are made", || lab.model.arrivals(&gate) > 0);
    let began = std::time::Instant::now();
    running.signal(Signal::INT);
    lab.model.open(&gate);
    running.exits(1);
    table.cell(&format!("Ctrl-C with {files} files, to the exit"), time(began.elapsed().as_secs_f64()));
    table.cell(&format!("`resume` with {files} files, to the score"), evalq(lab, &["resume", "latest"]));
}
