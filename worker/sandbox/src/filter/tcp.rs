//! One TCP connection of a sandbox: made by the worker, and then copied both ways.

use std::io;
use std::net::{SocketAddr, SocketAddrV4};
use std::sync::Arc;
use std::time::Duration;

use evalq_core::awake;
use evalq_core::diagnostics::excerpt;
use evalq_core::plan::Host;
use evalq_guest::network::{FlowId, SEGMENT, Traffic, WINDOW};
use evalq_guest::protocol::Request;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::net::tcp::{ReadHalf, WriteHalf};
use tokio::sync::{Notify, Semaphore, mpsc};
use tokio_util::sync::{CancellationToken, DropGuard};

use super::greeting::{self, Greeting};
use super::route::{NoRoute, Route};
use super::{Filter, MAX_CONNECTIONS, http_proxy};
use crate::guest::channel::CallSender;

/// For each address that is tried.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(20);
/// How long a connection waits for another to close, where the sandbox has all that it may.
const SLOT_TIMEOUT: Duration = Duration::from_secs(30);
/// How long a server gets to take what the program sent before a reset.
const LINGER: Duration = Duration::from_secs(1);

/// Dropping it resets the connection.
pub struct Connection {
    data: mpsc::Sender<Vec<u8>>,
    window: Arc<Semaphore>,
    _reset: DropGuard,
}

impl Connection {
    /// False if the guest has sent more than it may, or the connection is over.
    pub fn take(&self, bytes: Vec<u8>) -> bool {
        self.data.try_send(bytes).is_ok()
    }

    pub fn acknowledge(&self) {
        self.window.add_permits(usize::from(self.window.available_permits() < WINDOW));
    }
}

struct Relay {
    filter: Arc<Filter>,
    guest: CallSender,
    flow: FlowId,
    host: Host,
    port: u16,
    /// The frames that the guest has room for.
    window: Arc<Semaphore>,
}

/// The future does the work, and gives `flow` when it is over.
pub fn open(
    filter: Arc<Filter>,
    guest: CallSender,
    flow: FlowId,
    to: SocketAddrV4,
) -> (Connection, impl Future<Output = FlowId>) {
    let ((data, incoming), reset) = (mpsc::channel(WINDOW), CancellationToken::new());
    let window = Arc::new(Semaphore::new(WINDOW));
    let connection = Connection { data, window: window.clone(), _reset: reset.clone().drop_guard() };
    let relay = Relay { host: filter.host_at(to), port: to.port(), filter, guest, flow, window };
    let work = async move {
        let refusal = relay.filter.check(&relay.host, Some(relay.port)).err();
        let result = tokio::select! {
            biased;
            // One that a change of the network cuts was not refused.
            () = relay.filter.revoked(&relay.host, relay.port) => {
                Err(refusal.map_or(NoRoute::Failed, |why| NoRoute::Refused(why.into())))
            }
            result = relay.run(incoming) => result,
            () = async { reset.cancelled().await; tokio::time::sleep(LINGER).await } => Err(NoRoute::Failed),
        };
        if let Err(failure) = result {
            relay.filter.report(&relay.host, relay.port, failure);
            relay.guest.send_bulk(Request::Traffic(Traffic::Reset(flow))).await;
        }
        flow
    };
    (connection, work)
}

