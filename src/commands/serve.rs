//! The commands that keep running: `coordinator`, `worker` and `view`.

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::http::StatusCode;
use axum::routing::get;
use evalq_backends::counters::RedisCounters;
use evalq_backends::objects::{self, Objects};
use evalq_backends::queue::RabbitQueue;
use evalq_backends::retry::Outage;
use evalq_backends::services::{Scope, Services};
use evalq_backends::store::{Store, StoreError, with_retry};
use evalq_coordinator::Coordinator;
use evalq_coordinator::api::{self, ClientLimits, Tokens, random_token};
use evalq_worker::Worker;
use futures::TryFutureExt;
use rustix::process::{Resource, getrlimit};
use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;

use crate::app::App;
use crate::cli::Capacity;
use crate::embedded::Embedded;
use crate::exit::{Exit, Failure, Outcome};
use crate::{display, signals};

/// How long requests in progress may take once a server has been asked to stop.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(5);
/// How often `view` checks whether a data folder has appeared.
const DATA_POLL_INTERVAL: Duration = Duration::from_millis(250);
const OBJECT_STORE_TIMEOUT: Duration = Duration::from_secs(5);
const COORDINATOR_CONNECTIONS: u32 = 10;
const WORKER_CONNECTIONS: u32 = 4;

/// A cluster's services. Their URLs are checked at once, and only the database is waited for.
pub struct Addresses<'a> {
    pub database: &'a str,
    pub amqp: &'a str,
    pub redis: &'a str,
    objects: Option<Arc<dyn Objects>>,
}

impl<'a> Addresses<'a> {
    pub fn of(app: &'a App) -> Result<Self, Failure> {
        let settings = &app.settings;
        match (&settings.database_url, &settings.amqp_url, &settings.redis_url) {
            (Some(database), Some(amqp), Some(redis)) => {
                let addresses = Self { database, amqp, redis, objects: app.objects()? };
                addresses.queue("").and(addresses.counters("")).map(|_| addresses)
            }
            given => {
                let named =
                    [("EVALQ_DATABASE_URL", given.0), ("EVALQ_AMQP_URL", given.1), ("EVALQ_REDIS_URL", given.2)];
                let missing: Vec<_> = named.iter().filter(|(_, url)| url.is_none()).map(|(name, _)| *name).collect();
                Err(Failure::bad_input(format!("a cluster needs the URLs of its services: set {}", missing.join(", "))))
            }
        }
    }

    pub fn queue(&self, deployment: &str) -> Result<RabbitQueue, Failure> {
        RabbitQueue::new(self.amqp, deployment).map_err(|why| Failure::bad_input(format!("EVALQ_AMQP_URL: {why}")))
    }

    pub fn counters(&self, deployment: &str) -> Result<RedisCounters, Failure> {
        RedisCounters::new(self.redis, deployment).map_err(|why| Failure::bad_input(format!("EVALQ_REDIS_URL: {why}")))
    }

    async fn connect(&self, connections: u32) -> Result<Services, Failure> {
        let store = with_retry(|| Store::postgres(self.database, connections)).await?;
        let store = store.with_objects(self.objects.clone());
        // A wrong setting stops the process. An object store that is down delays only what needs it.
        let check = async {
            store.confirm_objects().await?;
            if let Some(objects) = &self.objects {
                objects::probe(&**objects).await?;
            }
            Ok::<_, StoreError>(())
        };
        if let Ok(Err(error)) = tokio::time::timeout(OBJECT_STORE_TIMEOUT, check).await
            && !error.is_outage()
        {
            return Err(error.into());
        }
        let (queue, counters) =
            (Arc::new(self.queue(store.deployment())?), Arc::new(self.counters(store.deployment())?));
        Ok(Services { store, queue, counters, scope: Scope::Fleet })
    }
}

/// A bound port, which can serve one set of routes after another.
struct Port {
    listener: std::net::TcpListener,
    limits: ClientLimits,
}

async fn bind(app: &App, address: &str) -> Result<Port, Failure> {
    let bound = TcpListener::bind(address).await.and_then(TcpListener::into_std);
    let listener = bound.map_err(|error| Failure::bad_input(format!("cannot listen on {address}: {error}")))?;
    let open_files = getrlimit(Resource::Nofile).current;
    Ok(Port { listener, limits: ClientLimits { timeout: app.settings.client_timeout(), open_files } })
}

async fn serve(port: &Port, routes: Router, stop: CancellationToken) -> Result<(), Failure> {
    let listener = TcpListener::from_std(port.listener.try_clone()?)?;
    tokio::select! {
        () = api::serve(listener, routes, port.limits, stop.clone()) => Ok(()),
        () = async { stop.cancelled().await; tokio::time::sleep(SHUTDOWN_TIMEOUT).await } => Ok(()),
    }
}

