//! Serves routes over HTTP/1.1, and gives up on clients that are idle, slow or gone.

use std::io;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::body::{Body, HttpBody};
use axum::http::Request;
use axum::serve::Listener;
use futures::{TryStreamExt, stream};
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use socket2::{SockRef, TcpKeepalive};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::{Instant, timeout};
use tokio_io_timeout::TimeoutWriter;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::connections::{Connection, Connections};

const MOST_CONNECTIONS: u64 = 10_000;
/// Connections that wait to be accepted. Past it, a client tries again only after a second, and the default is 128.
const BACKLOG: i32 = 1024;
const LARGEST_HEAD: usize = 64 << 10;
/// The time that each byte of a body earns its sender.
const TIME_FOR_A_BYTE: Duration = Duration::from_millis(10);

#[derive(Clone, Copy)]
pub struct ClientLimits {
    /// How long a client may leave a body unsent or an answer unread. It has half of that for a request's head.
    pub timeout: Duration,
    /// The process's limit, if it has one.
    pub open_files: Option<u64>,
}

impl ClientLimits {
    /// A request may hold a temporary file beside its socket, and the process needs some files of its own.
    fn connections(&self) -> usize {
        (self.open_files.unwrap_or(u64::MAX) / 5 * 2).min(MOST_CONNECTIONS) as usize
    }
}

/// Returns after `stop`, once the requests in progress have been answered.
pub async fn serve(mut listener: TcpListener, routes: Router, limits: ClientLimits, stop: CancellationToken) {
    let _ = SockRef::from(&listener).listen(BACKLOG);
    let (connections, tasks) = (Connections::new(limits.connections()), TaskTracker::new());
    let accepting = async {
        loop {
            let (socket, _) = Listener::accept(&mut listener).await;
            let connection = connections.add().await;
            tasks.spawn(serve_connection(socket, connection, routes.clone(), limits.timeout, stop.clone()));
        }
    };
    stop.run_until_cancelled(accepting).await;
    drop(listener);
    tasks.close();
    tasks.wait().await;
}

/// When the connection ends, the work on its request is dropped with it.
async fn serve_connection(
    socket: TcpStream,
    connection: Arc<Connection>,
    routes: Router,
    allowed_wait: Duration,
    stop: CancellationToken,
) {
    // Only probes can show that a client's machine has gone while it waits for an answer.
    let probes = TcpKeepalive::new().with_time(allowed_wait).with_interval(Duration::from_secs(10));
    let _ = socket.set_nodelay(true).and(SockRef::from(&socket).set_tcp_keepalive(&probes));
    let mut socket = TimeoutWriter::new(socket);
    socket.set_timeout(Some(allowed_wait));

    let (routes, closed) = (TowerToHyperService::new(routes), connection.closed.clone());
    let service = service_fn(move |mut request: Request<Incoming>| {
        request.extensions_mut().insert(connection.clone());
        routes.call(request.map(|body| paced(Body::new(body), allowed_wait)))
    });
    // The time for a head starts when the last answer ends, so it also closes a connection that is idle.
    let serving = http1::Builder::new()
        .timer(TokioTimer::new())
        .header_read_timeout(allowed_wait / 2)
        .max_header_size(LARGEST_HEAD)
        .serve_connection(TokioIo::new(Box::pin(socket)), service);
    let mut serving = pin!(serving);
    let until_stopped = async {
        if stop.run_until_cancelled(serving.as_mut()).await.is_none() {
            serving.as_mut().graceful_shutdown();
            let _ = serving.await;
        }
    };
    closed.run_until_cancelled(until_stopped).await;
}

/// Fails once the sender has kept us waiting for `allowed_wait` more than its bytes have earned. A timeout for each piece
/// would let a trickle go on for ever.
fn paced(body: Body, allowed_wait: Duration) -> Body {
    if body.is_end_stream() {
        return body;
    }
    Body::from_stream(stream::try_unfold(
        (body.into_data_stream(), allowed_wait),
        move |(mut chunks, left)| async move {
            let began = Instant::now();
            let too_slow = |_| io::Error::new(io::ErrorKind::TimedOut, "it stalled, or came too slowly");
            let chunk = timeout(left, chunks.try_next()).await.map_err(too_slow)?.map_err(io::Error::other)?;
            Ok::<_, io::Error>(chunk.map(|chunk| {
                let left = left.saturating_sub(began.elapsed()) + TIME_FOR_A_BYTE * chunk.len() as u32;
                (chunk, (chunks, left.min(allowed_wait)))
            }))
        },
    ))
}
