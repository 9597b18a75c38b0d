//! The hosts of one run: it starts them as work comes, up to one for each core, and replaces those that are lost.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use futures::future::select_all;
use parking_lot::Mutex;
use serde::Serialize;
use serde_json::value::{RawValue, to_raw_value};
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore};
use tokio::time::{Instant, timeout};
use tokio_util::task::AbortOnDropHandle;

use super::host::{Event, Host, Turn};
use super::launch::Launch;
use crate::context::TrialError;

/// For a host to start, and to import what it needs.
const START_TIMEOUT: Duration = Duration::from_secs(600);
/// After a host failed to start, no other is started for this long.
const START_BACKOFF: Duration = Duration::from_secs(5);
/// While a host starts, the others take no more requests than this, or the first to be ready would get them all.
const MOST_REQUESTS_WHILE_GROWING: usize = 4;

pub struct Pool {
    inner: Arc<Inner>,
    size: usize,
    /// Held by the request that is next to get a host. Its queue is fair.
    head: tokio::sync::Mutex<()>,
    starts: Mutex<Vec<AbortOnDropHandle<()>>>,
    /// For hosts that run one request alone. By method, since such a request may wait for one of another kind.
    lone_places: Mutex<HashMap<&'static str, Arc<Semaphore>>>,
    /// The samples and epochs of trials that were handed back while they ran alone.
    pub(super) suspects: Mutex<HashSet<(String, u32)>>,
}

struct Inner {
    launch: Box<dyn Launch>,
    setup: Box<RawValue>,
    state: Mutex<State>,
    started: Notify,
}

#[derive(Default)]
struct State {
    hosts: Vec<Arc<Host>>,
    starting: usize,
    last_failure: Option<(Instant, String)>,
}

impl Pool {
    /// Starts nothing yet. Each host's first request is `setup` with these parameters, and it can make no callback.
    pub fn new(launch: impl Launch + 'static, setup: &impl Serialize) -> anyhow::Result<Self> {
        let (launch, setup) = (Box::new(launch), to_raw_value(setup)?);
        Ok(Self {
            inner: Arc::new(Inner { launch, setup, state: Mutex::default(), started: Notify::new() }),
            size: std::thread::available_parallelism().map_or(1, usize::from),
            head: Default::default(),
            starts: Mutex::default(),
            lone_places: Mutex::default(),
            suspects: Mutex::default(),
        })
    }

    #[must_use]
    pub fn with_size(self, size: usize) -> Self {
        Self { size, ..self }
    }

    /// Waits for a host that is idle, and takes the one with the fewest open requests.
    pub(super) async fn admit(&self) -> Result<(Arc<Host>, Turn), TrialError> {
        let _head = self.head.lock().await;
        loop {
            let started = self.inner.started.notified();
            let hosts = self.candidates()?;
            let turns = hosts.iter().map(|host| host.turn().boxed());
            let (turn, place, _) = tokio::select! {
                biased;
                first = async { select_all(turns).await }, if !hosts.is_empty() => first,
                () = started => continue,
            };
            if let Some(turn) = turn.filter(|_| hosts[place].takes_requests()) {
                return Ok((hosts[place].clone(), turn));
            }
        }
    }

    /// Also starts another host if all have work.
    fn candidates(&self) -> Result<Vec<Arc<Host>>, TrialError> {
        let mut state = self.inner.state.lock();
        state.hosts.retain(|host| host.takes_requests());
        state.last_failure.take_if(|(at, _)| at.elapsed() > START_BACKOFF);
        let mut hosts = Vec::from_iter(state.hosts.iter().map(|host| (host.open_requests(), host.clone())));
        hosts.sort_by_key(|(requests, _)| *requests);
        if let Some((_, why)) = &state.last_failure {
            if hosts.is_empty() && state.starting == 0 {
                return Err(TrialError::transient(why));
            }
        } else if state.starting == 0 && hosts.first().is_none_or(|(requests, _)| *requests > 0) {
            // Doubling, so that a short run starts few, and a long one soon has all.
            state.starting = hosts.len().max(1).min(self.size - hosts.len());
            *self.starts.lock() = (0..state.starting).map(|_| self.grow()).collect();
        }
        hosts.retain(|(requests, _)| state.starting == 0 || *requests < MOST_REQUESTS_WHILE_GROWING);
        Ok(hosts.into_iter().map(|(_, host)| host).collect())
    }

    fn grow(&self) -> AbortOnDropHandle<()> {
        let inner = self.inner.clone();
        AbortOnDropHandle::new(tokio::spawn(async move {
            let started = inner.start().await;
            let mut state = inner.state.lock();
            match started {
                Ok(host) => state.hosts.push(host),
                Err(why) => state.last_failure = Some((Instant::now(), why)),
            }
            state.starting -= 1;
            inner.started.notify_waiters();
        }))
    }

    /// A new host that gets no other request, and its place among such hosts.
    pub(super) async fn admit_alone(
        &self,
        method: &'static str,
    ) -> Result<(Arc<Host>, Turn, OwnedSemaphorePermit), TrialError> {
        let places = self.lone_places.lock().entry(method).or_insert_with(|| Semaphore::new(self.size).into()).clone();
        let place = places.acquire_owned().await.map_err(anyhow::Error::new)?;
        let host = self.inner.start().await.map_err(TrialError::transient)?;
        let turn = host.turn().await.ok_or_else(|| TrialError::transient("Python ended as soon as it had started"))?;
        Ok((host, turn, place))
    }
}

impl Inner {
    async fn start(&self) -> Result<Arc<Host>, String> {
        let start = async {
            let host = Host::new(self.launch.start().await.map_err(|error| format!("{error:#}"))?);
            let turn = host.turn().await.ok_or("Python ended as soon as it had started")?;
            match host.open(turn, "setup", &self.setup).events.recv().await {
                Some(Event::Answered(answer)) => answer.map_err(|raised| raised.message)?,
                Some(Event::Lost(exit)) => return Err(exit.why),
                _ => return Err("a callback was made during set-up".into()),
            };
            host.warm("setup");
            Ok(host)
        };
        let late = || Err(format!("it was not ready after {} s", START_TIMEOUT.as_secs()));
        timeout(START_TIMEOUT, start)
            .await
            .unwrap_or_else(|_| late())
            .map_err(|why| format!("Python did not start: {why}"))
    }
}
