//! The same small tasks under Harbor and under evalq, each solved by its reference solution. `harbor` must be on the
//! PATH, and needs the Docker Compose plugin.

use std::fs;
use std::process::Command;

use serde_json::Value;

use crate::measure::{Table, evalq, median, process, time};
use crate::support::{Cluster, Lab, test_image};

const TASKS: usize = 16;

pub fn harbor() {
    let (row, mut table) = (format!("{TASKS} Harbor tasks"), Table::default());
    let theirs = under_harbor();
    table.column("Harbor");
    table.cell(&row, time(theirs));
    for (title, runtime, clustered) in crate::peers::SETUPS {
        let lab = with_tasks().on(runtime);
        let cluster = clustered.then(|| Cluster::new(&lab));
        let _worker = cluster.as_ref().map(|cluster| cluster.worker(&[]));
        let mut ours = median(|| evalq(&lab, &["run", "tasks", "--oracle", "--json"]));
        assert_eq!(ours.run().scores["reward"].mean, Some(0.5));
        table.column(title);
        table.cell(&row, format!("{}: **{:.0}x**", time(ours.seconds), theirs / ours.seconds));
    }
    table.print();
}

/// Half of the solutions are wrong.
fn with_tasks() -> Lab {
    let lab = Lab::with_settings("[policy]\nnetworks = ['public']");
    for n in 0..TASKS {
        let write = |file: &str, content: String| lab.write(&format!("tasks/count-{n}/{file}"), content);
        write("task.toml", format!("[environment]\ndocker_image = '{}'\n", test_image()));
        write("instruction.md", format!("Write the numbers from 1 to {n} to /tmp/numbers."));
        write("environment/README.md", "The image is prebuilt.".into());
        write("solution/solve.sh", format!("#!/bin/bash\nseq {} >/tmp/numbers\n", n + n % 2));
        let reward = format!("echo $(($(wc -l </tmp/numbers) == {n})) >/logs/verifier/reward.txt");
        write("tests/test.sh", format!("#!/bin/bash\n{reward}\n"));
    }
    lab
}

/// The seconds that it takes, with 8 trials at once.
fn under_harbor() -> f64 {
    let (lab, mut command) = (with_tasks(), Command::new("harbor"));
    command.args(["run", "--path", "tasks", "--agent", "oracle", "--yes", "--n-concurrent", "8"]);
    command.env("HARBOR_TELEMETRY", "0").env("LITELLM_LOCAL_MODEL_COST_MAP", "True");
    let seconds = process(command.current_dir(lab.path(""))).seconds;

    let job = fs::read_dir(lab.path("jobs")).unwrap().next().unwrap().unwrap().path();
    let results =
        fs::read_dir(job).unwrap().filter_map(|trial| fs::read(trial.unwrap().path().join("result.json")).ok());
    let results = results.map(|result| serde_json::from_slice::<Value>(&result).unwrap());
    let rewards = Vec::from_iter(results.filter_map(|result| result["verifier_result"]["rewards"]["reward"].as_f64()));
    assert_eq!((rewards.len(), rewards.iter().sum()), (TASKS, TASKS as f64 / 2.0));
    seconds
}
