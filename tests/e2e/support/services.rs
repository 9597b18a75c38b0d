//! A Postgres, a RabbitMQ, a Redis and an S3 server of a test's own, to crash and cut off. They take some seconds to start.

use std::collections::HashMap;
use std::io::{BufRead, BufReader};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};

use reqwest::Url;
use tempfile::TempDir;

use super::Lab;
use super::relay::Relay;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Service {
    Postgres,
    RabbitMq,
    Redis,
    S3,
}

impl Service {
    /// That a cluster needs.
    pub const ALL: [Self; 3] = [Self::Postgres, Self::RabbitMq, Self::Redis];

    /// Follows `EVALQ_` in the binary's variable, and `EVALQ_TEST_` in that of the tests.
    pub fn setting(self) -> &'static str {
        match self {
            Self::Postgres => "DATABASE_URL",
            Self::RabbitMq => "AMQP_URL",
            Self::Redis => "REDIS_URL",
            Self::S3 => "S3_URL",
        }
    }

    fn name(self) -> String {
        format!("{self:?}").to_lowercase()
    }

    /// Of the one that all tests share.
    pub fn shared_url(self) -> Url {
        let variable = format!("EVALQ_TEST_{}", self.setting());
        let url = std::env::var(&variable).unwrap_or_else(|_| panic!("{variable} is not set: use scripts/test"));
        url.parse().unwrap()
    }
}

pub struct Services {
    /// Stops the services when its stdin closes, which also happens if the test is killed.
    holder: Child,
    relayed: HashMap<Service, (Url, Relay)>,
    folder: TempDir,
}

impl Services {
    pub fn start() -> Self {
        Self::start_only(&Service::ALL)
    }

    pub fn start_only(services: &[Service]) -> Self {
        let folder = TempDir::with_prefix("evalq-services-").unwrap();
        let mut hold = script(folder.path());
        hold.arg("hold").args(services.iter().map(|service| service.name()));
        // A group of its own keeps Ctrl-C from ending it before it has cleaned up.
        let mut holder = hold.stdin(Stdio::piped()).stdout(Stdio::piped()).process_group(0).spawn().unwrap();
        let mut exports = BufReader::new(holder.stdout.take().unwrap()).lines();
        let relayed = services.iter().map(|&service| {
            let export = exports.next().expect("the services did not start").unwrap();
            let prefix = format!("export EVALQ_TEST_{}=", service.setting());
            let mut url: Url = export.strip_prefix(&prefix).unwrap().parse().unwrap();
            let relay = Relay::to(url.port().unwrap());
            url.set_port(Some(relay.port())).unwrap();
            (service, (url, relay))
        });
        Self { holder, relayed: relayed.collect(), folder }
    }

    /// Their `EVALQ_SERVICES_DIR`.
    pub fn folder(&self) -> &Path {
        self.folder.path()
    }

    pub fn url(&self, service: Service) -> Url {
        self.relayed[&service].0.clone()
    }

    /// Has the lab's commands from now on keep their files in the S3 server.
    pub fn keep_files_of(&self, lab: &Lab) {
        let url = self.url(Service::S3);
        lab.set_env("EVALQ_BLOB_URL", "s3://evalq/files");
        lab.set_env("AWS_ENDPOINT_URL", url.origin().ascii_serialization());
        lab.set_env("AWS_ACCESS_KEY_ID", url.username());
        lab.set_env("AWS_SECRET_ACCESS_KEY", url.password().unwrap());
    }

    /// As a crash would.
    pub fn stop(&self, service: Service) {
        self.tell("stop", service);
    }

    /// Stops the service if it is up, and starts it again. Postgres and S3 keep their data, and the others come back empty.
    pub fn restart(&self, service: Service) {
        self.stop(service);
        self.tell("up", service);
    }

    /// No byte passes to or from the service until [`Services::mend`].
    pub fn cut(&self, service: Service) {
        self.relayed[&service].1.set_cut(true);
    }

    pub fn mend(&self, service: Service) {
        self.relayed[&service].1.set_cut(false);
    }

    /// As when the service moves to another host: open connections hear nothing more, not even that they are closed.
    pub fn strand(&self, service: Service) {
        self.relayed[&service].1.strand();
    }

    fn tell(&self, verb: &str, service: Service) {
        let name = service.name();
        let status = script(self.folder.path()).args([verb, &name]).status().unwrap();
        assert!(status.success(), "scripts/services {verb} {name}: {status}");
    }
}

impl Drop for Services {
    fn drop(&mut self) {
        // Waiting closes its stdin first.
        let _ = self.holder.wait();
    }
}

fn script(folder: &Path) -> Command {
    let mut command = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/services"));
    command.env("EVALQ_SERVICES_DIR", folder);
    command
}
