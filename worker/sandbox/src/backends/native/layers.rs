//! The cache of unpacked layers, which a user's processes share. Each is a folder named by the digest of its tar.
//!
//! A layer comes and goes by a rename, so it is whole or absent. One in use has a shared lock, and is never removed.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, ErrorKind, Read};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use evalq_guest::shim::Archive;
use sha2::{Digest, Sha256};

use super::shim::Shim;
use super::work::WorkFolder;
use crate::backends::blocking;
use crate::backends::image::lock_on_host;
use crate::error::SandboxError;

pub const TOO_LARGE: &str = "it is larger than `image_cache`";
const FILES: &str = "files";
/// Holds the bytes of disk that the layer takes.
const SIZE: &str = "size";
const GZIP: &[u8] = b"\x1f\x8b";
const ZSTD: &[u8] = b"\x28\xb5\x2f\xfd";

pub struct Layers {
    shim: Shim,
    folder: PathBuf,
    pub max_bytes: u64,
}

pub struct Layer {
    pub files: PathBuf,
    pub bytes: u64,
    _lock: File,
}

impl Layers {
    pub fn new(shim: Shim, max_bytes: u64) -> Self {
        Self { folder: shim.folder.join("layers"), shim, max_bytes }
    }

    fn place(&self, digest: &str) -> Result<PathBuf, SandboxError> {
        let hash = digest.strip_prefix("sha256:").filter(|hash| hash.len() == 64 && hex::decode(hash).is_ok());
        let hash = hash.ok_or_else(|| SandboxError::Refused(format!("{digest:.100?} is not the digest of a layer")))?;
        Ok(self.folder.join(format!("{hash}-{}", self.shim.id_map)))
    }

    pub fn find(&self, digest: &str) -> Result<Option<Layer>, SandboxError> {
        match hold(&self.place(digest)?) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            held => held.map(Some).map_err(|error| SandboxError::cannot("open a layer", error)),
        }
    }

    /// Unpacks the archive that `open` gives, which may be compressed, unless the layer is there.
    pub async fn find_or_add<R: Read + Send + 'static>(
        &self,
        digest: &str,
        open: impl Future<Output = Result<R, SandboxError>>,
    ) -> Result<Layer, SandboxError> {
        let place = self.place(digest)?;
        // By the start of its hash, so that the files are few.
        let _adding = lock_on_host(&self.shim.folder.join(format!("{digest:.9}.lock").replace(':', "-"))).await;
        if let Some(layer) = self.find(digest)? {
            return Ok(layer);
        }
        let (archive, shim, digest, room) = (open.await?, self.shim.clone(), digest.to_owned(), self.max_bytes);
        // All in one task, which goes on if the caller gives up. A sweep must not get at a layer that is then kept.
        blocking(move || {
            let archive = decompressed(archive).map_err(|error| SandboxError::cannot("read a layer", error))?;
            let (tar, work) = (Measured { archive, hash: Sha256::new(), room }, WorkFolder::new(&shim, "layer")?);
            let added = add(&shim, tar, &digest, &work.path.join("new"), &place);
            work.remove_now();
            added
        })
        .await
    }

    /// Removes the layers that were used longest ago, until the rest fit or all are in use.
    pub async fn trim(&self) -> Result<(), SandboxError> {
        let about = |place: PathBuf| Some((place.metadata().ok()?.modified().ok()?, size(&place).ok()?, place));
        let entries = fs::read_dir(&self.folder).into_iter().flatten().flatten();
        let mut layers = Vec::from_iter(entries.filter_map(|entry| about(entry.path())));
        layers.sort();
        let mut total: u64 = layers.iter().map(|(_, bytes, _)| bytes).sum();
        if total <= self.max_bytes {
            return Ok(());
        }
        let work = WorkFolder::new(&self.shim, "old")?;
        for (number, (_, bytes, place)) in layers.into_iter().enumerate() {
            if total > self.max_bytes
                && let Ok(lock) = File::open(&place)
                && lock.try_lock().is_ok()
                && is_at(&lock, &place)
                && fs::rename(&place, work.path.join(number.to_string())).is_ok()
            {
                total -= bytes;
            }
        }
        work.remove().await;
        Ok(())
    }
}

fn size(place: &Path) -> io::Result<u64> {
    fs::read_to_string(place.join(SIZE))?.parse().map_err(io::Error::other)
}

/// A layer may be moved out between its opening and its locking.
fn is_at(lock: &File, place: &Path) -> bool {
    lock.metadata().is_ok_and(|held| place.metadata().is_ok_and(|there| there.ino() == held.ino()))
}

fn hold(place: &Path) -> io::Result<Layer> {
    let lock = File::open(place)?;
    lock.lock_shared()?;
    if !is_at(&lock, place) {
        return Err(ErrorKind::NotFound.into());
    }
    lock.set_modified(SystemTime::now())?;
    Ok(Layer { files: place.join(FILES), bytes: size(place)?, _lock: lock })
}

fn add(
    shim: &Shim,
    mut tar: Measured<impl Read>,
    digest: &str,
    new: &Path,
    place: &Path,
) -> Result<Layer, SandboxError> {
    let bytes = shim.unpack(&mut tar, &new.join(FILES), Archive::Layer).map_err(|error| match error {
        SandboxError::Refused(why) => SandboxError::Refused(format!("the layer {digest} cannot be unpacked: {why}")),
        other => other,
    })?;
    // Other images take this layer by its digest alone.
    if digest != format!("sha256:{}", hex::encode(tar.hash.finalize())) {
        return Err(SandboxError::Refused(format!("the layer {digest} does not match its digest")));
    }
    let publish = || {
        fs::write(new.join(SIZE), bytes.to_string())?;
        let layer = hold(new)?;
        // Or a power cut could leave the layer with empty files.
        #[cfg(target_os = "linux")]
        rustix::fs::syncfs(File::open(new)?)?;
        place.parent().map_or(Ok(()), fs::create_dir_all)?;
        match fs::rename(new, place) {
            Ok(()) => Ok(Layer { files: place.join(FILES), ..layer }),
            Err(error) if error.kind() == ErrorKind::DirectoryNotEmpty => hold(place),
            Err(error) => Err(error),
        }
    };
    publish().map_err(|error| SandboxError::cannot("keep a layer", error))
}

/// By its first bytes, since neither a registry's media type nor `docker save` can be relied on to say.
fn decompressed(archive: impl Read + Send + 'static) -> io::Result<Box<dyn Read + Send>> {
    let mut archive = BufReader::with_capacity(1 << 16, archive);
    let mut start = Vec::new();
    archive.by_ref().take(ZSTD.len() as u64).read_to_end(&mut start)?;
    let (is_gzip, is_zstd) = (start.starts_with(GZIP), start == ZSTD);
    let whole: Box<dyn BufRead + Send> = Box::new(io::Cursor::new(start).chain(archive));
    Ok(match (is_gzip, is_zstd) {
        (true, _) => Box::new(flate2::bufread::MultiGzDecoder::new(whole)),
        (_, true) => Box::new(zstd::Decoder::with_buffer(whole)?),
        _ => whole,
    })
}

/// Hashes what is read, and fails once that is too much.
struct Measured<R> {
    archive: R,
    hash: Sha256,
    room: u64,
}

impl<R: Read> Read for Measured<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.archive.read(buffer)?;
        self.hash.update(&buffer[..length]);
        let too_large = || io::Error::new(ErrorKind::FileTooLarge, TOO_LARGE);
        self.room = self.room.checked_sub(length as u64).ok_or_else(too_large)?;
        Ok(length)
    }
}
