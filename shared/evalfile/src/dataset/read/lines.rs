//! Splits text into numbered lines of bounded length, at LF, CRLF or CR.

use std::io::BufRead;

use super::{Numbered, text_of, too_long, unreadable};

pub(crate) struct Lines<R> {
    /// Gone once the text has ended, or cannot be followed any further.
    reader: Option<R>,
    limit: usize,
    number: usize,
    after_carriage_return: bool,
}

impl<R: BufRead> Lines<R> {
    pub fn new(reader: R, limit: usize) -> Self {
        Self { reader: Some(reader), limit, number: 0, after_carriage_return: false }
    }

    fn read(&mut self, reader: &mut R) -> Result<Option<Vec<u8>>, String> {
        if self.after_carriage_return && reader.fill_buf().map_err(unreadable)?.starts_with(b"\n") {
            reader.consume(1);
        }
        let mut line = Vec::new();
        loop {
            let buffer = reader.fill_buf().map_err(unreadable)?;
            if buffer.is_empty() {
                return Ok((!line.is_empty()).then_some(line));
            }
            let end = buffer.iter().position(|byte| matches!(byte, b'\n' | b'\r'));
            let length = end.unwrap_or(buffer.len());
            if line.len() + length > self.limit {
                return Err(too_long(self.limit));
            }
            line.extend_from_slice(&buffer[..length]);
            self.after_carriage_return = buffer.get(length) == Some(&b'\r');
            reader.consume(length + usize::from(end.is_some()));
            if end.is_some() {
                return Ok(Some(line));
            }
        }
    }
}

impl<R: BufRead> Iterator for Lines<R> {
    type Item = Numbered<String>;

    fn next(&mut self) -> Option<Self::Item> {
        let mut reader = self.reader.take()?;
        self.number += 1;
        let line = self.read(&mut reader).transpose()?;
        self.reader = line.is_ok().then_some(reader);
        Some((self.number, line.and_then(text_of)))
    }
}
