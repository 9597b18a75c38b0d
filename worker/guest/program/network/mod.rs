//! Carries what the sandbox sends to the outside over the channel. It decides nothing: see [`evalq_guest::network`].
//!
//! One thread does it all, since threads count against the sandbox's processes.

mod connection;
mod link;
mod nat;
mod packets;

use std::collections::HashMap;
use std::io;
use std::net::{SocketAddr, SocketAddrV4, TcpListener};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::thread;
use std::time::Duration;

use evalq_guest::network::{Ends, FlowId, MAX_FLOWS, NetworkSetup, OWN_ADDRESS, SEGMENT, TRAFFIC_CALL, Traffic};
use evalq_guest::protocol::Reply;
use rustix::event::{EventfdFlags, PollFd, PollFlags, eventfd, poll};
use rustix::net::sockopt;
use smoltcp::wire::Icmpv4DstUnreachable;

use self::connection::{Connection, State};
use self::link::{Link, MTU};
use self::nat::Nat;
use self::packets::{Packet, Segment};
use crate::channel::Call;

/// Messages from the worker that may wait, and also the packets that are handled before anything else gets a turn.
const BATCH: usize = 64;
/// For each direction of a connection. The kernel doubles it.
const SOCKET_BUFFER: usize = 2 * SEGMENT;
/// Finds a program that has closed its socket while the other side says nothing.
const KEEPALIVE: Duration = Duration::from_secs(30);

pub struct Network {
    link: Link,
    listener: TcpListener,
    listening_at: SocketAddrV4,
    nat: Nat,
    connections: HashMap<FlowId, Connection>,
}

/// The way to the network's thread.
pub struct Inbox {
    sender: SyncSender<Traffic>,
    wake: OwnedFd,
}

impl Inbox {
    pub fn deliver(&self, traffic: Traffic) {
        let _ = self.sender.send(traffic);
        let _ = rustix::io::write(&self.wake, &1_u64.to_ne_bytes());
    }
}

impl Network {
    /// Call this before starting a thread.
    pub fn create(setup: &NetworkSetup) -> io::Result<Self> {
        let link = Link::create(setup)?;
        let listener = TcpListener::bind((OWN_ADDRESS, 0))?;
        rustix::net::listen(&listener, MAX_FLOWS as i32)?;
        listener.set_nonblocking(true)?;
        // Each connection inherits these.
        sockopt::set_socket_send_buffer_size(&listener, SOCKET_BUFFER)?;
        sockopt::set_socket_recv_buffer_size(&listener, SOCKET_BUFFER)?;
        sockopt::set_tcp_nodelay(&listener, true)?;
        sockopt::set_tcp_keepidle(&listener, KEEPALIVE)?;
        sockopt::set_socket_keepalive(&listener, true)?;
        let listening_at = SocketAddrV4::new(OWN_ADDRESS, listener.local_addr()?.port());
        Ok(Self { link, listener, listening_at, nat: Nat::default(), connections: HashMap::new() })
    }

    pub fn start(self) -> io::Result<Inbox> {
        let (sender, messages) = mpsc::sync_channel(BATCH);
        let wake = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        let woken = wake.try_clone()?;
        thread::Builder::new().spawn(move || self.run(&messages, &woken))?;
        Ok(Inbox { sender, wake })
    }

    fn run(mut self, messages: &Receiver<Traffic>, woken: &OwnedFd) {
        let mut buffer = vec![0; MTU.max(SEGMENT)];
        loop {
            let (has_arrival, mut ready) = self.wait(woken);
            let _ = rustix::io::read(woken, &mut [0; 8]);
            // Any that are left came after that read, and so end the next wait.
            ready.extend(messages.try_iter().take(BATCH + 1).filter_map(|traffic| self.handle(traffic)));
            if has_arrival {
                self.accept();
            }
            for flow in ready {
                self.copy(flow, &mut buffer);
                // Writing makes packets, which would overflow the link's queue if all connections wrote first.
                self.route_waiting(&mut buffer);
            }
            self.route_waiting(&mut buffer);
        }
    }

