//! Unpacks an untrusted tar. The folder is this process's root meanwhile, so no name or link leads out of it.

use std::ffi::OsStr;
use std::fs::{self, File, Permissions};
use std::io::{self, BufReader, Chain, ErrorKind, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt, lchown, symlink};
use std::path::{Component, Path, PathBuf};

use evalq_guest::shim::{Archive, BAD_ARCHIVE};
use rustix::fs::{AtFlags, CWD, FileType, Mode, Timespec, Timestamps, XattrFlags, lsetxattr, mknodat, utimensat};
use rustix::process::{Resource, Rlimit};
use tar::EntryType;

use crate::{Failure, overlay};

const MAX_ENTRIES: usize = 5_000_000;
/// A tar may claim a name of any length.
const MAX_MEMORY: u64 = 1 << 30;
const WHITEOUT: &[u8] = b".wh.";
/// After [`WHITEOUT`]: hides all that lower layers have in this folder.
const OPAQUE: &[u8] = b".wh..opq";

type Entry<'a> = tar::Entry<'a, BufReader<Chain<File, &'static [u8]>>>;

/// Gives the bytes of disk that it took.
pub fn unpack(input: File, folder: &Path, kind: Archive) -> Result<u64, Failure> {
    let opaque = if overlay::is_in_user_namespace()? { "user.overlay.opaque" } else { "trusted.overlay.opaque" };
    let _ = rustix::process::setrlimit(Resource::Data, Rlimit { current: Some(MAX_MEMORY), maximum: Some(MAX_MEMORY) });
    std::os::unix::fs::chroot(folder).and_then(|()| std::env::set_current_dir("/"))?;

    let mut unpacker = Unpacker { kind, opaque, bytes: 0, folder_times: Vec::new() };
    // Some builders leave out the zeros after the last file.
    let mut archive = tar::Archive::new(BufReader::with_capacity(1 << 16, input.chain(&[0; 1024][..])));
    for (count, entry) in archive.entries()?.enumerate() {
        if count == MAX_ENTRIES {
            return Err(Failure(BAD_ARCHIVE, format!("it has more than {MAX_ENTRIES} files")));
        }
        let mut entry =
            entry.map_err(|error| Failure(BAD_ARCHIVE, format!("it is not a whole tar archive: {error}")))?;
        let name = PathBuf::from(OsStr::from_bytes(&entry.path_bytes()));
        unpacker.add(&name, &mut entry).map_err(|error| {
            let is_the_hosts = matches!(error.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded);
            Failure(if is_the_hosts { 1 } else { BAD_ARCHIVE }, format!("{:.200?}: {error}", name.to_string_lossy()))
        })?;
    }
    // A later entry may have replaced the folder.
    unpacker.folder_times.iter().for_each(|(path, time)| drop(set_modified(path, *time)));
    // The worker hashes all of the stream, with what follows the last entry.
    io::copy(&mut archive.into_inner(), &mut io::sink())?;
    Ok(unpacker.bytes)
}

struct Unpacker {
    kind: Archive,
    opaque: &'static str,
    bytes: u64,
    /// Set last, since each new entry changes its folder's.
    folder_times: Vec<(PathBuf, u64)>,
}

impl Unpacker {
    fn add(&mut self, name: &Path, entry: &mut Entry) -> io::Result<()> {
        let path: PathBuf = [Component::RootDir].into_iter().chain(name.components()).collect();
        let (parent, kind) = (path.parent().unwrap_or(&path), entry.header().entry_type());
        // Devices are left out. One of them would also read as a deletion.
        if matches!(kind, EntryType::Char | EntryType::Block | EntryType::XGlobalHeader) {
            return Ok(());
        }
        fs::create_dir_all(parent).or_else(|_| self.create_over_deletion(parent))?;
        let deleted = path.file_name().and_then(|name| name.as_bytes().strip_prefix(WHITEOUT));
        match deleted.filter(|_| self.kind == Archive::Layer) {
            Some(OPAQUE) => return self.make_opaque(&fs::canonicalize(parent)?),
            Some(name) => return self.delete(&parent.join(OsStr::from_bytes(name))),
            None => {}
        }
        let replaced = fs::symlink_metadata(&path).ok().map(|old| old.is_dir());
        match replaced {
            Some(true) if !kind.is_dir() => fs::remove_dir_all(&path)?,
            Some(false) => fs::remove_file(&path)?,
            _ => {}
        }
        match kind {
            EntryType::Directory => {
                fs::create_dir_all(&path)?;
                if replaced == Some(false) && self.kind == Archive::Layer {
                    self.make_opaque(&path)?;
                }
            }
            EntryType::Link => return fs::hard_link(link_target(entry)?, &path),
            EntryType::Symlink => symlink(link_target(entry)?, &path)?,
            EntryType::Fifo => mknodat(CWD, &path, FileType::Fifo, Mode::RUSR, 0)?,
            // This keeps a sparse file's holes.
            _ => drop(entry.unpack(&path).map_err(|error| io::Error::new(error.kind(), error.kind().to_string()))?),
        }
        self.bytes += fs::symlink_metadata(&path)?.blocks().max(1) * 512;
        self.describe(path, entry)
    }