/// Answers probes with 503 until the database answers. `None` means that a stop came first.
async fn connect_serving_probes(
    addresses: &Addresses<'_>,
    connections: u32,
    port: Option<&Port>,
    stop: &CancellationToken,
) -> Result<Option<Services>, Failure> {
    let connected = CancellationToken::new();
    let connecting = async {
        let _done = connected.drop_guard_ref();
        stop.run_until_cancelled(addresses.connect(connections)).await.transpose()
    };
    let Some(port) = port else { return connecting.await };
    let not_yet = api::metrics().fallback(async || (StatusCode::SERVICE_UNAVAILABLE, "waiting for the database\n"));
    Ok(tokio::try_join!(connecting, serve(port, not_yet, connected.clone()))?.0)
}

pub async fn coordinator(app: &App, listen: Option<String>) -> Outcome {
    let (stop, addresses) = (signals::stop_requested()?, Addresses::of(app)?);
    let port = bind(app, listen.as_ref().unwrap_or(&app.settings.listen)).await?;
    let token = app.settings.token.clone().filter(|token| !token.trim().is_empty()).unwrap_or_else(|| {
        let token = random_token();
        // Not through the log, which may be exported.
        display::inform(&format!(
            "No token was given, so this one is valid until the coordinator stops: EVALQ_TOKEN={token}"
        ));
        token
    });
    let Some(services) = connect_serving_probes(&addresses, COORDINATOR_CONNECTIONS, Some(&port), &stop).await? else {
        return Ok(Exit::Fine);
    };
    let coordinator = Coordinator::new(services.store.clone(), app.rules(app.settings.policy.clone()), None);
    let routes = api::guarded(coordinator.clone(), Tokens::new(&token, app.settings.read_token.as_deref()));
    tracing::info!("the coordinator is listening on http://{}", port.listener.local_addr()?);
    let upkeep = tokio::spawn(coordinator.upkeep(services, stop.clone()));
    // If upkeep panics, the coordinator must not go on looking healthy.
    tokio::try_join!(serve(&port, routes, stop), upkeep.map_err(Failure::service))?;
    Ok(Exit::Fine)
}

pub async fn worker(app: &App, capacity: Capacity) -> Outcome {
    let (stop, addresses) = (signals::stop_requested()?, Addresses::of(app)?);
    tracing::info!("the worker is starting, as process {}", std::process::id());
    let port = match &app.settings.metrics_listen {
        Some(address) => Some(bind(app, address).await?),
        None => None,
    };
    let Some(services) = connect_serving_probes(&addresses, WORKER_CONNECTIONS, port.as_ref(), &stop).await? else {
        return Ok(Exit::Fine);
    };
    if let Some(port) = port {
        let routes = api::metrics().route("/healthz", get(async || "ready\n"));
        tokio::spawn(async move { serve(&port, routes, CancellationToken::new()).await });
    }
    let worker = Worker::new(services, app.worker_options(capacity, app.settings.policy.clone()));
    tokio::spawn(worker.run(stop)).await.map_err(Failure::service)?;
    tracing::info!("the worker has stopped");
    Ok(Exit::Fine)
}

pub async fn view(app: &App, listen: Option<SocketAddr>) -> Outcome {
    let address = listen.unwrap_or((Ipv4Addr::LOCALHOST, 0).into());
    if !address.ip().is_loopback() {
        return Err(Failure::bad_input(format!(
            "{address} is not a loopback address; to look from another machine, forward the port with `ssh -L`"
        )));
    }
    let (stop, port) = (signals::stop_requested()?, bind(app, &address.to_string()).await?);
    if app.has_cluster() {
        display::inform("These are the local runs. The cluster's pages are at its coordinator's own address.");
    }
    let (address, (tokens, mut tickets)) = (port.listener.local_addr()?, Tokens::for_viewer());
    let link = move |ticket: &str| format!("http://{address}/?ticket={ticket}");
    let url = link(&tickets.borrow());
    app.print(&serde_json::json!({"url": url}), |_| url.clone())?;
    tokio::spawn(async move {
        while tickets.changed().await.is_ok() {
            let url = link(&tickets.borrow_and_update());
            display::inform(&format!("A browser has used that link. For another: {url}"));
        }
    });

    if !Embedded::is_present(&app.settings.data_dir) {
        // An empty store stands in until some other command makes the real one.
        let (empty, replaced) = (app.embedded_if_present().await?, stop.child_token());
        let watching = async {
            while !replaced.is_cancelled() && !Embedded::is_present(&app.settings.data_dir) {
                tokio::time::sleep(DATA_POLL_INTERVAL).await;
            }
            replaced.cancel();
            Ok(())
        };
        let routes = api::viewer(empty.coordinator.clone(), tokens.clone());
        tokio::try_join!(watching, serve(&port, routes, replaced.clone()))?;
    }
    if !stop.is_cancelled() {
        let engine = app.embedded_if_present().await?;
        serve(&port, api::viewer(engine.coordinator.clone(), tokens), stop).await?;
    }
    Ok(Exit::Fine)
}
