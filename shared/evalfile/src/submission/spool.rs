//! Keeps prepared samples in a file with no name, so that a dataset of any size takes no memory and leaves no file
//! behind.

use std::fs::File;
use std::io::{self, BufRead, BufReader, BufWriter, Read, Write};
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use evalq_core::sample::{Input, Sample, StoredSample};

use crate::dataset::stable_hash;

const BUFFER_BYTES: usize = 128 << 10;

/// Two lines for each sample: the columns that are stored beside it, then its JSON.
pub(super) struct SpoolWriter(BufWriter<File>);

#[derive(Clone, Debug)]
pub(super) struct Spool(Arc<File>);

impl SpoolWriter {
    pub fn new() -> io::Result<Self> {
        Ok(Self(BufWriter::with_capacity(BUFFER_BYTES, tempfile::tempfile()?)))
    }

    pub fn add(&mut self, sample: &Sample, json: &[u8]) -> io::Result<()> {
        serde_json::to_writer(&mut self.0, &(&sample.id, &sample.group, &sample.cluster, fingerprint(sample)?))?;
        [b"\n", json, b"\n"].into_iter().try_for_each(|bytes| self.0.write_all(bytes))
    }

    pub fn finish(self) -> io::Result<Spool> {
        Ok(Spool(Arc::new(self.0.into_inner()?)))
    }
}

fn fingerprint(sample: &Sample) -> io::Result<i64> {
    let messages;
    let input = match &sample.input {
        Input::Text(text) => text.as_bytes(),
        Input::Messages(list) => {
            messages = serde_json::to_vec(list)?;
            &messages
        }
    };
    let later = sample.later_inputs.iter().map(serde_json::to_vec).collect::<Result<Vec<_>, _>>()?;
    let inputs = [input].into_iter().chain(later.iter().map(Vec::as_slice));
    Ok(stable_hash(inputs.chain(sample.target.all().iter().map(String::as_bytes))).cast_signed())
}

impl Spool {
    pub fn samples(&self) -> impl Iterator<Item = io::Result<StoredSample>> + Send + use<> {
        let mut lines = BufReader::with_capacity(BUFFER_BYTES, Cursor { spool: self.clone(), offset: 0 }).lines();
        std::iter::from_fn(move || {
            Some(lines.next()?.and_then(|columns| {
                let (id, group, cluster, fingerprint) = serde_json::from_str(&columns)?;
                let json = lines.next().ok_or(io::ErrorKind::UnexpectedEof)??;
                Ok(StoredSample { id, group, cluster, fingerprint, json })
            }))
        })
    }
}

/// Has an offset of its own, so that any number can read at once.
struct Cursor {
    spool: Spool,
    offset: u64,
}

impl Read for Cursor {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.spool.0.read_at(buffer, self.offset)?;
        self.offset += length as u64;
        Ok(length)
    }
}
