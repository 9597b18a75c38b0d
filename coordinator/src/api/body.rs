//! A response's body that blocking code writes.

use std::io::{self, BufWriter, Seek, Write};

use axum::body::{Body, Bytes};
use evalq_core::blocking::blocking;
use futures::{StreamExt, stream};
use tokio_util::io::{ReaderStream, SyncIoBridge};
use tokio_util::sync::CancellationToken;

use crate::error::Result;

const BUFFER_BYTES: usize = 1 << 18;

/// Blocking code is not dropped with its request, so it has to ask.
pub fn check_client_connected(client_left: &CancellationToken) -> io::Result<()> {
    if client_left.is_cancelled() { Err(io::ErrorKind::ConnectionAborted.into()) } else { Ok(()) }
}

/// Sent as it is written, at the reader's pace. If `write` fails the response is cut short, and cannot pass for whole.
pub fn written_by(write: impl FnOnce(&mut (dyn Write + Send)) -> io::Result<()> + Send + 'static) -> Body {
    let (writer, reader) = tokio::io::duplex(BUFFER_BYTES);
    let writing = tokio::task::spawn_blocking(move || {
        let mut out = BufWriter::with_capacity(BUFFER_BYTES, SyncIoBridge::new(writer));
        write(&mut out).and_then(|()| out.flush())
    });
    let ending = stream::once(async { writing.await?.map(|()| Bytes::new()) });
    Body::from_stream(ReaderStream::with_capacity(reader, BUFFER_BYTES).chain(ending))
}

/// Sent from a temporary file, once `write` has succeeded.
pub async fn written_first_by(
    write: impl FnOnce(&mut (dyn Write + Send)) -> io::Result<()> + Send + 'static,
) -> Result<Body> {
    let file = blocking(move || {
        let mut file = tempfile::tempfile()?;
        write(&mut file)?;
        file.rewind().map(|()| file)
    });
    Ok(Body::from_stream(ReaderStream::with_capacity(tokio::fs::File::from_std(file.await?), BUFFER_BYTES)))
}
