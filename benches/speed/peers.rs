//! The same work in evalq and in other harnesses, against the same stand-in model. All must reach the same score.
//!
//! `inspect` and `lm_eval` must be on the PATH, and Inspect needs the Docker Compose plugin.

use std::process::Command;
use std::time::Duration;

use serde_json::{Value, json};

use crate::agents::shell_task;
use crate::data::{MODEL, quiz, write_rows};
use crate::measure::{self, Measured, Table, median, process};
use crate::support::{API_KEY, Cluster, Lab, say, test_image};

const INSPECT_TASKS: &str = include_str!("peers/inspect_tasks.py");
const GSM8K: &str = "inspect_evals/gsm8k";
const WIDE: &str = "5000";
/// A column's title, its runtime, and whether it is a cluster.
pub const SETUPS: [(&str, &str, bool); 3] = [
    ("evalq, embedded", "auto", false),
    ("evalq, cluster", "auto", true),
    ("evalq, embedded on Docker", "docker", false),
];

struct Workload {
    title: &'static str,
    /// The task's name in `inspect_tasks.py`.
    task: &'static str,
    make: fn(&Lab) -> Value,
    score: f64,
}

fn with_image() -> Value {
    json!({"image": test_image()})
}

fn programs(lab: &Lab) -> Value {
    lab.model.fix("answers", say("def double(n):\n    return 2 * n\n"));
    let rows = (0..164)
        .map(|n| json!({"input": "Write double(n).", "target": format!("assert double({n}) == {}", 2 * n + n % 2)}));
    let scorer = json!({"type": "command", "run": "python3 -", "stdin": "{{ output }}\n{{ target }}"});
    json!({"model": MODEL, "dataset": write_rows(lab, rows), "sandbox": with_image(), "scorers": {"correct": scorer}})
}

fn slow_quiz(lab: &Lab) -> Value {
    let eval = quiz(lab, 5000);
    lab.model.fix("answers", say("42").after(Duration::from_secs(5)));
    eval
}

pub fn peers() {
    let workloads = [
        Workload { title: "1,320 questions", task: "questions", make: |lab| quiz(lab, 1320), score: 0.5 },
        Workload {
            title: "32 trials of 20 commands",
            task: "shell",
            make: |lab| shell_task(lab, 32, 20, with_image()),
            score: 1.0,
        },
        Workload { title: "164 programs, a container each", task: "programs", make: programs, score: 0.5 },
        Workload {
            title: "2 trials of 300 commands",
            task: "shell",
            make: |lab| shell_task(lab, 2, 300, with_image()),
            score: 1.0,
        },
        Workload { title: "5,000 calls of 5 s at once", task: "wide", make: slow_quiz, score: 0.5 },
    ];
    let mut table = Table::default();
    table.column("Inspect AI");
    let theirs = workloads.each_ref().map(|workload| {
        let measured = inspect(workload);
        table.cell(workload.title, &measured);
        measured.seconds
    });
    table.column("lm-evaluation-harness");
    table.cell(workloads[0].title, lm_eval(&workloads[0]));
    for (title, runtime, clustered) in SETUPS {
        table.column(title);
        let has_sandbox = |workload: &Workload| ["shell", "programs"].contains(&workload.task);
        for (workload, theirs) in workloads.iter().zip(theirs).filter(|(it, _)| runtime == "auto" || has_sandbox(it)) {
            let ours = evalq(workload, runtime, clustered);
            let memory =
                ours.megabytes.filter(|_| !clustered).map(|megabytes| format!(", {megabytes} MB")).unwrap_or_default();
            table.cell(
                workload.title,
                format!("{}{memory}: **{:.0}x**", measure::time(ours.seconds), theirs / ours.seconds),
            );
        }
    }
    table.print();
}

/// The same Inspect tasks under `inspect eval` and under `evalq run`. `inspect_evals` must be installed too.
pub fn hosted() {
    let shell = |lab: &Lab| shell_task(lab, 32, 20, with_image());
    let workloads = [
        Workload { title: "`inspect_evals/gsm8k`, 1,320 questions", task: GSM8K, make: sums, score: 0.5 },
        Workload { title: "32 trials of 20 commands", task: "shell", make: shell, score: 1.0 },
    ];
    let mut table = Table::default();
    table.column("`inspect eval`");
    let theirs = workloads.each_ref().map(|workload| {
        let seconds = inspect(workload).seconds;
        table.cell(workload.title, measure::time(seconds));
        seconds
    });
    table.column("`evalq run`");
    for (workload, theirs) in workloads.iter().zip(theirs) {
        let lab = Lab::new();
        let (task, model) = inspect_task(&lab, workload);
        let mut ours = median(|| {
            process(peer(&lab, env!("CARGO_BIN_EXE_evalq")).args(["run", &task, "--model", &model, "--json"]))
        });
        assert_eq!(ours.run().metrics[0].value, Some(workload.score));
        table.cell(workload.title, format!("{}: **{:.1}x**", measure::time(ours.seconds), theirs / ours.seconds));
    }
    table.print();
}