    /// Changing the owner clears the set-id bits and the capabilities, so those come after it.
    fn describe(&mut self, path: PathBuf, entry: &mut Entry) -> io::Result<()> {
        let header = entry.header().clone();
        let mut mode = header.mode()? & 0o7777;
        if self.kind == Archive::Layer {
            let id = |number: io::Result<u64>| u32::try_from(number.unwrap_or(0)).ok();
            match lchown(&path, id(header.uid()), id(header.gid())) {
                // This user namespace has no such id, so the file stays root's, and must not run as root.
                Err(error) if error.kind() == ErrorKind::InvalidInput => mode &= 0o1777,
                changed => changed?,
            }
        }
        if !header.entry_type().is_symlink() {
            fs::set_permissions(&path, Permissions::from_mode(mode))?;
        }
        for extension in entry.pax_extensions()?.into_iter().flatten().flatten() {
            if let Some(name) = extension.key().ok().and_then(|key| key.strip_prefix("SCHILY.xattr."))
                && is_kept(name)
            {
                // As in Docker, a file system that has no attributes does without.
                let _ = lsetxattr(&path, name, extension.value_bytes(), XattrFlags::empty());
            }
        }
        let time = header.mtime().unwrap_or(0);
        set_modified(&path, time)?;
        self.folder_times.extend(header.entry_type().is_dir().then_some((path, time)));
        Ok(())
    }

    /// A layer may delete a folder, and then put files there with no entry for the folder itself.
    fn create_over_deletion(&self, folder: &Path) -> io::Result<()> {
        let is_deletion = |path: &&Path| fs::symlink_metadata(path).is_ok_and(|it| it.file_type().is_char_device());
        if let Some(deleted) = folder.ancestors().find(is_deletion) {
            fs::remove_file(deleted)?;
            fs::create_dir(deleted)?;
            self.make_opaque(deleted)?;
        }
        fs::create_dir_all(folder)
    }

    fn make_opaque(&self, folder: &Path) -> io::Result<()> {
        Ok(lsetxattr(folder, self.opaque, b"y", XattrFlags::empty())?)
    }

    /// A deletion is only of what lower layers have.
    fn delete(&self, path: &Path) -> io::Result<()> {
        match fs::symlink_metadata(path) {
            Ok(own) if own.is_dir() => self.make_opaque(path),
            Ok(_) => Ok(()),
            Err(_) => Ok(mknodat(CWD, path, FileType::CharacterDevice, Mode::empty(), 0)?),
        }
    }
}

/// The overlay's own attributes would let a layer point at other files than it holds.
fn is_kept(attribute: &str) -> bool {
    attribute == "security.capability" || (attribute.starts_with("user.") && !attribute.starts_with("user.overlay."))
}

fn link_target(entry: &Entry) -> io::Result<PathBuf> {
    Ok(entry.link_name()?.ok_or_else(|| io::Error::other("a link has no target"))?.into_owned())
}

fn set_modified(path: &Path, seconds: u64) -> io::Result<()> {
    let time = Timespec { tv_sec: seconds.cast_signed(), tv_nsec: 0 };
    Ok(utimensat(CWD, path, &Timestamps { last_access: time, last_modification: time }, AtFlags::SYMLINK_NOFOLLOW)?)
}
