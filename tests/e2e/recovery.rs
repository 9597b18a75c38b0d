//! Runs finish when a process or a service dies under them.

use std::time::Duration;

use evalq_core::report::RunStatus;
use evalq_core::trial::{EndedBy, RunState, TrialState};
use serde_json::{Value, json};

use crate::support::{
    Cluster, Lab, Service, Services, bash, call, free_address, say, script, submit, test_image, tool_results, until,
};

const TRIALS: usize = 8;
const CHECKPOINT_INTERVAL: Duration = Duration::from_secs(30);

/// An eval with one trial for each gate, whose reply waits there.
fn behind<'a>(gates: impl IntoIterator<Item = &'a str>) -> Value {
    let rows: Vec<_> = gates.into_iter().map(|gate| script([say("yes").behind(gate)])).collect();
    json!({"dataset": rows, "target": "yes", "scorers": {"right": {"type": "exact"}}})
}

#[track_caller]
fn assert_all_right(run: &RunStatus) {
    let right = &run.scores["right"];
    assert_eq!((run.state, right.scored, right.mean), (RunState::Completed, run.trials.total, Some(1.)));
}

/// Each of these spends a minute waiting for leases, checkpoints or deadlines, so they wait side by side.
#[test]
fn slow_recoveries() {
    std::thread::scope(|scope| {
        scope.spawn(|| a_trial_goes_on_elsewhere(Ending::Killed));
        scope.spawn(a_trial_that_kills_every_worker_is_errored_alone);
        scope.spawn(a_cluster_starts_in_any_order_and_outlasts_its_services);
    });
}

#[test]
fn a_drained_workers_trial_goes_on_elsewhere_at_no_cost() {
    a_trial_goes_on_elsewhere(Ending::Drained);
}

#[derive(PartialEq)]
enum Ending {
    Drained,
    Killed,
}

fn a_trial_goes_on_elsewhere(ending: Ending) {
    let lab = Lab::new();
    let cluster = Cluster::new(&lab);
    let score = || call("run_scorer", json!({"name": "ok"}));
    let delay = if ending == Ending::Killed { CHECKPOINT_INTERVAL } else { Duration::ZERO };
    let row = script([
        bash("echo one >> notes; echo two >> /tmp/notes").and(score()).after(delay),
        bash("cat notes /tmp/notes").and(score()).and(score()).behind("handover"),
        bash("echo again"),
    ]);
    let tools = json!({"bash": {"builtin": "bash"}, "run_scorer": {"builtin": "run_scorer", "default_max_calls": 2}});
    let run = lab.submit(json!({"dataset": [row], "tools": tools, "limits": {"turns": 3}}));
    let mut first = cluster.worker(&[]);
    until("the first turn is over", || lab.model.arrivals("handover") == 1);
    match ending {
        Ending::Drained => drop(first.terminate()),
        Ending::Killed => first.kill(),
    }

    lab.model.open("handover");
    let _second = cluster.worker(&[]);
    let trial = lab.results(&lab.wait(&run)).remove(0);
    let results = tool_results(&trial);
    assert_eq!(results[2].content, "one\ntwo\n");
    assert_eq!([1, 3, 4].map(|call| results[call].interim.is_some()), [true, true, false]);
    assert_eq!((trial.outcome.ended_by, trial.outcome.usage.output_tokens), (Some(EndedBy::Turns), 30));
    assert!(trial.outcome.seconds + trial.outcome.waited >= delay.as_secs_f64());
    assert_eq!((trial.attempts, lab.model.repeats()), (1 + u32::from(ending == Ending::Killed), 1));
}

fn a_trial_that_kills_every_worker_is_errored_alone() {
    let lab = Lab::new();
    let cluster = Cluster::new(&lab);
    let run = lab.submit(behind(["neighbour", "neighbour", "killer", "neighbour"]));
    for death in 1..=3 {
        if death == 3 {
            lab.model.open("neighbour");
        }
        let mut worker = cluster.worker(&[]);
        until("the worker meets the killer", || lab.model.arrivals("killer") == death);
        until("and its neighbours", || death == 3 || lab.model.arrivals("neighbour") == 3 * death);
        worker.kill();
    }
    let _survivor = cluster.worker(&[]);
    let run: RunStatus = lab.evalq(&["wait", &run.id.0, "--json"]).exits(1).json();
    let errored: Vec<_> = lab.results(&run).iter().map(|trial| trial.state == TrialState::Errored).collect();
    assert_eq!((errored, lab.model.arrivals("killer")), (vec![false, false, true, false], 3));
    assert_eq!((run.scores["right"].mean, run.scores["right"].worst_case), (Some(1.), Some(0.75)));
    until("the coordinator has counted it", || {
        let metrics = crate::support::get(&format!("{}/metrics", cluster.coordinator.url())).unwrap_or_default();
        let mut finished = metrics.lines().filter(|line| line.starts_with("evalq_trials_finished_total"));
        finished.any(|line| line.contains("errored") && line.ends_with(" 1"))
    });
}

