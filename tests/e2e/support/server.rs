//! Loopback servers that run in the background of a blocking test.

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU32, Ordering};

use axum::serve::ListenerExt;
use tokio::net::{TcpListener, TcpSocket};
use tokio::runtime::Runtime;

/// A benchmark opens thousands of connections at once.
const BACKLOG: u32 = 16_384;

/// Dropping it closes the port and every connection.
pub struct Server {
    pub address: SocketAddr,
    _runtime: Runtime,
}

impl Server {
    pub fn start<F: Future<Output: Send> + Send + 'static>(serve: impl FnOnce(TcpListener) -> F) -> Self {
        let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
        let socket = TcpSocket::new_v4().unwrap();
        socket.bind((Ipv4Addr::LOCALHOST, 0).into()).unwrap();
        let listener = runtime.block_on(async { socket.listen(BACKLOG) }).unwrap();
        let address = listener.local_addr().unwrap();
        runtime.spawn(serve(listener));
        Self { address, _runtime: runtime }
    }

    pub fn http(routes: axum::Router) -> Self {
        let routes = routes.layer(axum::extract::DefaultBodyLimit::disable());
        Self::start(|listener| async { axum::serve(listener.tap_io(|tcp| drop(tcp.set_nodelay(true))), routes).await })
    }

    pub fn url(&self) -> String {
        format!("http://{}", self.address)
    }
}

/// For another process to listen on. It lies below the ephemeral range, so no outgoing connection takes it first.
pub fn free_address() -> SocketAddr {
    static NEXT: LazyLock<AtomicU32> = LazyLock::new(|| AtomicU32::new(rand::random()));
    std::iter::repeat_with(|| 10_000 + (NEXT.fetch_add(1, Ordering::Relaxed) % 10_000) as u16)
        .map(|port| SocketAddr::from((Ipv4Addr::LOCALHOST, port)))
        .find(|address| std::net::TcpListener::bind(address).is_ok())
        .unwrap()
}
