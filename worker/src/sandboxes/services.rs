//! Starts the services' own programs, each once those that it depends on are healthy.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use evalq_shared::spec::{Healthcheck, Service};
use futures::future::try_join_all;
use indexmap::IndexMap;
use tokio::time::{Instant, sleep, sleep_until};
use tokio_util::task::AbortOnDropHandle;

use super::guest::Guest;
use super::protocol::{Launch, Run};
use super::{Command, Exit, Output, Program, Sandbox, SandboxError};

const DEFAULT_HEALTH_TIMEOUT: Duration = Duration::from_secs(60);
const LONGEST_HEALTH_TIMEOUT: Duration = Duration::from_secs(24 * 3600);
const FIRST_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);
const KEPT_OUTPUT: u64 = 2000;

/// A service's program, which runs for as long as this is held.
pub type Daemon = AbortOnDropHandle<Result<Output, SandboxError>>;

pub async fn start(
    sandbox: &mut Sandbox,
    services: &IndexMap<String, Service>,
    programs: &HashMap<String, Vec<String>>,
) -> Result<(), SandboxError> {
    let mut healthy = HashSet::new();
    while healthy.len() < services.len() {
        let is_next = |(name, service): &(&String, &Service)| {
            !healthy.contains(*name) && service.depends_on.iter().all(|other| healthy.contains(other))
        };
        let next: Vec<_> = services.iter().filter(is_next).collect();
        if next.is_empty() {
            return Err(SandboxError::Refused("`depends_on` goes in a circle, or names no service".into()));
        }
        let starts: Vec<_> = next
            .iter()
            .filter_map(|&(name, service)| {
                Some(start_one(name, service, sandbox.services.get(name)?.clone(), programs.get(name)?))
            })
            .collect();
        sandbox.daemons.extend(try_join_all(starts).await?.into_iter().flatten());
        healthy.extend(next.into_iter().map(|(name, _)| name));
    }
    Ok(())
}

async fn start_one(
    name: &str,
    service: &Service,
    guest: Arc<Guest>,
    words: &[String],
) -> Result<Option<Daemon>, SandboxError> {
    if words.is_empty() {
        return Err(SandboxError::Refused(format!("service `{name}` needs a `command`, since its image has none")));
    }
    let (run, host) = (request(Launch::Words(words.to_vec())), guest.clone());
    let mut daemon = AbortOnDropHandle::new(tokio::spawn(async move { host.run(run, std::future::pending()).await }));
    let Some(healthcheck) = &service.healthcheck else { return Ok(Some(daemon)) };

    let mut health = std::pin::pin!(wait_for_health(name, &guest, healthcheck));
    let ended = tokio::select! {
        healthy = &mut health => return healthy.map(|()| Some(daemon)),
        ended = &mut daemon => ended.map_err(|error| SandboxError::fault("run a service", error))??,
    };
    match ended.exit {
        // It may have put itself in the background.
        Exit::Code(0) => health.await.map(|()| None),
        _ => {
            Err(SandboxError::Refused(format!("service `{name}` stopped before it was healthy: {}", describe(&ended))))
        }
    }
}

async fn wait_for_health(name: &str, guest: &Guest, healthcheck: &Healthcheck) -> Result<(), SandboxError> {
    let timeout = healthcheck.timeout.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    let deadline = Instant::now() + timeout.unwrap_or(DEFAULT_HEALTH_TIMEOUT).min(LONGEST_HEALTH_TIMEOUT);
    let mut pause = FIRST_PAUSE;
    loop {
        let check = request(Launch::Shell(healthcheck.run.clone(), false));
        let output = guest.run(check, sleep_until(deadline)).await.map_err(|error| match error {
            SandboxError::Broken(why) => SandboxError::Refused(format!("cannot check service `{name}`: {why}")),
            other => other,
        })?;
        if output.exit == Exit::Code(0) {
            return Ok(());
        }
        if Instant::now() + pause >= deadline {
            // A busy host can cause this, so it is worth another attempt.
            return Err(SandboxError::Fault(format!("service `{name}` did not become healthy: {}", describe(&output))));
        }
        sleep(pause).await;
        pause = LONGEST_PAUSE.min(pause * 2);
    }
}

fn request(launch: Launch) -> Run {
    Run { launch, max_output: KEPT_OUTPUT, ..Command::new(Program::Shell(String::new())).into() }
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
