//! The stdin and stdout of an `exec`, over its WebSocket.
//!
//! `kube`'s own adapter stops reading while it writes, which would deadlock with a guest that does the same.
//!
//! The channel uses `exec` because `attach` would copy it into the node's logs, and `port-forward` does not reach a
//! runtime that has its own network stack.

use std::io;
use std::time::Duration;

use bytes::Bytes;
use evalq_guest::protocol::{CHUNK, HOST_OUT_OF_MEMORY};
use futures::{SinkExt, StreamExt, TryStreamExt};
use kube::client::Connection;
use serde_json::Value;
use tokio::io::{AsyncRead, AsyncReadExt, DuplexStream};
use tokio_tungstenite::tungstenite::{self, Message};
use tokio_util::io::StreamReader;

// A message's first byte names its stream.
const STDIN: u8 = 0;
const STDOUT: u8 = 1;
const STDERR: u8 = 2;
const STATUS: u8 = 3;
/// Load balancers cut a connection that is idle for a minute.
const PING_PERIOD: Duration = Duration::from_secs(20);

/// Anything on stderr is an error of the reader's. Dropping the writer closes the connection.
pub fn streams(connection: Connection) -> (impl AsyncRead + Send + Unpin + use<>, DuplexStream) {
    let (mut sink, messages) = connection.into_stream().split();
    let (writer, mut written) = tokio::io::duplex(2 * CHUNK);
    tokio::spawn(async move {
        let mut buffer = vec![STDIN; 1 + CHUNK];
        loop {
            let message = match tokio::time::timeout(PING_PERIOD, written.read(&mut buffer[1..])).await {
                Err(_) => Message::Ping(Bytes::new()),
                Ok(Ok(length @ 1..)) => Message::binary(buffer[..=length].to_vec()),
                Ok(_) => break sink.close().await,
            };
            sink.send(message).await?;
        }
    });
    let messages = messages.map_err(|error: tungstenite::Error| io::Error::other(error));
    (StreamReader::new(messages.map(|message| stdout(message?))), writer)
}

fn stdout(message: Message) -> io::Result<Bytes> {
    let Message::Binary(bytes) = message else { return Ok(Bytes::new()) };
    match bytes.split_first() {
        Some((&STDOUT, _)) => Ok(bytes.slice(1..)),
        Some((&STDERR, text)) if text.starts_with(HOST_OUT_OF_MEMORY.as_bytes()) => {
            Err(io::Error::new(io::ErrorKind::OutOfMemory, HOST_OUT_OF_MEMORY))
        }
        Some((&STDERR, text @ [_, ..])) => Err(io::Error::other(String::from_utf8_lossy(text).trim())),
        Some((&STATUS, status)) => {
            match serde_json::from_slice::<Value>(status).unwrap_or_default()["message"].as_str() {
                Some(failure) => Err(io::Error::other(failure)),
                None => Ok(Bytes::new()),
            }
        }
        _ => Ok(Bytes::new()),
    }
}

#[cfg(test)]
mod tests {
    use evalq_guest::protocol::Request;

    use super::*;
    use crate::error::SandboxError;
    use crate::guest::channel::{Channel, Disconnect, GuestProcess};

    struct OomKilled;

    #[async_trait::async_trait]
    impl GuestProcess for OomKilled {
        async fn diagnose(&self, _: Disconnect) -> SandboxError {
            SandboxError::Broken("the sandbox ran out of memory".into())
        }
    }

    #[tokio::test]
    async fn a_kill_for_memory_is_the_agents_unless_the_relay_says_that_the_node_ran_out() {
        for (said, is_the_agents) in [("", true), ("connection reset", true), (HOST_OUT_OF_MEMORY, false)] {
            let message = Message::binary([&[STDERR], said.as_bytes()].concat());
            let input = StreamReader::new(futures::stream::iter([stdout(message)]));
            let channel = Channel::open(input, tokio::io::sink(), OomKilled);
            let error = channel.caller().call(Request::Background).collect(0).await.unwrap_err();
            assert_eq!(matches!(error, SandboxError::Broken(_)), is_the_agents, "{said}");
        }
    }
}
