//! How backends reach the programs that the worker mounts into a sandbox.

use std::fs;
use std::io;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use evalq_core::plan::Programs;
use evalq_core::runtime::SYSTEM_CACHE;

use super::make_folder;

/// Root runs bubblewrap as a user who may be unable to reach the folder, as under `/root`. That user then gets a copy
/// of it in the system's cache, made of hard links where they are possible.
pub fn reachable_by_anyone(Programs { folder, digest }: &Programs) -> io::Result<PathBuf> {
    let folder = folder.canonicalize()?;
    if folder.ancestors().all(|path| path.metadata().is_ok_and(|about| about.permissions().mode() & 0o001 != 0)) {
        return Ok(folder);
    }
    let copy = Path::new(SYSTEM_CACHE).join(digest);
    if !copy.exists() {
        make_folder(SYSTEM_CACHE.as_ref())?;
        let lock = fs::File::create(copy.with_extension("lock"))?;
        lock.lock()?;
        if !copy.exists() {
            let partial = copy.with_extension("partial");
            let _ = fs::remove_dir_all(&partial);
            link_all(&folder, &partial)?;
            fs::rename(partial, &copy)?;
        }
    }
    Ok(copy)
}

/// A tar of the folder, which is still open for more.
pub fn archive<W: io::Write>(folder: &Path, out: W) -> io::Result<tar::Builder<W>> {
    let mut builder = tar::Builder::new(out);
    builder.follow_symlinks(false);
    builder.sparse(false);
    builder.mode(tar::HeaderMode::Deterministic);
    builder.append_dir_all("", folder).map(|()| builder)
}

fn link_all(from: &Path, to: &Path) -> io::Result<()> {
    let kind = fs::symlink_metadata(from)?.file_type();
    if kind.is_dir() {
        make_folder(to)?;
        fs::read_dir(from)?.try_for_each(|entry| entry.and_then(|it| link_all(&it.path(), &to.join(it.file_name()))))
    } else if kind.is_symlink() {
        symlink(fs::read_link(from)?, to)
    } else {
        fs::hard_link(from, to).or_else(|_| fs::copy(from, to).map(drop))
    }
}
