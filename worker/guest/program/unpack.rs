//! Brings files in: applies an archive, or only the paths that a clean scorer carries over.

use std::collections::HashSet;
use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind, Read};
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt, fchown, lchown, symlink};
use std::path::{Path, PathBuf};

use evalq_guest::archive::{Entry, Kind, Record};
use evalq_guest::protocol::MAX_REQUEST;
use evalq_guest::wire::{WirePath, read_frame};

use crate::carry::Carry;
use crate::folder::{Folder, about, open_regular, remove};
use crate::sandbox::{Missing, Sandbox, split};
use crate::sys;

pub fn unpack(
    sandbox: &Sandbox,
    mut input: impl Read,
    only: Option<Vec<WirePath>>,
    user: Option<&str>,
) -> io::Result<()> {
    let user = sandbox.user_named(user).map_err(|why| io::Error::new(ErrorKind::InvalidInput, why))?;
    let mut writer = Writer { sandbox, usual_owner: (user.uid, user.gid), parent: None, folder_times: Vec::new() };
    let mut carry = only.map(|paths| Carry::new(sandbox, &paths));
    let mut record = read_frame(&mut input, MAX_REQUEST)?;
    while let Record::Entry(entry) = record {
        let entry = match &mut carry {
            Some(carry) => carry.select(entry)?,
            None => Some(entry),
        };
        let file = entry.as_ref().map(|entry| writer.create_unless_too_long(entry)).transpose()?;
        let target = entry.as_ref().zip(file.flatten());
        record = loop {
            match (read_frame(&mut input, MAX_REQUEST)?, &target) {
                (Record::Part(offset, bytes), Some((entry, file))) => {
                    file.write_all_at(&bytes, offset).map_err(about(&entry.path))?;
                }
                (Record::Part(..), None) => {}
                (next, _) => break next,
            }
        };
        if let Some((entry, file)) = target {
            writer.close(entry, file).map_err(about(&entry.path))?;
        }
    }
    carry.map(Carry::finish).transpose()?;
    // Filling a folder changes its time, so these come last.
    for (path, modified) in std::mem::take(&mut writer.folder_times) {
        sys::set_modified(&writer.place(&path)?, modified).map_err(about(&path))?;
    }
    Ok(())
}

struct Writer<'a> {
    sandbox: &'a Sandbox,
    usual_owner: (u32, u32),
    /// The last entry's folder, which is usually the next one's too.
    parent: Option<(PathBuf, Folder)>,
    folder_times: Vec<(WirePath, sys::Time)>,
}

impl Writer<'_> {
    /// A way to `path` that holds until the next call.
    fn place(&mut self, path: &Path) -> io::Result<PathBuf> {
        let (parent, name) = split(path);
        let open = match self.parent.take().filter(|(last, _)| last == parent) {
            Some(open) => open,
            None => (parent.into(), self.sandbox.resolve(parent, Missing::Create)?.0),
        };
        Ok(self.parent.insert(open).1.at(name))
    }

    /// Changing the owner clears the set-id bits, so the mode comes second.
    fn set_owner_and_mode(&self, entry: &Entry, file: &File) -> io::Result<()> {
        let (uid, gid) = entry.owner.unwrap_or(self.usual_owner);
        // On FUSE each change is a round trip, and most files need neither.
        let now = file.metadata()?;
        let is_foreign = (now.uid(), now.gid()) != (uid, gid);
        if is_foreign {
            fchown(file, Some(uid), Some(gid))?;
        }
        if is_foreign || now.mode() & 0o7777 != entry.mode {
            file.set_permissions(Permissions::from_mode(entry.mode))?;
        }
        Ok(())
    }

    /// On fuse-overlayfs, moving a folder can make paths that are too long to create. Only a snapshot has such ones, and
    /// only its entries have an owner.
    fn create_unless_too_long(&mut self, entry: &Entry) -> io::Result<Option<File>> {
        match self.create(entry) {
            Err(error) if error.kind() == ErrorKind::InvalidFilename && entry.owner.is_some() => Ok(None),
            created => created.map_err(about(&entry.path)),
        }
    }

    /// Gives back a file that still needs its content.
    fn create(&mut self, entry: &Entry) -> io::Result<Option<File>> {
        let at = self.place(&entry.path)?;
        match &entry.kind {
            Kind::File(..) => return create_file(&at).map(Some),
            Kind::Folder(names) => {
                self.set_owner_and_mode(entry, &create_folder(&at, names)?.0)?;
                self.folder_times.push((entry.path.clone(), entry.modified));
                return Ok(None);
            }
            Kind::AnyFolder => return self.sandbox.resolve(&entry.path, Missing::Create).map(|_| None),
            Kind::HardLink(original) => {
                let (parent, name) = split(original);
                let (folder, _) = self.sandbox.resolve(parent, Missing::Fail)?;
                remove(&at)?;
                if fs::hard_link(folder.at(name), &at).is_err() {
                    let (mut original, mut copy) =
                        (open_regular(&folder.at(name), File::options().read(true))?, create_file(&at)?);
                    io::copy(&mut original, &mut copy)?;
                    self.set_owner_and_mode(entry, &copy)?;
                }
            }
            Kind::Symlink(target) => {
                remove(&at)?;
                symlink(&target.0, &at)?;
                let (uid, gid) = entry.owner.unwrap_or(self.usual_owner);
                lchown(&at, Some(uid), Some(gid))?;
            }
            Kind::Fifo => {
                remove(&at)?;
                self.set_owner_and_mode(entry, &sys::make_fifo(&at)?)?;
            }
        }
        sys::set_modified(&at, entry.modified).map(|()| None)
    }

    fn close(&mut self, entry: &Entry, file: File) -> io::Result<()> {
        if let Kind::File(size, _) = entry.kind
            && file.metadata()?.len() != size
        {
            file.set_len(size)?;
        }
        self.set_owner_and_mode(entry, &file)?;
        // FUSE writes on close, which would change the time again.
        drop(file);
        sys::set_modified(&self.place(&entry.path)?, entry.modified)
    }
}

fn create_file(at: &Path) -> io::Result<File> {
    File::create_new(at).or_else(|_| match remove(at) {
        // Docker mounts /etc/hosts and its like, so they can only be rewritten.
        Err(error) if error.kind() == ErrorKind::ResourceBusy => {
            open_regular(at, File::options().write(true).truncate(true))
        }
        removed => removed.and_then(|()| File::create_new(at)),
    })
}

/// Leaves a real folder that holds nothing but `names`.
fn create_folder(at: &Path, names: &[WirePath]) -> io::Result<Folder> {
    let Ok(folder) = Folder::open(at) else {
        remove(at)?;
        fs::create_dir(at)?;
        return Folder::open(at);
    };
    let keep: HashSet<_> = names.iter().map(|name| &name.0).collect();
    for name in folder.names()?.iter().filter(|name| !keep.contains(name)) {
        match remove(&folder.at(name)) {
            // A mount point has to stay.
            Err(error) if error.kind() == ErrorKind::ResourceBusy => {}
            other => other?,
        }
    }
    Ok(folder)
}
