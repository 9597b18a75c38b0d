//! Reads a request's body. It waits in a temporary file until it is whole, so a slow sender holds up nobody else.

use std::fs::File;
use std::io::{self, BufReader, Read, Seek};

use axum::body::Body;
use axum::http::HeaderMap;
use axum::http::header::CONTENT_LENGTH;
use evalq_core::blocking::blocking;
use futures::TryStreamExt;
use tokio::io::{AsyncWriteExt, BufWriter};
use tokio_util::sync::CancellationToken;

use crate::Coordinator;
use crate::error::{Error, Result};

const BUFFER_BYTES: usize = 1 << 16;

/// Gives a body of at most `most` bytes to `parse`, which may block. `observe` sees each piece as it comes.
pub async fn read<T: Send + 'static>(
    coordinator: &Coordinator,
    (headers, body): (&HeaderMap, Body),
    most: u64,
    mut observe: impl FnMut(&[u8]),
    parse: impl FnOnce(&mut dyn Read) -> Result<T> + Send + 'static,
) -> Result<T> {
    let too_large = || Error::TooLarge(format!("the request is over the limit of {} MiB", most >> 20));
    let stated = headers.get(CONTENT_LENGTH).and_then(|length| length.to_str().ok()?.parse::<u64>().ok());
    if stated.is_some_and(|length| length > most) {
        return Err(too_large());
    }
    let file = tokio::fs::File::from_std(blocking(tempfile::tempfile).await?);
    let (mut file, mut chunks, mut length) = (BufWriter::with_capacity(BUFFER_BYTES, file), body.into_data_stream(), 0);
    while let Some(chunk) = chunks.try_next().await.map_err(Error::BodyUnfinished)? {
        length += chunk.len() as u64;
        if length > most {
            return Err(too_large());
        }
        observe(&chunk);
        file.write_all(&chunk).await?;
    }
    file.flush().await?;
    let mut file = file.into_inner().into_std().await;

    let (turn, client_left) = (coordinator.uploads.clone().acquire_owned().await, CancellationToken::new());
    let _awaited = client_left.clone().drop_guard();
    blocking(move || {
        let _turn = turn;
        file.rewind()?;
        parse(&mut BufReader::with_capacity(BUFFER_BYTES, Spooled { file, client_left }))
    })
    .await
}

struct Spooled {
    file: File,
    client_left: CancellationToken,
}

impl Read for Spooled {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        super::body::check_client_connected(&self.client_left)?;
        self.file.read(buffer)
    }
}