impl Relay {
    async fn run(&self, mut incoming: mpsc::Receiver<Vec<u8>>) -> Result<(), NoRoute> {
        let route = self.filter.route(&self.host, self.port).await?;
        let full = || NoRoute::Refused(format!("the sandbox has {MAX_CONNECTIONS} connections open"));
        let _place = awake::timeout(SLOT_TIMEOUT, self.filter.connections.acquire()).await.ok_or_else(full)?;
        let mut stream = match route {
            Route::Direct(addresses) => connect(addresses).await?,
            Route::Proxy(proxy) => {
                let tunnel = http_proxy::tunnel(&proxy, &self.host, self.port);
                awake::timeout(CONNECT_TIMEOUT, tunnel).await.ok_or(NoRoute::Failed)??
            }
        };
        stream.set_nodelay(true)?;
        self.guest.send(Request::Traffic(Traffic::Accept(self.flow)));

        let ((reader, writer), uploaded) = (stream.split(), Notify::new());
        let upload = async {
            self.upload(&mut incoming, writer).await?;
            uploaded.notify_one();
            // Only a reset can follow.
            incoming.recv().await;
            Err(NoRoute::Failed)
        };
        let download = async {
            self.download(reader).await?;
            uploaded.notified().await;
            Ok(())
        };
        tokio::select! {
            biased;
            result = download => result,
            result = upload => result,
        }
    }

    async fn upload(&self, incoming: &mut mpsc::Receiver<Vec<u8>>, mut writer: WriteHalf<'_>) -> Result<(), NoRoute> {
        let is_allowed_by_name = matches!(self.host, Host::Name(_)) && !self.filter.is_public();
        let mut unread_greeting = is_allowed_by_name.then(Vec::new);
        loop {
            let bytes = incoming.recv().await.ok_or(NoRoute::Failed)?;
            // A server cannot act on a part of a greeting, so that is passed on, and no other protocol is held up.
            if let Some(so_far) = &mut unread_greeting {
                so_far.extend(&bytes);
                if self.is_allowed(greeting::read(so_far))? {
                    unread_greeting = None;
                }
            }
            let written = if bytes.is_empty() { writer.shutdown().await } else { writer.write_all(&bytes).await };
            if written.is_err() && !bytes.is_empty() {
                // The server may have said why it stopped reading.
                tokio::time::sleep(LINGER).await;
                return Err(NoRoute::Failed);
            }
            self.guest.send(Request::Traffic(Traffic::Ack(self.flow)));
            if bytes.is_empty() {
                return Ok(());
            }
        }
    }

    fn is_allowed(&self, greeting: Greeting) -> Result<bool, NoRoute> {
        let is_allowed =
            |name: &String| name.parse().is_ok_and(|host| self.filter.check(&host, Some(self.port)).is_ok());
        match greeting {
            Greeting::Incomplete => Ok(false),
            Greeting::Unreadable => {
                Err(NoRoute::Refused("the host that it asks that server for cannot be read".into()))
            }
            Greeting::Names(names) => names.iter().find(|name| !is_allowed(name)).map_or(Ok(true), |name| {
                Err(NoRoute::Refused(format!(
                    "it asks that server for `{}`, which is not on the allowlist",
                    excerpt(name)
                )))
            }),
        }
    }

    /// Ends once the guest has passed everything on, so that a reset cannot overtake data.
    async fn download(&self, mut reader: ReadHalf<'_>) -> io::Result<()> {
        let result = loop {
            let room = self.window.acquire().await.map_err(io::Error::other)?;
            // An idle connection holds no buffer.
            let read = async {
                reader.readable().await?;
                let mut bytes = Vec::with_capacity(SEGMENT);
                reader.read_buf(&mut bytes).await.map(|_| bytes)
            };
            let bytes = match read.await {
                Ok(bytes) => bytes,
                Err(error) => break Err(error),
            };
            let is_end = bytes.is_empty();
            room.forget();
            self.guest.send_bulk(Request::Traffic(Traffic::Data(self.flow, bytes))).await;
            if is_end {
                break Ok(());
            }
        };
        drop(self.window.acquire_many(WINDOW as u32).await);
        result
    }
}

async fn connect(addresses: Vec<SocketAddr>) -> Result<TcpStream, NoRoute> {
    let mut failure = NoRoute::Failed;
    for address in addresses {
        match awake::timeout(CONNECT_TIMEOUT, TcpStream::connect(address)).await {
            Some(Ok(stream)) => return Ok(stream),
            Some(Err(error)) => failure = error.into(),
            None => {}
        }
    }
    Err(failure)
}
