//! Copies one TCP connection between its socket and the channel, without waiting for either.

use std::collections::VecDeque;
use std::io::{ErrorKind, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::time::Duration;

use evalq_guest::network::{FlowId, SEGMENT, Traffic, WINDOW};
use rustix::event::{PollFd, PollFlags};
use rustix::net::sockopt;

use super::send_to_worker;

#[derive(Default)]
pub struct Connection {
    /// Held back until the worker has connected, so that a refusal makes `connect` itself fail.
    pub first_packet: Option<Vec<u8>>,
    pub socket: Option<TcpStream>,
    /// By the program. What it sent before is still passed on.
    pub was_reset: bool,
    pub incoming: VecDeque<Vec<u8>>,
    /// Of the first frame in `incoming`.
    written: usize,
    pub unacknowledged: usize,
    has_read_all: bool,
    has_written_all: bool,
}

#[derive(PartialEq)]
pub enum State {
    Open,
    Finished,
    Broken,
}

impl Connection {
    pub fn held(first_packet: &[u8]) -> Self {
        Self { first_packet: Some(first_packet.to_vec()), ..Self::default() }
    }

    fn wants_to_read(&self) -> bool {
        !self.has_read_all && self.unacknowledged < WINDOW
    }

    pub fn waits_for(&self) -> Option<PollFd<'_>> {
        let mut flags = PollFlags::empty();
        flags.set(PollFlags::IN, self.wants_to_read());
        flags.set(PollFlags::OUT, !self.incoming.is_empty() && !self.was_reset);
        self.socket.as_ref().filter(|_| !flags.is_empty()).map(|socket| PollFd::new(socket, flags))
    }

    /// At most one frame each way, so that connections take turns.
    pub fn copy(&mut self, flow: FlowId, buffer: &mut [u8]) {
        let Some(mut socket) = self.socket.as_ref() else { return };
        if let Some(bytes) = self.incoming.front().filter(|_| !self.was_reset) {
            let rest = &bytes[self.written..];
            match if bytes.is_empty() { socket.shutdown(Shutdown::Write).map(|()| 0) } else { socket.write(rest) } {
                Ok(length) if length < rest.len() => self.written += length,
                Ok(_) => {
                    (self.written, self.has_written_all) = (0, bytes.is_empty());
                    self.incoming.pop_front();
                    send_to_worker(Traffic::Ack(flow));
                }
                Err(error) => self.was_reset = error.kind() != ErrorKind::WouldBlock,
            }
        }
        if self.wants_to_read() {
            match socket.read(&mut buffer[..SEGMENT]) {
                Ok(length) => {
                    (self.unacknowledged, self.has_read_all) = (self.unacknowledged + 1, length == 0);
                    send_to_worker(Traffic::Data(flow, buffer[..length].to_vec()));
                }
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                Err(_) => (self.was_reset, self.has_read_all) = (true, true),
            }
        }
    }

    pub fn state(&self) -> State {
        if self.was_reset && (self.has_read_all || self.socket.is_none()) {
            State::Broken
        } else if self.has_read_all && self.has_written_all && self.unacknowledged == 0 {
            State::Finished
        } else {
            State::Open
        }
    }
}

/// Once the socket is dropped, the program reads an error, and not an end of file that makes a cut answer look whole.
pub fn reset(socket: &TcpStream) {
    let _ = sockopt::set_socket_linger(socket, Some(Duration::ZERO));
}
