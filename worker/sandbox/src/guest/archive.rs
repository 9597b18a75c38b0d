//! The worker's side of archives: making one from files to copy in, and keeping one as a snapshot.

use std::fs::File;
use std::io::{self, Read, Write};
use std::path::{Component, Path, PathBuf};

use bytes::Bytes;
use evalq_guest::archive::{Entry, Kind, Record};
use evalq_guest::protocol::CHUNK;
use evalq_guest::snapshot;
use evalq_guest::wire::{frame, malformed};
use tar::EntryType;
use tempfile::{NamedTempFile, TempPath};

/// What to put at a path in a sandbox.
pub enum Content {
    Bytes(Bytes),
    File {
        path: PathBuf,
        executable: bool,
    },
    /// A tar of the folder's contents.
    Folder(PathBuf),
    /// The same, added to what the folder holds already. Only files of the same name are replaced.
    Additions(PathBuf),
    /// An empty folder that every user may write to.
    WorldWritableFolder,
}

/// Every change to a sandbox's files since it started.
#[derive(Debug)]
pub struct Snapshot {
    pub file: TempPath,
    /// Of the file.
    pub size: u64,
    /// False if processes were alive, and may have been writing, or if paths were too long or deep to take.
    pub exact: bool,
}

impl Snapshot {
    pub(crate) fn of(archive: impl Read) -> io::Result<Self> {
        let (file, path) = NamedTempFile::with_prefix("evalq-snapshot-")?.into_parts();
        snapshot::write(archive, &file, &tempfile::tempfile()?)?;
        Ok(Self { file: path, size: file.metadata()?.len(), exact: false })
    }
}

/// These files and nothing else, in the form of a snapshot.
pub fn pack_files(files: impl IntoIterator<Item = (PathBuf, Vec<u8>)>) -> io::Result<Snapshot> {
    let mut records = Vec::new();
    let mut archive = Archive { out: &mut records, now: jiff::Timestamp::now().as_second() };
    files.into_iter().try_for_each(|(path, bytes)| archive.file(&path, 0o644, bytes.len() as u64, &bytes[..]))?;
    archive.record(&Record::End)?;
    Snapshot::of(&records[..])
}

pub fn replay_snapshot(path: &Path, out: &mut dyn Write) -> io::Result<()> {
    io::copy(&mut snapshot::open(path, zstd::Decoder::new)?, out).map(drop).map_err(invalid_unless_system)
}

impl Content {
    pub(crate) fn write(self, destination: &Path, out: &mut dyn Write) -> io::Result<()> {
        // One time for all, so that `make` sees no order among the files.
        let mut archive = Archive { out, now: jiff::Timestamp::now().as_second() };
        match self {
            Self::Bytes(bytes) => archive.file(destination, 0o644, bytes.len() as u64, &bytes[..])?,
            Self::File { path, executable } => {
                let file = File::open(path)?;
                archive.file(destination, if executable { 0o755 } else { 0o644 }, file.metadata()?.len(), file)?;
            }
            Self::Folder(tar) => archive
                .tar(destination, File::open(tar)?, || Kind::Folder(Vec::new()))
                .map_err(invalid_unless_system)?,
            Self::Additions(tar) => {
                archive.tar(destination, File::open(tar)?, || Kind::AnyFolder).map_err(invalid_unless_system)?
            }
            Self::WorldWritableFolder => archive.entry(destination, 0o777, Kind::Folder(Vec::new()))?,
        }
        archive.record(&Record::End)
    }
}

struct Archive<'a> {
    out: &'a mut dyn Write,
    now: i64,
}

impl Archive<'_> {
    fn record(&mut self, record: &Record) -> io::Result<()> {
        self.out.write_all(&frame(record))
    }

    fn entry(&mut self, path: &Path, mode: u32, kind: Kind) -> io::Result<()> {
        self.record(&Record::Entry(Entry { path: path.into(), kind, mode, owner: None, modified: (self.now, 0) }))
    }

    fn file(&mut self, path: &Path, mode: u32, size: u64, mut content: impl Read) -> io::Result<()> {
        self.entry(path, mode, Kind::File(size, false))?;
        for offset in (0..size).step_by(CHUNK) {
            let mut bytes = vec![0; (size - offset).min(CHUNK as u64) as usize];
            content.read_exact(&mut bytes)?;
            self.record(&Record::Part(offset, bytes))?;
        }
        Ok(())
    }

    fn tar(&mut self, destination: &Path, tar: File, folder: fn() -> Kind) -> io::Result<()> {
        self.entry(destination, 0o755, folder())?;
        for member in tar::Archive::new(io::BufReader::new(tar)).entries()? {
            let member = member?;
            let path = inside(destination, &member.path()?)?;
            let mode = member.header().mode()? & 0o777;
            let target = || member.link_name()?.ok_or_else(|| malformed("a link has no target"));
            match member.header().entry_type() {
                _ if path == destination => {}
                EntryType::Directory => self.entry(&path, mode, folder())?,
                EntryType::Regular => self.file(&path, mode, member.size(), member)?,
                EntryType::Symlink => self.entry(&path, mode, Kind::Symlink(target()?.into()))?,
                _ => return Err(malformed(&format!("{} is not a file, a folder or a link", path.display()))),
            }
        }
        Ok(())
    }
}

fn inside(folder: &Path, member: &Path) -> io::Result<PathBuf> {
    if member.components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir)) {
        Ok(folder.join(member).components().collect())
    } else {
        Err(malformed(&format!("{} is outside its folder", member.display())))
    }
}

/// An error that the system did not raise is about the data.
fn invalid_unless_system(error: io::Error) -> io::Error {
    if error.raw_os_error().is_some() { error } else { malformed(&error.to_string()) }
}
