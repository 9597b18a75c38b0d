//! A TCP relay on loopback that can fall silent, as a broken network does.

use std::net::{Ipv4Addr, SocketAddr};

use tokio::net::TcpStream;
use tokio::sync::watch;

use super::server::Server;

pub struct Relay {
    server: Server,
    cut: watch::Sender<bool>,
}

impl Relay {
    pub fn to(port: u16) -> Self {
        let (cut, is_cut) = watch::channel(false);
        let server = Server::start(|listener| async move {
            while let Ok((client, _)) = listener.accept().await {
                tokio::spawn(unless_cut(carry(client, (Ipv4Addr::LOCALHOST, port).into()), is_cut.clone()));
            }
        });
        Self { server, cut }
    }

    pub fn port(&self) -> u16 {
        self.server.address.port()
    }

    /// While it is cut, connections stay open and no byte passes. Those that were held back arrive afterwards.
    pub fn set_cut(&self, cut: bool) {
        self.cut.send_replace(cut);
    }
}

async fn carry(mut client: TcpStream, address: SocketAddr) -> std::io::Result<()> {
    let mut service = TcpStream::connect(address).await?;
    client.set_nodelay(true)?;
    service.set_nodelay(true)?;
    tokio::io::copy_bidirectional(&mut client, &mut service).await.map(drop)
}

async fn unless_cut(work: impl Future, mut is_cut: watch::Receiver<bool>) {
    tokio::pin!(work);
    loop {
        let flowing = !*is_cut.borrow_and_update();
        tokio::select! {
            biased;
            changed = is_cut.changed() => if changed.is_err() { return },
            _ = &mut work, if flowing => return,
        }
    }
}
