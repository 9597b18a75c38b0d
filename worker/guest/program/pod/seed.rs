//! Starts a volume with what the image has at its place, as Docker does.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::{PermissionsExt, lchown, symlink};
use std::path::Path;

use evalq_guest::pod::Seed;
use rustix::fs::FileType;

use crate::sys::{self, Stat};

pub fn seed(Seed { place, volume, is_new }: &Seed) -> io::Result<()> {
    match place.canonicalize() {
        Ok(folder) if folder.is_dir() && volume.read_dir()?.next().is_none() => copy(&folder, volume),
        // The kubelet makes it writable by all.
        _ if *is_new => fs::set_permissions(&**volume, Permissions::from_mode(0o755)),
        _ => Ok(()),
    }
}

fn copy(from: &Path, to: &Path) -> io::Result<()> {
    let stat = Stat::of(from)?;
    match stat.kind {
        FileType::Directory => {
            fs::create_dir_all(to)?;
            for entry in fs::read_dir(from)? {
                let name = entry?.file_name();
                copy(&from.join(&name), &to.join(&name))?;
            }
        }
        FileType::RegularFile => drop(fs::copy(from, to)?),
        FileType::Symlink => symlink(fs::read_link(from)?, to)?,
        FileType::Fifo => drop(sys::make_fifo(to)?),
        _ => return Ok(()),
    }
    // Changing the owner clears the set-id bits, so the mode comes second.
    lchown(to, Some(stat.owner.0), Some(stat.owner.1))?;
    if stat.kind != FileType::Symlink {
        fs::set_permissions(to, Permissions::from_mode(stat.permissions))?;
    }
    sys::set_modified(to, stat.modified)
}
