//! How values become frames: a little-endian `u32` length, then the fields in order.
//! The worker and the guest both compile this file. Decoding trusts nothing.

use std::ffi::OsString;
use std::io::{self, Read};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::PathBuf;

pub trait Wire: Sized {
    fn put(&self, out: &mut Vec<u8>);
    fn take(input: &mut &[u8]) -> io::Result<Self>;
}

pub fn malformed(why: &str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, why)
}

pub fn frame(value: &impl Wire) -> Vec<u8> {
    let mut out = vec![0; 4];
    value.put(&mut out);
    // A length that does not fit is over every reader's limit.
    let length = u32::try_from(out.len() - 4).unwrap_or(u32::MAX);
    out[..4].copy_from_slice(&length.to_le_bytes());
    out
}

pub fn frame_length(header: [u8; 4], max: usize) -> io::Result<usize> {
    let length = u32::from_le_bytes(header) as usize;
    if length > max { Err(malformed("a frame is too long")) } else { Ok(length) }
}

pub fn decode<T: Wire>(mut body: &[u8]) -> io::Result<T> {
    let value = T::take(&mut body)?;
    if body.is_empty() { Ok(value) } else { Err(malformed("a frame has bytes left over")) }
}

pub fn read_frame<T: Wire>(input: &mut impl Read, max: usize) -> io::Result<T> {
    let mut header = [0; 4];
    input.read_exact(&mut header)?;
    let mut body = vec![0; frame_length(header, max)?];
    input.read_exact(&mut body)?;
    decode(&body)
}

macro_rules! integers {
    ($($type:ty),*) => {$(
        impl Wire for $type {
            fn put(&self, out: &mut Vec<u8>) {
                out.extend(self.to_le_bytes());
            }
            fn take(input: &mut &[u8]) -> io::Result<Self> {
                let mut bytes = [0; size_of::<Self>()];
                input.read_exact(&mut bytes).map_err(|_| malformed("a frame is cut short"))?;
                Ok(Self::from_le_bytes(bytes))
            }
        }
    )*};
}
integers!(i8, i32, u32, i64, u64);

impl Wire for bool {
    fn put(&self, out: &mut Vec<u8>) {
        i8::from(*self).put(out);
    }
    fn take(input: &mut &[u8]) -> io::Result<Self> {
        Ok(i8::take(input)? != 0)
    }
}

fn put_bytes(bytes: &[u8], out: &mut Vec<u8>) {
    (bytes.len() as u32).put(out);
    out.extend_from_slice(bytes);
}

impl Wire for Vec<u8> {
    fn put(&self, out: &mut Vec<u8>) {
        put_bytes(self, out);
    }
    fn take(input: &mut &[u8]) -> io::Result<Self> {
        let length = u32::take(input)? as usize;
        input.split_off(..length).map(<[u8]>::to_vec).ok_or_else(|| malformed("a frame is cut short"))
    }
}

impl Wire for String {
    fn put(&self, out: &mut Vec<u8>) {
        put_bytes(self.as_bytes(), out);
    }
    fn take(input: &mut &[u8]) -> io::Result<Self> {
        Self::from_utf8(Wire::take(input)?).map_err(|_| malformed("a frame's text is not UTF-8"))
    }
}

impl Wire for PathBuf {
    fn put(&self, out: &mut Vec<u8>) {
        put_bytes(self.as_os_str().as_bytes(), out);
    }
    fn take(input: &mut &[u8]) -> io::Result<Self> {
        Ok(OsString::from_vec(Wire::take(input)?).into())
    }
}

impl<T: Wire> Wire for Vec<T> {
    fn put(&self, out: &mut Vec<u8>) {
        (self.len() as u32).put(out);
        self.iter().for_each(|item| item.put(out));
    }
    fn take(input: &mut &[u8]) -> io::Result<Self> {
        // Collecting results reserves nothing, so a false count costs no memory.
        (0..u32::take(input)?).map(|_| T::take(input)).collect()
    }
}

impl<T: Wire> Wire for Option<T> {
    fn put(&self, out: &mut Vec<u8>) {
        self.is_some().put(out);
        self.iter().for_each(|value| value.put(out));
    }
    fn take(input: &mut &[u8]) -> io::Result<Self> {
        bool::take(input)?.then(|| T::take(input)).transpose()
    }
}

impl<A: Wire, B: Wire> Wire for (A, B) {
    fn put(&self, out: &mut Vec<u8>) {
        self.0.put(out);
        self.1.put(out);
    }
    fn take(input: &mut &[u8]) -> io::Result<Self> {
        Ok((A::take(input)?, B::take(input)?))
    }
}

/// Declares a struct, or an enum with a tag for each variant, that is `Wire`.
macro_rules! wire {
    ($(#[$meta:meta])* struct $name:ident { $($(#[$doc:meta])* $field:ident: $type:ty,)* }) => {
        $(#[$meta])*
        #[derive(Clone, Debug, PartialEq)]
        pub struct $name { $($(#[$doc])* pub $field: $type,)* }

        impl Wire for $name {
            fn put(&self, out: &mut Vec<u8>) {
                $(self.$field.put(out);)*
            }
            fn take(input: &mut &[u8]) -> std::io::Result<Self> {
                Ok(Self { $($field: Wire::take(input)?,)* })
            }
        }
    };
    ($(#[$meta:meta])* enum $name:ident {
        $($(#[$doc:meta])* $tag:literal => $variant:ident $(($($field:ident: $type:ty),*))?,)*
    }) => {
        $(#[$meta])*
        #[derive(Clone, Debug, PartialEq)]
        pub enum $name { $($(#[$doc])* $variant $(($($type),*))?,)* }

        impl Wire for $name {
            fn put(&self, out: &mut Vec<u8>) {
                match self {
                    $(Self::$variant $(($($field),*))? => {
                        out.push($tag);
                        $($($field.put(out);)*)?
                    })*
                }
            }
            fn take(input: &mut &[u8]) -> std::io::Result<Self> {
                match i8::take(input)? {
                    $($tag => Ok(Self::$variant $(($(<$type as Wire>::take(input)?),*))?),)*
                    _ => Err(super::wire::malformed("a frame has an unknown tag")),
                }
            }
        }
    };
}
pub(crate) use wire;
