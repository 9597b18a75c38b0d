//! A localhost port whose connections are carried out over the channel.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, Shutdown, TcpListener, TcpStream};
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;

use evalq_guest::protocol::{CHUNK, Reply};

use crate::channel::Call;

type Wanted = (Call, Receiver<Vec<u8>>, Receiver<()>);

pub struct Listener(Sender<Wanted>);

/// Dropping it closes the connection.
pub struct Connection {
    data: Sender<Vec<u8>>,
    acks: Sender<()>,
}

pub fn listen() -> io::Result<(u32, Listener)> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
    let port = listener.local_addr()?.port().into();
    let (sender, wanted) = mpsc::channel::<Wanted>();
    thread::Builder::new().spawn(move || {
        for (call, data, acks) in wanted {
            let Some(socket) = listener.incoming().flatten().next() else { return };
            call.reply(Reply::Ack);
            if let Err(error) = relay(call, socket, data, acks) {
                call.finish_io(Err(error));
            }
        }
    })?;
    Ok((port, Listener(sender)))
}

impl Listener {
    /// Gives the next connection to this call.
    pub fn accept(&self, call: Call) -> Connection {
        let ((data, incoming), (acks, acknowledged)) = (mpsc::channel(), mpsc::channel());
        let _ = self.0.send((call, incoming, acknowledged));
        Connection { data, acks }
    }
}

// Sending fails only once the socket has closed, which the worker hears about anyway.
impl Connection {
    pub fn write(&self, bytes: Vec<u8>) {
        let _ = self.data.send(bytes);
    }

    pub fn acknowledge(&self) {
        let _ = self.acks.send(());
    }
}

fn relay(call: Call, mut socket: TcpStream, data: Receiver<Vec<u8>>, acks: Receiver<()>) -> io::Result<()> {
    socket.set_nodelay(true)?;
    let mut reader = socket.try_clone()?;
    thread::Builder::new().spawn(move || {
        for bytes in data {
            call.reply(if socket.write_all(&bytes).is_ok() { Reply::Ack } else { Reply::Done(0) });
        }
        socket.shutdown(Shutdown::Both)
    })?;
    thread::Builder::new().spawn(move || {
        let mut buffer = vec![0; CHUNK];
        loop {
            let length = match reader.read(&mut buffer) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                read => read.unwrap_or(0),
            };
            call.reply(Reply::Data(buffer[..length].to_vec()));
            if length == 0 || acks.recv().is_err() {
                return;
            }
        }
    })?;
    Ok(())
}