fn a_cluster_starts_in_any_order_and_outlasts_its_services() {
    let services = Services::start();
    // With a rate limit, every model call needs Redis.
    let lab = Lab::with_settings("requests_per_minute = 60000");
    let address = free_address();
    lab.set_env("EVALQ_TOKEN", "any-order-00112233445566778899aabb");
    lab.set_env("EVALQ_LISTEN", address);
    for service in Service::ALL {
        services.stop(service);
        lab.set_env(&format!("EVALQ_{}", service.setting()), services.url(service));
    }
    let processes = [lab.evalq(&["worker", "--concurrency", "2"]), lab.evalq(&["coordinator"])];
    lab.set_env("EVALQ_SERVER", format!("http://{address}"));
    let submit_behind = |gate| {
        until("the coordinator is ready", || crate::support::get(&format!("http://{address}/healthz")).is_some());
        lab.submit(behind([gate; TRIALS]))
    };
    let outlasts = |run: RunStatus, gate, fault: &dyn Fn()| {
        until("the worker is full", || lab.model.arrivals(gate) == 2);
        fault();
        lab.model.open(gate);
        assert_all_right(&lab.wait(&run));
    };

    services.restart(Service::Postgres);
    let first = submit_behind("start");
    services.restart(Service::Redis);
    services.restart(Service::RabbitMq);
    outlasts(first, "start", &|| {});

    outlasts(submit_behind("crash"), "crash", &|| {
        Service::ALL.into_iter().for_each(|service| services.cut(service));
        lab.model.open("crash");
        for service in Service::ALL {
            services.restart(service);
            services.mend(service);
        }
    });
    assert_eq!(lab.model.repeats(), 0);

    outlasts(submit_behind("move"), "move", &|| Service::ALL.into_iter().for_each(|service| services.strand(service)));
    for log in processes.map(|process| process.terminate().stderr) {
        assert!(log.contains("waiting for") && !log.contains("lapin"), "{log}");
    }
}

#[test]
fn a_second_coordinator_takes_over_from_a_killed_one() {
    let lab = Lab::new();
    let mut cluster = Cluster::new(&lab);
    let run = lab.submit(behind(["takeover"; TRIALS]));
    let _worker = cluster.worker(&["--concurrency", "2"]);
    until("the worker is full", || lab.model.arrivals("takeover") == 2);

    let second = cluster.another_coordinator();
    cluster.coordinator.process.kill();
    lab.set_env("EVALQ_SERVER", second.url());
    let later = lab.submit(behind(["takeover"; TRIALS]));
    lab.model.open("takeover");
    for run in [run, later] {
        assert_all_right(&lab.wait(&run));
    }
    assert_eq!(lab.model.repeats(), 0);
}

#[test]
fn a_suspect_that_waits_to_be_alone_keeps_no_sandbox_from_its_neighbour() {
    let lab = Lab::new();
    let cluster = Cluster::new(&lab);
    let row = script([bash("true").and(submit())]);
    let suspect = lab.submit(json!({"dataset": [row], "tools": {"bash": {"builtin": "bash"}}}));
    lab.evalq(&["pause", &suspect.id.0]).answers();
    cluster.sql("UPDATE trials SET deaths = 2");
    let neighbour = lab.submit(json!({"dataset": [script([say("yes").behind("scoring")])]}));
    let _worker = cluster.worker(&["--sandboxes", "1"]);
    until("the neighbour has started", || lab.model.arrivals("scoring") == 1);
    lab.evalq(&["resume", &suspect.id.0]).answers();
    until("the suspect is claimed", || lab.status(&suspect).trials.running == 1);

    lab.model.open("scoring");
    assert_eq!([neighbour, suspect].map(|run| lab.wait(&run).trials.completed), [1, 1]);
}

#[test]
fn a_worker_that_loses_docker_leaves_its_trials_to_others() {
    let lab = Lab::new().on("docker");
    let cluster = Cluster::new(&lab);
    let (host, link) = (std::env::var("DOCKER_HOST").unwrap_or_default(), lab.path("docker.sock"));
    std::os::unix::fs::symlink(host.strip_prefix("unix://").unwrap_or("/var/run/docker.sock"), &link).unwrap();
    let _broken = cluster.worker_with(&[], &[("DOCKER_HOST", &format!("unix://{}", link.display()))]);
    let row = script([bash("true").and(submit()).behind("docker")]);
    let tools = json!({"bash": {"builtin": "bash"}});
    let run = lab.submit(json!({"dataset": [row], "tools": tools, "sandbox": {"image": test_image()}}));
    until("the trial has started", || lab.model.arrivals("docker") == 1);
    std::fs::remove_file(link).unwrap();
    lab.model.open("docker");
    until("no worker can take the run", || lab.status(&run).reason.is_some());

    let _sound = cluster.worker(&[]);
    assert_eq!(lab.results(&lab.wait(&run))[0].attempts, 1);
}

