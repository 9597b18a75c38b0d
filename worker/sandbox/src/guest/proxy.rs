//! Carries connections to a port inside a sandbox out over its channel.

use std::sync::Arc;

use evalq_guest::protocol::{CHUNK, Request};
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream};
use tokio::sync::{Notify, Semaphore, mpsc};

use super::channel::{Answer, Call, Caller};

/// Further connections wait in the sandbox until one closes.
const MAX_CONNECTIONS: usize = 64;

/// Ends when the sandbox does, or when nobody takes the connections.
pub async fn accept(caller: Caller, port: u32, connections: mpsc::Sender<DuplexStream>) -> Option<()> {
    let places = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    loop {
        let place = places.clone().acquire_owned().await.ok()?;
        let mut call = caller.call(Request::Accept(port));
        call.next().await.ok()?;
        let (ours, theirs) = tokio::io::duplex(CHUNK);
        tokio::spawn(async move {
            relay(call, ours).await;
            drop(place);
        });
        connections.send(theirs).await.ok()?;
    }
}

/// Ends when the worker's side of the connection does.
async fn relay(mut call: Call, stream: DuplexStream) {
    let (mut reader, mut writer) = tokio::io::split(stream);
    let (sender, acknowledged) = (call.sender.clone(), Notify::new());
    let (incoming, mut arrived) = mpsc::channel(2);
    let receive = async {
        loop {
            match call.next().await {
                // The guest waits for each `Ack`, so there is room unless it breaks the rules.
                Ok(Answer::Data(bytes)) => incoming.try_send(bytes).ok()?,
                Ok(Answer::Ack) => acknowledged.notify_one(),
                Ok(Answer::Done(_)) | Err(_) => return None::<()>,
            }
        }
    };
    let write = async {
        while let Some(bytes) = arrived.recv().await {
            // If the worker's side has closed, what it wrote before still has to be delivered.
            let _ = if bytes.is_empty() { writer.shutdown().await } else { writer.write_all(&bytes).await };
            sender.send(Request::Ack);
        }
    };
    let read = async {
        let mut buffer = vec![0; CHUNK];
        while let Ok(length @ 1..) = reader.read(&mut buffer).await {
            sender.send(Request::Data(buffer[..length].to_vec()));
            acknowledged.notified().await;
        }
    };
    tokio::select! {
        _ = receive => {}
        () = write => {}
        () = read => {}
    }
    // Frees the guest's side too, whatever it said last.
    sender.send(Request::Cancel);
}