    /// Gives whether the listener has a connection, and the connections that can go on.
    fn wait(&self, woken: &OwnedFd) -> (bool, Vec<FlowId>) {
        let waiting = self.connections.iter().filter_map(|(&flow, connection)| Some((flow, connection.waits_for()?)));
        let (flows, mut fds): (Vec<_>, Vec<_>) = waiting.unzip();
        let always = [self.listener.as_fd(), self.link.0.as_fd(), woken.as_fd()];
        fds.extend(always.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)));
        let _ = poll(&mut fds, None);
        let is_ready = |fd: &PollFd| !fd.revents().is_empty();
        let has_arrival = is_ready(&fds[flows.len()]);
        (has_arrival, flows.into_iter().zip(&fds).filter(|(_, fd)| is_ready(fd)).map(|(flow, _)| flow).collect())
    }

    /// Gives the connection that now has something to do.
    fn handle(&mut self, traffic: Traffic) -> Option<FlowId> {
        match traffic {
            Traffic::Accept(flow) => {
                let mut packet = self.connections.get_mut(&flow)?.first_packet.take()?;
                self.pass(&mut packet, Ends { from: nat::alias(flow), to: self.listening_at });
            }
            Traffic::Data(flow, bytes) => {
                self.connections.get_mut(&flow)?.incoming.push_back(bytes);
                return Some(flow);
            }
            Traffic::Ack(flow) => {
                let connection = self.connections.get_mut(&flow)?;
                connection.unacknowledged = connection.unacknowledged.saturating_sub(1);
                return Some(flow);
            }
            Traffic::Reset(flow) => {
                let connection = self.connections.remove(&flow)?;
                if connection.first_packet.is_some() {
                    let (ends, first) = self.nat.get(flow)?;
                    self.link.send(&packets::refusal(ends, first));
                    self.nat.forget(flow);
                } else {
                    connection.socket.iter().for_each(connection::reset);
                    self.nat.close(flow);
                }
            }
            Traffic::Datagram(ends, data) => self.link.send(&packets::datagram(ends, &data)?),
            Traffic::Unreachable(ends) => {
                let refused = packets::datagram(ends, &[])?;
                self.link.send(&packets::unreachable(&refused, Icmpv4DstUnreachable::PortUnreachable));
            }
            Traffic::Connect(..) => {}
        }
        None
    }

    fn accept(&mut self) {
        while let Ok((socket, SocketAddr::V4(from))) = self.listener.accept() {
            let known = nat::flow_of(from).and_then(|flow| self.connections.get_mut(&flow));
            match known.filter(|known| known.socket.is_none() && socket.set_nonblocking(true).is_ok()) {
                Some(connection) => connection.socket = Some(socket),
                None => connection::reset(&socket),
            }
        }
    }

    fn copy(&mut self, flow: FlowId, buffer: &mut [u8]) {
        if let Some(connection) = self.connections.get_mut(&flow) {
            connection.copy(flow, buffer);
            self.close_if_over(flow);
        }
    }

    fn close_if_over(&mut self, flow: FlowId) {
        let state = self.connections.get(&flow).map_or(State::Open, Connection::state);
        if state == State::Broken {
            send_to_worker(Traffic::Reset(flow));
        }
        if state != State::Open {
            self.connections.remove(&flow);
            self.nat.close(flow);
        }
    }

    fn route_waiting(&mut self, buffer: &mut [u8]) {
        for _ in 0..BATCH {
            let Some(packet) = self.link.receive(buffer) else { return };
            match packets::parse(packet) {
                Some(Packet::Tcp(ends, segment)) => _ = self.route(packet, ends, segment),
                Some(Packet::Udp(ends, data)) => send_to_worker(Traffic::Datagram(ends, data.to_vec())),
                Some(Packet::Ping) => {
                    self.link.send(&packets::unreachable(packet, Icmpv4DstUnreachable::CommProhibited))
                }
                None => {}
            }
        }
    }

    /// `None` where the packet is dropped.
    fn route(&mut self, packet: &mut [u8], ends: Ends, segment: Segment) -> Option<()> {
        if ends.from == self.listening_at {
            let (original, _) = self.nat.get(nat::flow_of(ends.to)?)?;
            self.pass(packet, original.reversed());
            return Some(());
        }
        let known = self.nat.number(ends);
        if let Segment::First(first) = segment
            && known.and_then(|flow| self.nat.get(flow)) != Some((ends, first))
        {
            (self.connections.len() < MAX_FLOWS).then_some(())?;
            let flow = self.nat.open(ends, first);
            self.connections.insert(flow, Connection::held(packet));
            send_to_worker(Traffic::Connect(flow, ends.to));
            return Some(());
        }
        let flow = known?;
        self.connections.get(&flow).is_none_or(|connection| connection.first_packet.is_none()).then_some(())?;
        self.pass(packet, Ends { from: nat::alias(flow), to: self.listening_at });
        if segment == Segment::Reset {
            // It may have sent something before the guest took it from the listener.
            self.accept();
            self.connections.get_mut(&flow)?.was_reset = true;
            self.close_if_over(flow);
        }
        Some(())
    }

    fn pass(&self, packet: &mut [u8], ends: Ends) {
        packets::readdress(packet, ends);
        self.link.send(packet);
    }
}

fn send_to_worker(traffic: Traffic) {
    Call(TRAFFIC_CALL).reply(Reply::Traffic(traffic));
}