#[test]
fn a_killed_embedded_run_is_resumed_and_so_is_a_killed_resume() {
    let lab = Lab::new();
    lab.model.open("open");
    let mut process = lab.start_run(behind(["open", "first", "open", "second", "open"]), &["--concurrency", "1"]);
    for gate in ["first", "second"] {
        until("a trial is running", || lab.model.arrivals(gate) == 1);
        process.kill();
        let left: RunStatus = lab.evalq(&["status", "latest", "--json"]).answers().json();
        assert!(left.partial && left.trials.running == 0 && left.reason.unwrap().contains("evalq resume"));
        lab.model.open(gate);
        process = lab.evalq(&["resume", "latest", "--concurrency", "1", "--json"]);
    }
    assert_all_right(&process.exits(0).json());
    assert_eq!(lab.model.repeats(), 2);
}

#[test]
fn embedded_commands_in_one_data_folder_do_not_harm_each_other() {
    let lab = Lab::new();
    let eval = lab.eval(behind(["together"; TRIALS]));
    let runs = [(); 2].map(|()| lab.evalq(&["run", eval, "--json", "--concurrency", "2"]));
    until("both runs are under way", || lab.model.arrivals("together") == 4);
    let meddler = lab.evalq(&["resume", "latest", "--json"]);
    assert!(lab.evalq(&["delete", "latest"]).exits(2).stderr.contains("is running"));

    lab.model.open("together");
    for process in runs.into_iter().chain([meddler]) {
        assert_all_right(&process.exits(0).json());
    }
    assert_eq!(lab.model.requests(), 2 * TRIALS);
}

#[test]
fn a_worker_that_is_stopped_before_it_has_a_database_says_why_it_ends() {
    let lab = Lab::new();
    let silent = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    for (service, scheme) in Service::ALL.into_iter().zip(["postgres", "amqp", "redis"]) {
        lab.set_env(&format!("EVALQ_{}", service.setting()), format!("{scheme}://{}", silent.local_addr().unwrap()));
    }
    let worker = lab.evalq(&["worker"]);
    let _connection = silent.accept().unwrap();
    assert!(worker.terminate().stderr.contains("stopping on SIGTERM"));
}

#[cfg(target_os = "linux")]
#[test]
fn an_embedded_run_keeps_its_results_until_the_disk_takes_them() {
    use rustix::process::{Pid, Resource, Rlimit, getrlimit, prlimit};

    let lab = Lab::new();
    let run = lab.command(&["run", lab.eval(behind(["full"])), "--json"]);
    // With the signal ignored, a write past the limit on a file's size just fails, as one over a quota does.
    let mut command = std::process::Command::new("env");
    command.arg("--ignore-signal=XFSZ").arg(run.get_program()).args(run.get_args()).current_dir(lab.path(""));
    command.env_clear().envs(run.get_envs().filter_map(|(name, value)| Some((name, value?))));
    let process = crate::support::Process::spawn(&mut command, &lab.path("run"));
    let usual = getrlimit(Resource::Fsize);
    let limit_files = |current| {
        prlimit(Some(Pid::from_child(&process.child)), Resource::Fsize, Rlimit { current, ..usual }).unwrap();
    };
    until("the trial is running", || lab.model.arrivals("full") == 1);
    limit_files(Some(4096));
    lab.model.open("full");
    until("it waits", || std::fs::read_to_string(lab.path("run.err")).unwrap().contains("waiting for the database"));
    limit_files(usual.current);
    assert_all_right(&process.exits(0).json());
    assert_eq!(lab.model.requests(), 1);
}

/// As systemd does by default.
#[cfg(target_os = "linux")]
#[test]
fn a_scorer_that_is_stopped_together_with_its_worker_runs_again() {
    use rustix::process::{Pid, Signal, kill_process};

    fn descendants(parent: i32) -> Vec<i32> {
        let threads = std::fs::read_dir(format!("/proc/{parent}/task")).into_iter().flatten().flatten();
        let listed: String =
            threads.flat_map(|thread| std::fs::read_to_string(thread.path().join("children"))).collect();
        let children = listed.split_whitespace().map(|child| child.parse().unwrap());
        children.flat_map(|child| [vec![child], descendants(child)].concat()).collect()
    }
    let is_asleep = |pid: &i32| std::fs::read(format!("/proc/{pid}/comm")).is_ok_and(|name| name == b"sleep\n");

    let lab = Lab::new();
    let scorers = json!({"ok": {"type": "command", "run": "sleep 600"}});
    let process = lab.start_run(json!({"dataset": [{"input": "Hello"}], "scorers": scorers}), &[]);
    let scorer = crate::support::until_some("the scorer runs", || {
        descendants(process.child.id() as i32).into_iter().find(is_asleep)
    });
    process.signal(Signal::TERM);
    kill_process(Pid::from_raw(scorer).unwrap(), Signal::TERM).unwrap();
    let run: RunStatus = process.exits(1).json();
    assert_eq!((run.trials.pending, run.scores["ok"].scored), (1, 0));
}
