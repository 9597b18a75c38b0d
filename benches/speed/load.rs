//! A cluster on its defaults, under the loads and faults that a team brings.

use std::process::Command;
use std::thread::sleep;
use std::time::{Duration, Instant};

use evalq_core::report::{RunStatus, WorkerStatus};
use serde_json::{Value, json};

use crate::measure::{Table, time};
use crate::support::cluster::TOKEN;
use crate::support::model::STALE_KEY;
use crate::support::script::Step;
use crate::support::{Cluster, Lab, Process, bash, http, say, script, submit, test_image, until};

const SECOND: Duration = Duration::from_secs(1);

pub fn load() {
    let mut table = Table::default();
    table.column("Result");
    for (row, is_judge) in [("model", false), ("judge", true)] {
        table.cell(&format!("1,000 trials beside a run whose {row} is throttled"), beside_throttled(is_judge));
    }
    for sickness in ["no image", "a stale key", "a lower ceiling", "no room for files"] {
        table.cell(&format!("24 agents, and one of two workers has {sickness}"), with_sick_worker(sickness));
    }
    table.cell("128 calls of 2 s, after two workers were killed with them", after_two_deaths());
    table.cell("300 long runs, and a small one each second", long_and_small());
    let [one, many] = [1, 2000].map(split_into);
    table.cell("10,000 trials as 1 run", one);
    table.cell("10,000 trials as 2,000 runs", many);
    for grace in ["4", "20"] {
        table.cell(&format!("SIGTERM with 128 replies of 10 s in flight, `--grace {grace}`"), stopped_with(grace));
    }
    table.print();
}

fn questions(count: usize, step: Step) -> Value {
    let scorers = json!({"ok": {"type": "exact"}});
    json!({"name": "load", "model": "mock/script", "dataset": [script([step])], "epochs": count, "target": "yes", "scorers": scorers})
}

/// Over HTTP, which is quick enough for thousands.
fn submit_each(cluster: &Cluster, count: usize, eval: &Value) {
    let (client, url) = (http(), format!("{}/v1/runs", cluster.coordinator.url()));
    for _ in 0..count {
        client.post(&url).bearer_auth(TOKEN).json(eval).send().unwrap().error_for_status().unwrap();
    }
}

fn ready_worker(lab: &Lab, cluster: &Cluster, flags: &[&str], env: &[(&str, &str)]) -> Process {
    let count = || lab.json::<Vec<WorkerStatus>>(&["workers"]).len();
    let (before, worker) = (count(), cluster.worker_with(flags, env));
    until("the worker is listed", || count() > before);
    worker
}

fn number(cluster: &Cluster, query: &str) -> f64 {
    cluster.sql(query).parse().unwrap()
}

fn beside_throttled(is_judge: bool) -> String {
    let lab = Lab::new();
    let cluster = Cluster::new(&lab);
    let _worker = ready_worker(&lab, &cluster, &[], &[]);
    let timed = || lab.wait(&lab.submit(questions(1000, say("yes").after(SECOND / 2)))).seconds;
    let alone = timed();
    lab.model.fix("busy", say("GRADE: PASS").failing(429, "rate_limit_exceeded"));
    let mut eval = questions(5000, say("yes"));
    match is_judge {
        true => eval["scorers"] = json!({"ok": {"type": "judge", "model": "mock/busy", "rubric": "Is it right?"}}),
        false => eval["model"] = json!("mock/busy"),
    }
    let stuck = lab.submit(eval);
    until("it is throttled", || lab.status(&stuck).waiting.is_some());
    format!("{}; {} alone", time(timed()), time(alone))
}

/// A second Docker daemon with no images and no network, and its address. It needs root.
fn empty_docker(lab: &Lab) -> (Process, String) {
    let host = format!("unix://{}", lab.path("docker.sock").display());
    let settings = json!({
        "hosts": [host],
        "data-root": lab.path("docker/data"),
        "exec-root": lab.path("docker/exec"),
        "pidfile": lab.path("docker.pid"),
        "containerd-namespace": "evalq-bench",
        "storage-driver": "vfs",
        "bridge": "none",
        "iptables": false,
    });
    lab.write("docker.json", settings.to_string());
    let daemon =
        lab.start(Command::new("unshare").args(["--net", "dockerd", "--config-file"]).arg(lab.path("docker.json")));
    let version = || Command::new("docker").args(["--host", &host, "version"]).output().unwrap();
    until("the second Docker answers", || version().status.success());
    (daemon, host)
}

