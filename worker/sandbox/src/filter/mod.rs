//! Decides what a sandbox may connect to, and makes those connections. The sandbox has no other way out.
//!
//! A backend only has to give its guests a `NetworkSetup`, and no route of their own.

mod closed;
mod dns;
mod greeting;
mod http_proxy;
mod refusals;
mod route;
mod tcp;
mod udp;

use std::collections::HashMap;
use std::net::{Ipv4Addr, SocketAddrV4};
use std::sync::Arc;

use evalq_core::plan::{Host, Network};
use evalq_guest::network::{MAX_FLOWS, Traffic};
use evalq_guest::protocol::{Reply, Request};
use hyper_util::client::proxy::matcher::Matcher;
use ipnet::Ipv4Net;
use parking_lot::Mutex;
use tokio::sync::{Semaphore, mpsc, watch};
use tokio::task::JoinSet;
use tokio_util::task::AbortOnDropHandle;

pub use self::refusals::Refusals;
use crate::guest::Guest;
use crate::guest::channel::CallSender;

/// For a whole sandbox. A further one waits.
const MAX_CONNECTIONS: usize = 256;
/// Each holds a thread of the worker's.
const LOOKUPS_AT_ONCE: usize = 8;

pub struct Filter {
    network: watch::Sender<Network>,
    /// The policy's `private_addresses`.
    opened: Vec<Ipv4Net>,
    /// The sandbox's own containers, by name. They reach each other without the filter.
    neighbours: HashMap<String, Ipv4Addr>,
    proxies: Matcher,
    synthetic: Mutex<dns::SyntheticAddresses>,
    connections: Semaphore,
    lookups: Semaphore,
    pub refusals: Refusals,
}

impl Filter {
    pub fn new(
        network: Network,
        opened: Vec<Ipv4Net>,
        neighbours: HashMap<String, Ipv4Addr>,
        refusals: Refusals,
    ) -> Self {
        Self {
            network: watch::Sender::new(network),
            opened,
            neighbours,
            proxies: Matcher::from_env(),
            synthetic: Mutex::default(),
            connections: Semaphore::new(MAX_CONNECTIONS),
            lookups: Semaphore::new(LOOKUPS_AT_ONCE),
            refusals,
        }
    }

    pub fn network(&self) -> Network {
        self.network.borrow().clone()
    }

    /// Also cuts the connections that `network` does not allow.
    pub fn set(&self, network: Network) {
        self.network.send_replace(network);
    }

    /// Serves a guest for as long as the handle is held.
    pub fn attach(self: &Arc<Self>, guest: &Guest) -> AbortOnDropHandle<()> {
        let (sender, replies) = guest.caller().traffic();
        AbortOnDropHandle::new(tokio::spawn(self.clone().serve(sender, replies)))
    }

    /// Waits for nothing but the guest, since the whole channel waits for this.
    async fn serve(self: Arc<Self>, guest: CallSender, mut replies: mpsc::Receiver<Reply>) {
        let (mut connections, mut relays) = (HashMap::new(), JoinSet::new());
        let mut datagrams = udp::Datagrams::new(self.clone(), guest.clone());
        while let Some(Reply::Traffic(traffic)) = replies.recv().await {
            while let Some(ended) = relays.try_join_next() {
                ended.iter().for_each(|flow| drop(connections.remove(flow)));
            }
            match traffic {
                // Some have ended in the guest, and are still passing on their last data.
                Traffic::Connect(flow, _) if relays.len() >= 2 * MAX_FLOWS => {
                    guest.send(Request::Traffic(Traffic::Reset(flow)));
                }
                Traffic::Connect(flow, to) => {
                    let (connection, relay) = tcp::open(self.clone(), guest.clone(), flow, to);
                    connections.insert(flow, connection);
                    relays.spawn(relay);
                }
                Traffic::Data(flow, bytes) => {
                    if connections.get(&flow).is_some_and(|connection| !connection.take(bytes)) {
                        connections.remove(&flow);
                    }
                }
                Traffic::Ack(flow) => connections.get(&flow).into_iter().for_each(tcp::Connection::acknowledge),
                Traffic::Reset(flow) => drop(connections.remove(&flow)),
                Traffic::Datagram(ends, bytes) => datagrams.take(ends, bytes),
                Traffic::Accept(_) | Traffic::Unreachable(_) => {}
            }
        }
    }

    fn is_public(&self) -> bool {
        *self.network.borrow() == Network::Public
    }

    /// The name that the sandbox was given this address for, else the address.
    fn host_at(&self, to: SocketAddrV4) -> Host {
        self.synthetic.lock().name_at(*to.ip()).map_or(Host::Address((*to.ip()).into()), Host::Name)
    }

    /// Resolves when the network has changed so that it no longer allows this.
    async fn revoked(&self, host: &Host, port: u16) {
        let _ = self.network.subscribe().wait_for(|network| !network.allows(host, Some(port))).await;
    }
}
