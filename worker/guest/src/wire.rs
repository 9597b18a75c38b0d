//! How values become frames: a little-endian `u32` length, then the value in Borsh.

use std::ffi::OsString;
use std::io::{self, Read, Write};
use std::ops::Deref;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use borsh::{BorshDeserialize, BorshSerialize};

pub fn malformed(why: &str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, why)
}

pub fn frame(value: &impl BorshSerialize) -> Vec<u8> {
    let mut out = vec![0; 4];
    // Only a value of over 4 GiB fails, and the longest length is over every reader's limit.
    let length = value.serialize(&mut out).ok().and_then(|()| u32::try_from(out.len() - 4).ok()).unwrap_or(u32::MAX);
    out[..4].copy_from_slice(&length.to_le_bytes());
    out
}

pub fn frame_length(header: [u8; 4], max: usize) -> io::Result<usize> {
    let length = u32::from_le_bytes(header) as usize;
    if length > max { Err(malformed("a frame is too long")) } else { Ok(length) }
}

pub fn decode<T: BorshDeserialize>(body: &[u8]) -> io::Result<T> {
    borsh::from_slice(body).map_err(|error| io::Error::new(io::ErrorKind::InvalidData, error))
}

pub fn read_frame<T: BorshDeserialize>(input: &mut impl Read, max: usize) -> io::Result<T> {
    let mut header = [0; 4];
    input.read_exact(&mut header)?;
    let mut body = vec![0; frame_length(header, max)?];
    input.read_exact(&mut body)?;
    decode(&body)
}

/// A path that is sent as its bytes, which need not be UTF-8.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct WirePath(pub PathBuf);

impl<T: Into<PathBuf>> From<T> for WirePath {
    fn from(path: T) -> Self {
        Self(path.into())
    }
}

impl Deref for WirePath {
    type Target = Path;

    fn deref(&self) -> &Path {
        &self.0
    }
}

impl BorshSerialize for WirePath {
    fn serialize<W: Write>(&self, out: &mut W) -> io::Result<()> {
        self.as_os_str().as_bytes().serialize(out)
    }
}

impl BorshDeserialize for WirePath {
    fn deserialize_reader<R: Read>(input: &mut R) -> io::Result<Self> {
        Ok(OsString::from_vec(Vec::deserialize_reader(input)?).into())
    }
}