fn with_sick_worker(sickness: &str) -> String {
    let lab = Lab::new();
    let cluster = Cluster::new(&lab);
    lab.write("small.toml", std::fs::read_to_string(lab.path("evalq.toml")).unwrap() + "[policy]\nmax_memory = '256m'");
    lab.write("notes.txt", "Some notes.");
    let mut sandbox = json!({"memory": "300m", "files": {"notes.txt": {"path": "notes.txt"}}});
    let mut docker = None;
    let variable = match sickness {
        "no image" => {
            sandbox["image"] = json!(test_image());
            lab.set_env("EVALQ_SANDBOX_RUNTIME", "docker");
            let (_, host) = docker.insert(empty_docker(&lab));
            ("DOCKER_HOST", host.as_str())
        }
        "a stale key" => ("MOCK_API_KEY", STALE_KEY),
        "a lower ceiling" => ("EVALQ_CONFIG", "small.toml"),
        _ => ("TMPDIR", "/dev/full"),
    };
    let _workers =
        [ready_worker(&lab, &cluster, &["--sandboxes", "4"], &[]), ready_worker(&lab, &cluster, &[], &[variable])];
    let rows = Vec::from_iter((0..24).map(|_| script([bash("sleep 0.3"), submit()])));
    let run = lab.submit(json!({"dataset": rows, "tools": {"bash": {"builtin": "bash"}}, "sandbox": sandbox}));
    let run: RunStatus = lab.evalq(&["wait", &run.id.0, "--json"]).answers().json();
    if let Some((daemon, _)) = docker {
        daemon.terminate();
    }
    format!("{}, {} errored, in {}", run.state, run.trials.errored, time(run.seconds))
}

fn after_two_deaths() -> String {
    let lab = Lab::new();
    let cluster = Cluster::new(&lab);
    let run = lab.submit(questions(128, say("yes").behind("go").after(2 * SECOND)));
    for death in 1..=2 {
        let mut worker = cluster.worker(&[]);
        until("it holds every trial", || lab.model.arrivals("go") == 128 * death);
        worker.kill();
        until("they are reaped", || lab.status(&run).trials.running == 0);
    }
    lab.model.open("go");
    let (began, _worker) = (Instant::now(), cluster.worker(&[]));
    let errored = lab.wait(&run).trials.errored;
    format!("{}, {errored} errored", time(began.elapsed().as_secs_f64()))
}

fn long_and_small() -> String {
    let lab = Lab::new();
    let cluster = Cluster::new(&lab);
    submit_each(&cluster, 300, &questions(200, say("yes").after(SECOND)));
    let _worker = ready_worker(&lab, &cluster, &[], &[]);
    for _ in 0..20 {
        submit_each(&cluster, 1, &questions(2, say("yes").after(SECOND)));
        sleep(SECOND);
    }
    until("the small runs end", || cluster.sql("SELECT id FROM runs WHERE total = 2 AND state = 'running'").is_empty());
    let slowest = number(&cluster, "SELECT max(finished_at - created_at) / 1000.0 FROM runs WHERE total = 2");
    let counts = cluster.sql("SELECT min(completed) || ' to ' || max(completed) FROM runs WHERE total = 200");
    format!("Each long one did {counts} trials; the slowest small one ended after {}", time(slowest))
}

fn split_into(runs: usize) -> String {
    let lab = Lab::new();
    let cluster = Cluster::new(&lab);
    submit_each(&cluster, runs, &questions(10_000 / runs, say("yes")));
    let keyless = ready_worker(&lab, &cluster, &[], &[("MOCK_API_KEY", "")]);
    // Postgres is some seconds late with these counts.
    let transactions = || {
        sleep(12 * SECOND);
        number(&cluster, "SELECT xact_commit FROM pg_stat_database WHERE datname = current_database()")
    };
    let (before, after) = (transactions(), transactions());
    keyless.terminate();

    let (began, _worker) = (Instant::now(), cluster.worker(&[]));
    until("all trials have started", || lab.model.requests() >= 10_000);
    until("all runs have ended", || cluster.sql("SELECT id FROM runs WHERE state = 'running' LIMIT 1").is_empty());
    let seconds = began.elapsed().as_secs_f64();
    format!("{}; {:.0} transactions a second while they wait", time(seconds), (after - before) / 12.0)
}

fn stopped_with(grace: &str) -> String {
    let lab = Lab::new();
    let cluster = Cluster::new(&lab);
    let run = lab.submit(questions(128, say("yes").after(10 * SECOND)));
    let worker = cluster.worker(&["--grace", grace]);
    until("every call is out", || lab.model.requests() == 128);
    worker.terminate();
    let run = lab.status(&run);
    format!("{} completed, {} calls counted as dropped", run.trials.completed, run.usage.dropped_calls)
}
