//! The guest's end of a call: replies going out, and an upload coming in.

use std::io::{self, Cursor, ErrorKind, Read, Write};
use std::sync::mpsc::Receiver;

use borsh::BorshSerialize;
use evalq_guest::protocol::{CHUNK, Failure, Reply};
use evalq_guest::wire::{frame, malformed};
use rustix::io::Errno;

use crate::sys;

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Call(pub u64);

impl Call {
    pub fn reply(self, reply: Reply) {
        let mut out = io::stdout().lock();
        if out.write_all(&frame(&(self.0, reply))).and_then(|()| out.flush()).is_err() {
            // The worker is gone. Exiting ends the sandbox.
            std::process::exit(0);
        }
    }

    pub fn send(self, data: &[u8]) {
        data.chunks(CHUNK).for_each(|chunk| self.reply(Reply::Data(chunk.to_vec())));
    }

    pub fn finish(self, result: Result<u32, Failure>) {
        self.reply(result.map_or_else(Reply::Failed, Reply::Done));
    }

    pub fn answer(self, value: &impl BorshSerialize) {
        self.send(&frame(value));
        self.finish(Ok(0));
    }

    /// A request that no sandbox could meet is refused.
    pub fn finish_io(self, result: io::Result<u32>) {
        use ErrorKind::{InvalidData, InvalidFilename, InvalidInput, ReadOnlyFilesystem};
        self.finish(result.map_err(|error| match error.kind() {
            InvalidData | InvalidFilename | InvalidInput | ReadOnlyFilesystem => Failure::Refused(error.to_string()),
            _ => failure(&error, error.to_string()),
        }));
    }
}

/// `Broken` only for an error that the state of the sandbox's own files explains.
pub fn failure(error: &io::Error, why: String) -> Failure {
    use ErrorKind::*;
    let is_own = match error.kind() {
        NotFound | AlreadyExists | NotADirectory | IsADirectory | DirectoryNotEmpty | PermissionDenied => true,
        ResourceBusy | ExecutableFileBusy | CrossesDevices | TooManyLinks | FileTooLarge => true,
        StorageFull => !sys::host_disk_is_full(),
        // A loop of links has a kind that stable Rust cannot name.
        kind => {
            kind == Errno::LOOP.kind() || matches!(Errno::from_io_error(error), Some(Errno::NOEXEC | Errno::LIBBAD))
        }
    };
    if is_own { Failure::Broken(why) } else { Failure::Infrastructure(why) }
}

impl Write for Call {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        self.send(data);
        Ok(data.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// A call's data frames as one stream. An archive marks its own end, so an empty frame is an error.
pub struct Upload {
    chunks: Receiver<Vec<u8>>,
    current: Cursor<Vec<u8>>,
}

impl Upload {
    pub fn new(chunks: Receiver<Vec<u8>>) -> Self {
        Self { chunks, current: Cursor::default() }
    }
}

impl Read for Upload {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.current.position() == self.current.get_ref().len() as u64 {
            self.current = Cursor::new(self.chunks.recv().unwrap_or_default());
        }
        if self.current.get_ref().is_empty() {
            return Err(malformed("the archive is cut short"));
        }
        self.current.read(buffer)
    }
}