/// Rows of GSM8K's shape and length, in a folder that the `datasets` library reads in place of the real ones.
fn sums(lab: &Lab) -> Value {
    let working = "Each crate holds the same number, so we add them up one at a time. ".repeat(4);
    lab.model.fix("answers", say(&format!("{working}\nANSWER: 42")));
    let row = |n: usize| {
        let question = format!("{}How many are there in shed {n}?", "A farmer stacks crates of pears. ".repeat(7));
        format!("{}\n", json!({"question": question, "answer": format!("{working}\n#### {}", 42 + n % 2)}))
    };
    lab.write("openai/gsm8k/main/test.jsonl", String::from_iter((0..1320).map(row)));
    lab.write("openai/gsm8k/main/train.jsonl", String::from_iter((2000..2020).map(row)));
    lab.write("rows.jsonl", "");
    json!({"model": MODEL})
}

fn evalq(workload: &Workload, runtime: &str, clustered: bool) -> Measured {
    let lab = Lab::new().on(runtime);
    let flags: &[&str] = if workload.task == "wide" { &["--concurrency", WIDE] } else { &[] };
    let cluster = clustered.then(|| Cluster::new(&lab));
    let _worker = cluster.as_ref().map(|cluster| cluster.worker(flags));
    let eval = (workload.make)(&lab);
    let mut measured = median(|| measure::run(&lab, eval.clone(), if clustered { &[] } else { flags }));
    assert_eq!(measured.run().scores["correct"].mean, Some(workload.score));
    measured
}

fn peer(lab: &Lab, program: &str) -> Command {
    let mut command = Command::new(program);
    command.current_dir(lab.path("")).env("NO_PROXY", "127.0.0.1");
    command.env("MOCK_BASE_URL", lab.model.base_url()).env("MOCK_API_KEY", API_KEY);
    command.env("HF_HOME", lab.path("cache")).env("HF_HUB_OFFLINE", "1").env("XDG_CACHE_HOME", lab.path("cache"));
    command
}

/// Writes the workload's files, and gives its task and its model.
fn inspect_task(lab: &Lab, workload: &Workload) -> (String, String) {
    let eval = (workload.make)(lab);
    let service = json!({"image": test_image(), "x-local": true, "init": true, "command": "sleep infinity", "network_mode": "none", "stop_grace_period": "0s"});
    lab.write("sandbox.compose.yaml", json!({"services": {"default": service}}).to_string());
    lab.write("tasks.py", INSPECT_TASKS);
    // Its bash tool has another name for the parameter.
    let rows = std::fs::read_to_string(lab.path("rows.jsonl")).unwrap();
    lab.write("rows.jsonl", rows.replace("cmd", "command"));
    let task = match workload.task {
        GSM8K => GSM8K.into(),
        "wide" => "tasks.py@questions".into(),
        name => format!("tasks.py@{name}"),
    };
    (task, eval["model"].as_str().unwrap_or("mock/script").into())
}

/// With its display and live log off, and as many connections and sandboxes as evalq has by default on two cores.
fn inspect(workload: &Workload) -> Measured {
    let lab = Lab::new();
    let (task, model) = inspect_task(&lab, workload);
    let connections = if workload.task == "wide" { WIDE } else { "128" };
    let mut command = peer(&lab, "inspect");
    command.args(["eval", &task, "--max-connections", connections, "--max-sandboxes", "16"]);
    command.args(["--model", &format!("openai-api/{model}")]);
    let measured = process(command.args(["--display", "none", "--no-log-realtime", "--no-score-display"]));

    let log = std::fs::read_dir(lab.path("logs")).unwrap().next().unwrap().unwrap().path();
    let header: Value = process(peer(&lab, "inspect").args(["log", "dump", "--header-only"]).arg(log)).json();
    assert_eq!(header["results"]["scores"][0]["metrics"]["accuracy"]["value"], workload.score);
    measured
}

fn lm_eval(workload: &Workload) -> Measured {
    let lab = Lab::new();
    (workload.make)(&lab);
    lab.write("tasks/questions.yaml", include_str!("peers/lm_eval_task.yaml"));
    let model = format!("model=answers,base_url={}/chat/completions,num_concurrent=128", lab.model.base_url());
    let mut command = peer(&lab, "lm_eval");
    command.args(["--model", "local-chat-completions", "--model_args", &model, "--apply_chat_template"]);
    command.args(["--include_path", "tasks", "--tasks", "questions", "--log_samples", "--output_path", "out"]);
    let measured = process(command.env("HF_DATASETS_OFFLINE", "1"));

    let written = std::fs::read_dir(lab.path("out/answers")).unwrap().map(|entry| entry.unwrap().path());
    let [results] = Vec::from_iter(written.filter(|path| path.extension().unwrap() == "json")).try_into().unwrap();
    let results: Value = serde_json::from_slice(&std::fs::read(results).unwrap()).unwrap();
    assert_eq!(results["results"]["questions"]["exact_match,last"], workload.score);
    measured
}
