//! Where the bytes of a chunk are: in the database, in the embedded engine's folder, or at `blob_url`.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use tokio::sync::{Mutex, MutexGuard, Semaphore};

use crate::objects::{Folder, ObjectError, Objects};
use crate::store::{Result, Store};

/// A file of its own costs more than a row, up to this size.
const SMALLEST_FILE: usize = 16 << 10;
/// In one process. It bounds the memory of storing, however many trials do it.
const BATCHES_AT_ONCE: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::AsRefStr, strum::EnumString)]
#[strum(serialize_all = "lowercase")]
pub enum Place {
    /// It is a list of other chunks, and has no bytes.
    Links,
    Database,
    Folder,
    Url,
}

#[derive(Clone)]
pub struct Places {
    folder: Option<Arc<Folder>>,
    url: Option<Arc<dyn Objects>>,
    /// `url` was seen to hold this database's objects.
    is_confirmed: Arc<AtomicBool>,
    pub batches: Arc<Semaphore>,
    /// One for each first byte of a hash.
    locks: Arc<[Mutex<()>]>,
}

impl Places {
    pub fn new(folder: Option<PathBuf>) -> Self {
        let (folder, batches) = (folder.map(Folder).map(Arc::new), Arc::new(Semaphore::new(BATCHES_AT_ONCE)));
        let locks = (0..=u8::MAX).map(|_| Mutex::default()).collect();
        Self { folder, url: None, is_confirmed: Arc::default(), batches, locks }
    }

    /// Trials that make the same files tend to store them at the same time. Under this lock only the first does.
    pub async fn lock_for(&self, hash: &str) -> MutexGuard<'_, ()> {
        self.locks[usize::from_str_radix(&hash[..2], 16).unwrap_or(0)].lock().await
    }

    /// For a new chunk of this size, compressed.
    pub fn choose(&self, size: usize) -> Place {
        match self {
            Self { url: Some(_), .. } => Place::Url,
            Self { folder: Some(_), .. } if size >= SMALLEST_FILE => Place::Folder,
            _ => Place::Database,
        }
    }

    pub fn objects(&self, place: Place) -> Result<&dyn Objects, ObjectError> {
        match (place, &self.folder, &self.url) {
            (Place::Folder, Some(folder), _) => Ok(&**folder),
            (Place::Url, _, Some(url)) => Ok(&**url),
            _ => Err(ObjectError::Refused("this database has files in one, and `blob_url` is not set".into())),
        }
    }
}

impl Store {
    /// New chunks go there. Those that are stored already stay where they are.
    #[must_use]
    pub fn with_objects(mut self, objects: Option<Arc<dyn Objects>>) -> Self {
        (self.places.url, self.places.is_confirmed) = (objects, Arc::default());
        self
    }

    /// Refuses a `blob_url`, or the lack of one, that does not lead to the objects which the database knows. Other
    /// processes could not read what was written there.
    pub async fn confirm_objects(&self) -> Result<()> {
        if self.places.is_confirmed.load(Ordering::Relaxed) {
            return Ok(());
        }
        let some = async || {
            let rows = self.query("SELECT object FROM chunks WHERE place = 'url' LIMIT 8").fetch_all(&self.reader);
            rows.await?.iter().map(|row| row.text(0)).collect::<Result<Vec<_>>>()
        };
        let known = some().await?;
        for object in &known {
            if self.places.objects(Place::Url)?.get(object).await?.is_some() {
                self.places.is_confirmed.store(true, Ordering::Relaxed);
                return Ok(());
            }
        }
        // They may just have been collected.
        if known.is_empty() || some().await? != known {
            return Ok(());
        }
        Err(ObjectError::Refused("`blob_url` names another store than the one with this database's files".into())
            .into())
    }

    /// No two uploads get the same, so deleting an object can never hit a later copy of its chunk. Databases may share
    /// a bucket, each under its own id.
    pub(super) fn new_object_name(&self, hash: &str) -> String {
        format!("{}/{}/{hash}-{:016x}", self.deployment, &hash[..2], rand::random::<u64>())
    }
}
