//! How a cluster grows: with workers, and with the size of a run.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use evalq_core::report::{RunStatus, WorkerStatus};

use crate::data::quiz;
use crate::measure::{self, Table, evalq, peak_megabytes, time};
use crate::support::{Cluster, Lab, free_address, get, say, until};

const CONCURRENCY: usize = 32;
const LATENCY: Duration = Duration::from_secs(2);
const ROUNDS: usize = 6;

/// The sum of a counter's series over all processes.
fn total(urls: &[String], counter: &str) -> f64 {
    let pages = String::from_iter(urls.iter().map(|url| get(&format!("{url}/metrics")).unwrap()));
    let series = pages.lines().filter(|line| line.starts_with(counter));
    series.map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap()).fold(0.0, |sum, value| sum + value)
}

pub fn scaling() {
    let (mut table, mut alone) = (Table::default(), None);
    for (workers, slow) in [(1, true), (2, true), (4, true), (8, true), (16, true), (1, false)] {
        let lab = Lab::new();
        let cluster = Cluster::new(&lab);
        let addresses = Vec::from_iter((0..workers).map(|_| free_address().to_string()));
        let flags = ["--concurrency", &CONCURRENCY.to_string()];
        let flags = if slow { &flags[..] } else { &[] };
        let _workers =
            Vec::from_iter(addresses.iter().map(|at| cluster.worker_with(flags, &[("EVALQ_METRICS_LISTEN", at)])));
        until("all are alive", || lab.json::<Vec<WorkerStatus>>(&["workers"]).len() == workers);

        let trials = if slow { workers * CONCURRENCY * ROUNDS } else { 50_000 };
        let eval = quiz(&lab, trials);
        if slow {
            lab.model.fix("answers", say("42").after(LATENCY));
        }
        let urls = Vec::from_iter(addresses.iter().map(|at| format!("http://{at}")).chain([cluster.coordinator.url()]));
        let counters = [
            ("Write transactions a trial", "evalq_store_transactions"),
            ("Broker messages a trial", "messaging_client_sent_messages"),
            ("Redis calls a trial", "evalq_counter_calls"),
        ];
        let before = counters.map(|(_, counter)| total(&urls, counter));
        let rate = trials as f64 / measure::run(&lab, eval, &[]).seconds;
        table.column(if slow { format!("{workers}") } else { "1, instant model".into() });
        table.cell("Trials a second", format!("{rate:.0}"));
        if slow {
            table.cell(
                "Share of linear",
                format!("{:.0}%", 100.0 * rate / (*alone.get_or_insert(rate) * workers as f64)),
            );
        }
        for ((row, counter), before) in counters.into_iter().zip(before) {
            table.cell(row, format!("{:.2}", (total(&urls, counter) - before) / trials as f64));
        }
    }
    table.print();
}

pub fn million() {
    let mut table = Table::default();
    for clustered in [false, true] {
        table.column(if clustered { "Cluster" } else { "Embedded" });
        let lab = Lab::new();
        let cluster = clustered.then(|| Cluster::new(&lab));
        let worker = cluster.as_ref().map(|cluster| cluster.worker(&[]));
        let eval = quiz(&lab, 1_000_000);
        let (ended, end) = mpsc::channel::<()>();
        let (mut run, mut looks) = std::thread::scope(|scope| {
            let looks = scope.spawn(|| watch_status(&lab, end));
            let run = measure::run(&lab, eval, &[]);
            drop(ended);
            (run, looks.join().unwrap())
        });
        assert_eq!(run.run().scores["correct"].scored, 1_000_000);
        looks.sort_by(f64::total_cmp);
        table.cell("`run`", run);
        table.cell("`status` meanwhile, median", time(looks[looks.len() / 2]));
        table.cell("`status` meanwhile, slowest", format!("{} of {}", time(looks[looks.len() - 1]), looks.len()));
        let servers = cluster.iter().map(|cluster| ("Coordinator", &cluster.coordinator.process));
        for (row, process) in servers.chain(worker.iter().map(|worker| ("Worker", worker))) {
            table.cell(row, format!("{} MB", peak_megabytes(process.child.id()).unwrap()));
        }
        table.cell("`results`", evalq(&lab, &["results", "latest"]));
    }
    table.print();
}

/// How long each `status` took, once a second from the admission until `end`.
fn watch_status(lab: &Lab, end: mpsc::Receiver<()>) -> Vec<f64> {
    let (mut looks, mut admitted) = (Vec::new(), false);
    while end.recv_timeout(Duration::from_secs(1)) == Err(RecvTimeoutError::Timeout) {
        admitted = admitted || !lab.json::<Vec<RunStatus>>(&["runs"]).is_empty();
        looks.extend(admitted.then(|| evalq(lab, &["status", "latest"]).seconds));
    }
    looks
}
