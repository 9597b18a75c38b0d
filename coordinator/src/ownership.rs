//! Which process works on an embedded run. It holds a file lock, which the kernel frees the moment it dies, so a
//! killed run needs no lease to run out.

use std::fs::{self, File, TryLockError};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use evalq_core::trial::RunId;

#[derive(Clone)]
pub struct Owners {
    folder: PathBuf,
}

pub struct Ownership {
    pub run: RunId,
    path: PathBuf,
    _lock: File,
}

impl Owners {
    pub fn in_folder(folder: PathBuf) -> Self {
        Self { folder }
    }

    /// `None` if another process has the run, or is looking at its lock this instant.
    pub fn take(&self, run: &RunId) -> io::Result<Option<Ownership>> {
        fs::create_dir_all(&self.folder)?;
        let path = self.folder.join(&run.0);
        let lock = File::create(&path)?;
        match lock.try_lock() {
            // The last owner removed the file after it was opened here, so nobody else would see this lock.
            Ok(()) if lock.metadata()?.nlink() == 0 => self.take(run),
            Ok(()) => Ok(Some(Ownership { run: run.clone(), path, _lock: lock })),
            Err(TryLockError::WouldBlock) => Ok(None),
            Err(TryLockError::Error(error)) => Err(error),
        }
    }

    pub fn is_owned(&self, run: &RunId) -> bool {
        File::open(self.folder.join(&run.0)).is_ok_and(|lock| lock.try_lock_shared().is_err())
    }
}

impl Drop for Ownership {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_run_that_changes_hands_always_shows_its_owner() {
        let folder = tempfile::tempdir().unwrap();
        let (owners, run) = (Owners::in_folder(folder.path().into()), RunId::random());
        let compete = || {
            for _ in 0..5000 {
                let ownership = owners.take(&run).unwrap();
                assert!(ownership.is_none() || owners.is_owned(&run));
            }
        };
        std::thread::scope(|scope| [(); 4].map(|()| scope.spawn(compete)).map(|thread| thread.join().unwrap()));
    }
}
