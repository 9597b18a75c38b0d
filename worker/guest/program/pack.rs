//! Sends files out: one file, a folder's listing, or an archive of everything that has changed.
//!
//! The guest makes snapshots, and not the runtime, so that one mechanism serves every kind of sandbox at a cost that
//! follows what changed.

use std::collections::{HashMap, VecDeque};
use std::fs::{self, File};
use std::io::{self, BufWriter, Read, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use evalq_guest::archive::{Entry, Kind, Record};
use evalq_guest::protocol::{CHUNK, Listing, MAX_LISTED_PATH};
use evalq_guest::wire::{WirePath, frame};
use rustix::fs::FileType;

use crate::changes::{Change, unless_gone};
use crate::channel::Call;
use crate::folder::{about, open_regular};
use crate::sandbox::{Missing, Sandbox, split};
use crate::sys::{self, Stat};
use crate::{limits, processes};

/// fuse-overlayfs cannot say where the holes in a sparse file are, so there they have to be read.
const MAX_HOLES_READ: u64 = 32 << 30;
static ZEROS: [u8; CHUNK] = [0; CHUNK];

/// Says whether there was a regular file.
pub fn read(sandbox: &Sandbox, path: &Path, max: u64, call: Call) -> io::Result<bool> {
    let (parent, name) = split(path);
    let opened = sandbox.resolve(parent, Missing::Fail);
    let Ok(file) = opened.and_then(|(folder, _)| open_regular(&folder.at(name), File::options().read(true))) else {
        return Ok(false);
    };
    let mut out = BufWriter::with_capacity(CHUNK, call);
    io::copy(&mut file.take(max), &mut out)?;
    out.flush().map(|()| true)
}

pub fn list(sandbox: &Sandbox, top: &Path, max: u32) -> Listing {
    let (mut listing, mut room) = (Listing { files: Vec::new(), is_complete: true }, max);
    let mut ahead = VecDeque::from([PathBuf::new()]);
    while let Some(inner) = ahead.pop_front() {
        let Ok((folder, _)) = sandbox.resolve(&top.join(&inner), Missing::Fail) else { continue };
        for name in fs::read_dir(folder.at(".")).into_iter().flatten().flatten().map(|entry| entry.file_name()) {
            let path = inner.join(&name);
            if room == 0 || path.as_os_str().len() > MAX_LISTED_PATH {
                return Listing { is_complete: false, ..listing };
            }
            room -= 1;
            match Stat::of(&folder.at(&name)) {
                Ok(stat) if stat.kind == FileType::RegularFile => listing.files.push((path.into(), stat.size)),
                Ok(stat) if stat.kind == FileType::Directory => ahead.push_back(path),
                _ => {}
            }
        }
    }
    listing
}

/// Says whether the archive is exact, which it is if nothing else was running and nothing was left out.
pub fn snapshot(sandbox: &Sandbox, call: Call) -> io::Result<bool> {
    limits::check_disk(sandbox, limits::Recount::IfPossiblyOverLimit);
    let quiet = !processes::any();
    let mut packer = Packer { out: BufWriter::with_capacity(CHUNK, call), first_names: HashMap::new(), holes_read: 0 };
    let is_complete = sandbox
        .baseline
        .changes(&mut |change| unless_gone(packer.add(&change)).map(drop).map_err(about(change.path)))?;
    packer.write(&Record::End)?;
    packer.out.flush()?;
    Ok(is_complete && quiet && !processes::any())
}

struct Packer {
    out: BufWriter<Call>,
    /// Where each file with several names was first seen, by device and inode.
    first_names: HashMap<((u32, u32), u64), WirePath>,
    holes_read: u64,
}

impl Packer {
    fn add(&mut self, change: &Change) -> io::Result<()> {
        let Change { path, at, stat, names } = *change;
        match stat.kind {
            FileType::Directory => self.entry(change, Kind::Folder(names.iter().map(WirePath::from).collect())),
            FileType::Symlink => self.entry(change, Kind::Symlink(fs::read_link(at)?.into())),
            FileType::Fifo => self.entry(change, Kind::Fifo),
            FileType::RegularFile => {
                if let Some(original) = self.first_names.get(&(stat.device, stat.inode)) {
                    return self.entry(change, Kind::HardLink(original.clone()));
                }
                let file = open_regular(at, File::options().read(true))?;
                if stat.links > 1 {
                    self.first_names.insert((stat.device, stat.inode), path.into());
                }
                self.entry(change, Kind::File(stat.size, stat.links > 1))?;
                self.content(&file, stat)
            }
            // A socket is of no use without its process.
            _ => Ok(()),
        }
    }

    fn entry(&mut self, &Change { path, stat, .. }: &Change, kind: Kind) -> io::Result<()> {
        let (owner, modified) = (Some(stat.owner), stat.modified);
        self.write(&Record::Entry(Entry { path: path.into(), kind, mode: stat.permissions, owner, modified }))
    }

    fn content(&mut self, file: &File, stat: &Stat) -> io::Result<()> {
        let is_sparse = stat.size > stat.bytes_on_disk + CHUNK as u64;
        if is_sparse && stat.bytes_on_disk == 0 {
            return Ok(());
        }
        let mut offset = 0;
        while offset < stat.size {
            let stretch = if is_sparse { sys::next_data(file, offset) } else { Some((offset, stat.size)) };
            let Some((start, end)) = stretch else { break };
            let mut bytes = vec![0; end.min(stat.size).saturating_sub(start).min(CHUNK as u64) as usize];
            let length = file.read_at(&mut bytes, start)?;
            if length == 0 {
                break;
            }
            bytes.truncate(length);
            if bytes != ZEROS {
                self.write(&Record::Part(start, bytes))?;
            } else if is_sparse {
                self.holes_read += length as u64;
            }
            if self.holes_read > MAX_HOLES_READ {
                let why = format!("sparse files have over {} GiB of holes", MAX_HOLES_READ >> 30);
                return Err(io::Error::new(io::ErrorKind::FileTooLarge, why));
            }
            offset = start + length as u64;
        }
        Ok(())
    }

    fn write(&mut self, record: &Record) -> io::Result<()> {
        self.out.write_all(&frame(record))
    }
}
