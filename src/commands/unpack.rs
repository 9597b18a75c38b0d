//! Unpacks a tar into a folder, and never outside it: no link is made, and none that is there already is followed.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::OwnedFd;
use std::path::{Component, Path};

use rustix::fs::{AtFlags, Mode, OFlags, linkat, mkdirat, openat, unlinkat};
use rustix::io::Errno;
use tar::EntryType;
use tokio::io::AsyncRead;
use tokio::task::block_in_place;
use tokio_util::io::SyncIoBridge;

use crate::exit::Failure;

/// Makes the folder if need be. A file that is there already is replaced.
pub fn unpack(tar: impl AsyncRead + Unpin, folder: &Path) -> Result<(), Failure> {
    block_in_place(|| unpack_from(SyncIoBridge::new(tar), folder))
}

fn unpack_from(tar: impl Read, folder: &Path) -> Result<(), Failure> {
    let unwritable = |path: &Path, error| Failure::bad_input(format!("cannot write {}: {error}", path.display()));
    let root = std::fs::create_dir_all(folder).and_then(|()| File::open(folder));
    let root = Root(root.map_err(|error| unwritable(folder, error))?.into());
    let mut archive = tar::Archive::new(tar);
    for member in archive.entries().map_err(Failure::service)? {
        let mut member = member.map_err(Failure::service)?;
        let path = member.path()?.into_owned();
        let file = root.make(&path, &member).map_err(|error| unwritable(&folder.join(&path), error))?;
        if let Some(mut file) = file {
            io::copy(&mut member, &mut file).map_err(|error| match error.raw_os_error() {
                Some(_) => unwritable(&folder.join(&path), error),
                None => Failure::service(error),
            })?;
        }
    }
    // A server that fails half-way still ends its tar, and only then cuts the response short.
    io::copy(&mut archive.into_inner(), &mut io::sink()).map(drop).map_err(Failure::service)
}

struct Root(OwnedFd);

impl Root {
    /// Gives the file that the member's content goes to, if it has any.
    fn make(&self, path: &Path, member: &tar::Entry<impl Read>) -> io::Result<Option<File>> {
        let kind = member.header().entry_type();
        if kind == EntryType::Directory {
            return self.folder(path).map(|_| None);
        }
        let (folder, name) = self.place(path)?;
        // Writing into it would write through a link, or through another name for a file elsewhere.
        match unlinkat(&folder, name, AtFlags::empty()) {
            Ok(()) | Err(Errno::NOENT) => {}
            Err(error) => return Err(error.into()),
        }
        match (kind, member.link_name()?) {
            (EntryType::Regular, _) => {
                let mode = if member.header().mode()? & 0o111 == 0 { 0o666 } else { 0o777 };
                let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
                Ok(Some(openat(&folder, name, flags, Mode::from_raw_mode(mode))?.into()))
            }
            (EntryType::Link, Some(original)) => {
                let (its_folder, its_name) = self.place(&original)?;
                linkat(its_folder, its_name, &folder, name, AtFlags::empty())?;
                Ok(None)
            }
            _ => Err(io::Error::other("it is neither a file nor a folder")),
        }
    }

    fn place<'a>(&self, path: &'a Path) -> io::Result<(OwnedFd, &'a OsStr)> {
        let (parent, name) = path.parent().zip(path.file_name()).ok_or_else(outside)?;
        Ok((self.folder(parent)?, name))
    }

    fn folder(&self, path: &Path) -> io::Result<OwnedFd> {
        path.components().try_fold(self.0.try_clone()?, |parent, part| {
            let Component::Normal(name) = part else { return Err(outside()) };
            let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
            let made = mkdirat(&parent, name, Mode::from_raw_mode(0o777));
            openat(&parent, name, flags, Mode::empty()).map_err(|error| match error {
                Errno::LOOP | Errno::NOTDIR => {
                    io::Error::other(format!("`{}` is a link or a file, and not a folder", name.display()))
                }
                Errno::NOENT => made.err().unwrap_or(error).into(),
                other => other.into(),
            })
        })
    }
}

fn outside() -> io::Error {
    io::Error::other("the path leads outside the folder")
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::unix::fs::{PermissionsExt, symlink};

    use super::*;

    /// One member, with names that the builder would refuse.
    fn tar_of(path: &str, kind: EntryType, link: &str) -> Vec<u8> {
        let mut header = tar::Header::new_old();
        header.as_old_mut().name[..path.len()].copy_from_slice(path.as_bytes());
        header.as_old_mut().linkname[..link.len()].copy_from_slice(link.as_bytes());
        header.set_entry_type(kind);
        header.set_mode(0o6755);
        header.set_size(3);
        header.set_cksum();
        let mut tar = tar::Builder::new(Vec::new());
        tar.append(&header, &b"new"[..]).unwrap();
        tar.into_inner().unwrap()
    }

    #[test]
    fn nothing_lands_outside_the_folder() {
        let scratch = tempfile::tempdir().unwrap();
        let (out, kept) = (scratch.path().join("out"), scratch.path().join("kept"));
        fs::create_dir(&out).unwrap();
        fs::write(&kept, "old").unwrap();
        symlink(&scratch, out.join("up")).unwrap();
        symlink(&kept, out.join("soft")).unwrap();
        fs::hard_link(&kept, out.join("hard")).unwrap();
        let absolute = kept.display().to_string();
        for path in ["../kept", "up/kept", "a/../../kept", &absolute] {
            assert!(unpack_from(&tar_of(path, EntryType::Regular, "")[..], &out).is_err(), "{path}");
            assert!(unpack_from(&tar_of("made", EntryType::Link, path)[..], &out).is_err(), "{path}");
        }
        for kind in [EntryType::Symlink, EntryType::Char, EntryType::Fifo] {
            assert!(unpack_from(&tar_of("made", kind, "kept")[..], &out).is_err());
        }
        for name in ["soft", "hard"] {
            unpack_from(&tar_of(name, EntryType::Regular, "")[..], &out).unwrap();
            assert_eq!(fs::read_to_string(out.join(name)).unwrap(), "new");
            assert_eq!(fs::symlink_metadata(out.join(name)).unwrap().permissions().mode() & 0o7100, 0o100);
        }
        assert_eq!(fs::read_to_string(kept).unwrap(), "old");
        assert!(fs::symlink_metadata(out.join("made")).is_err());
    }
}
