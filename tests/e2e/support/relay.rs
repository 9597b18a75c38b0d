//! A TCP relay on loopback that can fall silent, as a broken network does.

use std::net::{Ipv4Addr, SocketAddr};

use tokio::net::TcpStream;
use tokio::sync::watch;

use super::server::Server;

pub struct Relay {
    server: Server,
    state: watch::Sender<State>,
}

#[derive(Clone, Copy, Default)]
struct State {
    cut: bool,
    /// Only connections made in this era carry anything.
    era: u32,
}

impl Relay {
    pub fn to(port: u16) -> Self {
        let (state, watched) = watch::channel(State::default());
        let server = Server::start(|listener| async move {
            while let Ok((client, _)) = listener.accept().await {
                tokio::spawn(unless_cut(carry(client, (Ipv4Addr::LOCALHOST, port).into()), watched.clone()));
            }
        });
        Self { server, state }
    }

    pub fn port(&self) -> u16 {
        self.server.address.port()
    }

    /// While it is cut, connections stay open and no byte passes. Those that were held back arrive afterwards.
    pub fn set_cut(&self, cut: bool) {
        self.state.send_modify(|state| state.cut = cut);
    }

    /// The connections that are open stay so, and are silent for good. New ones work.
    pub fn strand(&self) {
        self.state.send_modify(|state| state.era += 1);
    }
}

async fn carry(mut client: TcpStream, address: SocketAddr) -> std::io::Result<()> {
    let mut service = TcpStream::connect(address).await?;
    client.set_nodelay(true)?;
    service.set_nodelay(true)?;
    tokio::io::copy_bidirectional(&mut client, &mut service).await.map(drop)
}

async fn unless_cut(work: impl Future, mut state: watch::Receiver<State>) {
    let born = state.borrow().era;
    tokio::pin!(work);
    loop {
        let State { cut, era } = *state.borrow_and_update();
        let flowing = !cut && era == born;
        tokio::select! {
            biased;
            changed = state.changed() => if changed.is_err() { return },
            _ = &mut work, if flowing => return,
        }
    }
}
