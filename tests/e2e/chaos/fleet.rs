//! Two coordinators and some workers, and the faults that can be dealt to them and to their services.

use std::thread::sleep;
use std::time::Duration;

use rand::RngExt;
use rand::rngs::StdRng;
use rustix::process::Signal;

use crate::support::cluster::Coordinator;
use crate::support::model::{Model, STALE_KEY};
use crate::support::{API_KEY, Cluster, Process, Service, Services, until};

const WORKERS: usize = 3;

#[derive(Clone, Copy, Debug)]
pub enum Fault {
    KillWorker,
    FreezeWorker,
    DrainWorker,
    /// One with a stale key joins, in place of the last such.
    SickWorker,
    ProviderOutage,
    KillCoordinator,
    Restart(Service),
    Cut(Service),
}

impl Fault {
    pub const ALL: [Self; 13] = [
        Self::KillWorker,
        Self::FreezeWorker,
        Self::DrainWorker,
        Self::SickWorker,
        Self::ProviderOutage,
        Self::KillCoordinator,
        Self::Restart(Service::Postgres),
        Self::Restart(Service::RabbitMq),
        Self::Restart(Service::Redis),
        Self::Restart(Service::S3),
        Self::Cut(Service::Postgres),
        Self::Cut(Service::RabbitMq),
        Self::Cut(Service::Redis),
    ];
}

struct Worker {
    /// What Postgres knows its connections by.
    name: String,
    process: Process,
}

pub struct Fleet<'a> {
    working: Vec<Worker>,
    frozen: Vec<Worker>,
    draining: Vec<Worker>,
    sick: Option<Worker>,
    hired: usize,
    /// Of each worker.
    seats: String,
    second: Coordinator,
    pub cluster: Cluster<'a>,
    services: &'a Services,
}

impl<'a> Fleet<'a> {
    pub fn new(cluster: Cluster<'a>, services: &'a Services, seats: usize) -> Self {
        let (working, frozen, draining) = Default::default();
        let mut fleet = Self {
            working,
            frozen,
            draining,
            sick: None,
            hired: 0,
            seats: seats.to_string(),
            second: cluster.another_coordinator(),
            cluster,
            services,
        };
        (0..WORKERS).for_each(|_| fleet.hire());
        fleet
    }

    fn hire(&mut self) {
        let worker = self.start_worker(API_KEY);
        self.working.push(worker);
    }

    fn start_worker(&mut self, key: &str) -> Worker {
        self.hired += 1;
        let name = format!("worker{}", self.hired);
        let url = format!("{}?application_name={name}", self.services.url(Service::Postgres));
        let flags = ["--concurrency", &self.seats, "--sandboxes", &self.seats];
        let process = self.cluster.worker_with(&flags, &[("EVALQ_DATABASE_URL", &url), ("MOCK_API_KEY", key)]);
        Worker { name, process }
    }

    fn drain(&mut self, worker: Worker) {
        // In its first moments a process cannot catch a signal yet, and would be killed instead.
        until("the worker listens for SIGTERM", || worker.process.catches(Signal::TERM));
        worker.process.signal(Signal::TERM);
        self.draining.push(worker);
    }

    pub fn deal(&mut self, fault: Fault, model: &Model, random: &mut StdRng) {
        // Drawn whatever the fault and the fleet, so that a seed always gives the same sequence.
        let (choice, length) = (random.random_range(0..60), Duration::from_millis(random.random_range(200..5000)));
        match fault {
            Fault::KillWorker => self.take_worker(choice).process.kill(),
            Fault::FreezeWorker => {
                let worker = self.take_worker(choice);
                worker.process.signal(Signal::STOP);
                self.frozen.push(worker);
            }
            Fault::DrainWorker => {
                let worker = self.take_worker(choice);
                self.drain(worker);
            }
            Fault::SickWorker => {
                let worker = self.start_worker(STALE_KEY);
                if let Some(last) = self.sick.replace(worker) {
                    self.drain(last);
                }
            }
            Fault::ProviderOutage => {
                model.set_down(true);
                sleep(length * 3);
                model.set_down(false);
            }
            Fault::KillCoordinator if choice % 2 == 0 => self.cluster.restart_coordinator(),
            Fault::KillCoordinator => {
                self.second.process.kill();
                self.second = self.cluster.another_coordinator();
            }
            Fault::Restart(service) => self.services.restart(service),
            Fault::Cut(service) => {
                self.services.cut(service);
                sleep(length);
                self.services.mend(service);
            }
        }
    }

    /// One that is running trials, if there is one. Another takes its place.
    fn take_worker(&mut self, choice: usize) -> Worker {
        let (busy, count) = (self.holders("'running'"), self.working.len());
        let mut places = (0..count).map(|step| (choice + step) % count);
        let place = places.find(|&place| busy.contains(&self.working[place].name));
        let worker = self.working.remove(place.unwrap_or(0));
        if self.working.len() < WORKERS {
            self.hire();
        }
        worker
    }

    /// The workers that were the last to claim some trial that is in one of these states.
    fn holders(&self, states: &str) -> Vec<String> {
        let query = format!("SELECT DISTINCT worker FROM holders JOIN trials USING (n) WHERE state IN ({states})");
        self.cluster.sql(&query).lines().map(String::from).collect()
    }

    /// Wakes a frozen worker at the worst moment, when others have just claimed all that it holds.
    pub fn thaw_replaced(&mut self) {
        if !self.frozen.is_empty() {
            let holders = self.holders("'running', 'pending'");
            for worker in self.frozen.extract_if(.., |worker| !holders.contains(&worker.name)) {
                worker.process.signal(Signal::CONT);
                self.working.push(worker);
            }
        }
    }

    /// Checks that the drained workers ended well, and starts one to sweep the host. Lists any that ended by themselves.
    pub fn settle(&mut self) -> Vec<String> {
        self.draining.drain(..).for_each(|worker| drop(worker.process.exits(0)));
        self.hire();
        self.working.iter_mut().chain(&mut self.sick).filter_map(|worker| worker.process.ending()).collect()
    }
}
