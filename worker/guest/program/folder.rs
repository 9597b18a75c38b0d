//! An open folder. Paths that go through it cannot be redirected by a background process that swaps a parent for a link.

use std::fs::{self, File, OpenOptions};
use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use libc::{O_DIRECTORY, O_NOFOLLOW, O_NONBLOCK};

pub struct Folder(pub File);

impl Folder {
    /// Fails if the last part of `path` is a link.
    pub fn open(path: &Path) -> io::Result<Self> {
        OpenOptions::new().read(true).custom_flags(O_DIRECTORY | O_NOFOLLOW).open(path).map(Self)
    }

    /// A short path to a name in this very folder, wherever the folder is by now.
    pub fn at(&self, name: impl AsRef<Path>) -> PathBuf {
        Path::new(&format!("/proc/self/fd/{}", self.0.as_raw_fd())).join(name)
    }

    pub fn names(&self) -> io::Result<Vec<PathBuf>> {
        fs::read_dir(self.at("."))?.map(|entry| Ok(entry?.file_name().into())).collect()
    }
}

/// Opens a regular file: never a link's target, and never a FIFO, which could block for ever.
pub fn open_regular(path: &Path, options: &mut OpenOptions) -> io::Result<File> {
    let file = options.custom_flags(O_NOFOLLOW | O_NONBLOCK).open(path)?;
    if file.metadata()?.is_file() { Ok(file) } else { Err(ErrorKind::NotFound.into()) }
}

/// Removes whatever is at `path`, if anything.
pub fn remove(path: &Path) -> io::Result<()> {
    match fs::remove_file(path) {
        Err(error) if error.kind() == ErrorKind::IsADirectory => fs::remove_dir_all(path).map_err(|error| {
            // The folder itself is writable, so something read-only is mounted inside it.
            if error.kind() == ErrorKind::ReadOnlyFilesystem { ErrorKind::ResourceBusy.into() } else { error }
        }),
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        other => other,
    }
}

/// Names the path in an error.
pub fn about(path: &Path) -> impl Fn(io::Error) -> io::Error {
    move |error| io::Error::new(error.kind(), format!("{:.200}: {error}", path.to_string_lossy()))
}
