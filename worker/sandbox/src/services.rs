//! Starts the services' own programs, each once those that it depends on are healthy, and runs health checks.

use std::collections::HashSet;
use std::time::Duration;

use evalq_core::plan::{Healthcheck, Service};
use evalq_guest::protocol::{Exit, Launch, Output, Run};
use futures::StreamExt;
use futures::future::try_join_all;
use futures::stream::FuturesUnordered;
use indexmap::IndexMap;
use tokio::time::sleep;
use tokio_util::task::AbortOnDropHandle;

use crate::backends::{Probe, StartedService};
use crate::command::Command;
use crate::error::SandboxError;
use crate::sandbox::{Daemon, Sandbox};

const DEFAULT_HEALTH_TIMEOUT: Duration = Duration::from_secs(60);
const SHORTEST_HEALTH_TIMEOUT: Duration = Duration::from_secs(1);
const FIRST_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_millis(400);
const KEPT_OUTPUT: u64 = 2000;

pub async fn start(sandbox: &mut Sandbox, services: &IndexMap<String, Service>) -> Result<(), SandboxError> {
    let mut healthy = HashSet::new();
    while healthy.len() < services.len() {
        let is_next = |(name, service): &(&String, &Service)| {
            !healthy.contains(*name) && service.depends_on.iter().all(|other| healthy.contains(other))
        };
        let next: Vec<_> = services.iter().filter(is_next).collect();
        if next.is_empty() {
            return Err(SandboxError::Refused("`depends_on` goes in a circle, or names no service".into()));
        }
        let starts = next.iter().map(|&(name, service)| start_one(sandbox, name, service));
        let daemons = try_join_all(starts).await?;
        sandbox.daemons.extend(daemons.into_iter().flatten());
        healthy.extend(next.into_iter().map(|(name, _)| name));
    }
    Ok(())
}

async fn start_one(sandbox: &Sandbox, name: &str, service: &Service) -> Result<Option<Daemon>, SandboxError> {
    let StartedService { guest, program, image_check } = &sandbox.services[name];
    if program.is_empty() {
        return Err(SandboxError::Refused(format!("service `{name}` needs a `command`, since its image has none")));
    }
    let (guest, run) = (guest.clone(), request(Launch::Words(program.clone())));
    let (lost, action) = (sandbox.lost_service.clone(), format!("keep service `{name}` running"));
    let mut daemon = AbortOnDropHandle::new(tokio::spawn(async move {
        let ended = guest.run(run, std::future::pending()).await;
        if let Err(error @ SandboxError::Infrastructure(_)) = &ended {
            let _ = lost.set(SandboxError::cannot(&action, error.clone()));
        }
        ended
    }));
    if service.healthcheck.is_none() && image_check.is_none() {
        return Ok(Some(daemon));
    }
    let mut health = std::pin::pin!(sandbox.wait_until_healthy(Some(name), service.healthcheck.as_ref()));
    let ended = tokio::select! {
        healthy = &mut health => return healthy.map(|()| Some(daemon)),
        ended = &mut daemon => ended.map_err(|error| SandboxError::cannot("run a service", error))??,
    };
    match ended.exit {
        // It may have put itself in the background.
        Exit::Code(0) => health.await.map(|()| None),
        _ => {
            let said = describe(&sandbox.secrets.hide_in(ended));
            Err(SandboxError::Refused(format!("service `{name}` stopped before it was healthy: {said}")))
        }
    }
}

impl Sandbox {
    /// Waits for the image's check, if the spec asks for that, and then for `check`.
    pub async fn wait_until_healthy(
        &self,
        service: Option<&str>,
        check: Option<&Healthcheck>,
    ) -> Result<(), SandboxError> {
        let of_image = service.and_then(|name| self.services.get(name)).map_or(&self.image_check, |it| &it.image_check);
        let own = check.map(|check| Probe { launch: Launch::Shell(check.run.clone(), false), seconds: check.timeout });
        for probe in of_image.iter().chain(&own) {
            self.wait_for(service, probe).await?;
        }
        Ok(())
    }

    /// Tries the check until it passes. Its timeout is counted as a command's is.
    async fn wait_for(&self, service: Option<&str>, check: &Probe) -> Result<(), SandboxError> {
        let (guest, guests) = (self.guest(service)?, self.guests());
        let name = service.map_or("the sandbox".into(), |name| format!("service `{name}`"));
        let timeout = check.seconds.map(|seconds| Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX));
        let timeout = timeout.unwrap_or(DEFAULT_HEALTH_TIMEOUT).max(SHORTEST_HEALTH_TIMEOUT);
        let (timer, mut last) = (self.cpu.timer(timeout).await, Output::silent(Exit::TimedOut));
        let tries = async {
            let (mut pause, mut running) = (FIRST_PAUSE, FuturesUnordered::new());
            loop {
                running.push(guest.run(request(check.launch.clone()), std::future::pending()));
                // A try may hang on a server that was not ready, so another starts beside it.
                let Ok(Some(ended)) = tokio::time::timeout(timeout / 4, running.next()).await else { continue };
                last = ended?;
                if last.exit == Exit::Code(0) {
                    return Ok(());
                }
                sleep(pause).await;
                pause = LONGEST_PAUSE.min(pause * 2);
            }
        };
        tokio::select! {
            passed = tries => return passed.map_err(|error| match error {
                SandboxError::Broken(why) => SandboxError::Refused(format!("cannot check {name}: {why}")),
                other => other,
            }),
            _ = timer.expired(&guests) => {}
        }
        let said = describe(&self.secrets.hide_in(last));
        Err(SandboxError::infrastructure(format!(
            "{name} did not become healthy; its healthcheck never passed: {said}"
        )))
    }
}

fn request(launch: Launch) -> Run {
    Run { launch, max_output: KEPT_OUTPUT, ..Command::default().into() }
}

fn describe(Output { stdout, stderr, exit }: &Output) -> String {
    let printed = [&stdout.head[..], &stdout.tail, &stderr.head, &stderr.tail].concat();
    let ending = match exit {
        Exit::Code(code) => format!("exit code {code}"),
        Exit::TimedOut => "timed out".into(),
        Exit::NotStarted(why) => why.clone(),
    };
    format!("{ending}\n{}", String::from_utf8_lossy(&printed)).trim_end().into()
}
