//! Finds an image in the cache, else in the local Docker, else in its registry.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::Read;
use std::path::PathBuf;
use std::sync::{Arc, Weak};

use evalq_core::plan::Size;
use evalq_core::policy::Policy;
use futures::{StreamExt, TryStreamExt, stream};
use indexmap::IndexMap;
use parking_lot::Mutex;
use tokio::sync::{OnceCell, Semaphore};

use super::layers::{Layer, Layers, TOO_LARGE};
use super::shim::{Shim, folder_hash, write_whole};
use super::work::{self, WorkFolder};
use crate::backends::docker::Docker;
use crate::backends::image::{Fetches, Image, check_has_registry, check_name, is_fixed, missing};
use crate::backends::registry::Remote;
use crate::error::SandboxError;

const DEFAULT_CACHE: Size = Size(50 << 30);
/// Docker takes 125.
const MAX_LAYERS: usize = 256;
const LAYERS_AT_ONCE: usize = 4;
/// Each holds a whole image on disk once more.
const EXPORTS_AT_ONCE: usize = 2;

pub struct Images {
    shim: Shim,
    layers: Layers,
    policy: Policy,
    docker: Arc<Docker>,
    fetches: Fetches,
    exports: Semaphore,
    /// By id. Sandboxes of one image share its locks.
    in_use: Mutex<HashMap<String, Weak<Unpacked>>>,
}

/// Its layers stay in the cache for as long as it lives.
pub struct Unpacked {
    pub image: Arc<Image>,
    layers: Arc<Vec<Layer>>,
}

impl Unpacked {
    /// The top one first.
    pub fn folders(&self) -> Vec<PathBuf> {
        self.layers.iter().map(|layer| layer.files.clone()).collect()
    }
}

/// Each digest with its index, the top one first. The overlay takes no layer twice, and the upper one hides the lower.
fn distinct_layers(image: &Image) -> Vec<(String, usize)> {
    IndexMap::<_, _>::from_iter(image.layers.iter().cloned().zip(0..image.layers.len()).rev()).into_iter().collect()
}

impl Images {
    pub fn new(shim: Shim, cache: Option<Size>, policy: Policy, docker: Arc<Docker>) -> Self {
        let (layers, exports) = (Layers::new(shim.clone(), cache.unwrap_or(DEFAULT_CACHE).0), EXPORTS_AT_ONCE);
        let (fetches, in_use) = Default::default();
        Self { shim, layers, policy, docker, fetches, exports: Semaphore::new(exports), in_use }
    }

    pub async fn get(&self, name: &str) -> Result<Arc<Unpacked>, SandboxError> {
        check_name(name)?;
        let fetch = async {
            // An evalq that was stopped while it fetched has left as much as this will take.
            work::sweep(&self.shim.folder, async { Ok(self.shim.clone()) }).await?;
            let fetched = self.fetch(name).await;
            self.layers.trim().await.and(fetched)
        };
        self.fetches.find_or(&self.record(name).to_string_lossy(), || self.find(name), Box::pin(fetch)).await
    }

    /// The file that says what a name means. A tag has one only if it was pulled here.
    fn record(&self, name: &str) -> PathBuf {
        self.shim.folder.join("images").join(folder_hash(name.as_bytes()))
    }

    fn write_record(&self, name: &str, image: &Image) -> Result<(), SandboxError> {
        let text = serde_json::to_vec(image).map_err(std::io::Error::from);
        text.and_then(|text| write_whole(&self.record(name), &text, 0o644))
            .map_err(|error| SandboxError::cannot("note an image", error))
    }

    async fn find(&self, name: &str) -> Result<Option<Arc<Unpacked>>, SandboxError> {
        let recorded = fs::read(self.record(name)).ok().and_then(|text| serde_json::from_slice(&text).ok());
        let image = match recorded.map(Arc::<Image>::new) {
            Some(image) if is_fixed(name) => Some(image),
            recorded => self.docker.find_if_running(name).await?.or(recorded),
        };
        let Some(image) = image else { return Ok(None) };
        let shared = self.in_use.lock().get(&image.id).and_then(Weak::upgrade).map(|it| it.layers.clone());
        let layers = match shared.filter(|layers| layers.iter().all(|layer| layer.files.exists())) {
            Some(layers) => Some(layers),
            None => {
                let found = distinct_layers(&image).into_iter().map(|(digest, _)| self.layers.find(&digest));
                found.collect::<Result<Option<Vec<_>>, _>>()?.map(Arc::new)
            }
        };
        layers.map(|layers| self.keep(name, image, layers)).transpose()
    }

    fn keep(&self, name: &str, image: Arc<Image>, layers: Arc<Vec<Layer>>) -> Result<Arc<Unpacked>, SandboxError> {
        if layers.is_empty() {
            return Err(SandboxError::Refused(format!("the image {name} has no files")));
        }
        // A run goes on with the pinned name, even if Docker stops.
        let pinned = image.pinned_name(name);
        if !self.record(&pinned).exists() {
            self.write_record(&pinned, &image)?;
        }
        let (unpacked, mut in_use) = (Arc::new(Unpacked { image, layers }), self.in_use.lock());
        in_use.retain(|_, other| other.strong_count() > 0);
        in_use.insert(unpacked.image.id.clone(), Arc::downgrade(&unpacked));
        Ok(unpacked)
    }

    async fn fetch(&self, name: &str) -> Result<Arc<Unpacked>, SandboxError> {
        if let Some(image) = self.docker.find_if_running(name).await? {
            return self.import(name, image).await;
        }
        check_has_registry(name)?;
        self.policy.may_pull(name).map_err(|why| missing(name, &why))?;
        let error = match Remote::find(name).await {
            Ok((remote, image)) => {
                tracing::info!("pulling {name}");
                match self.unpack(name, Arc::new(image), |index| remote.layer(index)).await {
                    Ok(unpacked) => return self.write_record(name, &unpacked.image).map(|()| unpacked),
                    Err(error @ SandboxError::Refused(_)) => return Err(error),
                    Err(error) => error,
                }
            }
            Err(error) => error,
        };
        if !self.docker.has_answered() {
            return Err(error);
        }
        // Its daemon may know a mirror, a proxy or a certificate.
        self.import(name, self.docker.image(name).await.map_err(|_| error)?).await
    }

    async fn import(&self, name: &str, image: Arc<Image>) -> Result<Arc<Unpacked>, SandboxError> {
        let _permit = self.exports.acquire().await;
        let (work, saved) = (WorkFolder::new(&self.shim, "export")?, OnceCell::new());
        // Docker gives out only whole images, so it is not asked unless a layer is still missing.
        let save = || {
            tracing::info!("copying {name} from Docker");
            self.docker.save(&image, &work.path)
        };
        let open = async |index: usize| {
            let archives = saved.get_or_try_init(save).await?;
            File::open(&archives[index]).map_err(|error| SandboxError::cannot("read what Docker saved", error))
        };
        let unpacked = self.unpack(name, image.clone(), open).await;
        work.remove().await;
        unpacked
    }

    async fn unpack<R: Read + Send + 'static, Opened: Future<Output = Result<R, SandboxError>>>(
        &self,
        name: &str,
        image: Arc<Image>,
        open: impl Fn(usize) -> Opened,
    ) -> Result<Arc<Unpacked>, SandboxError> {
        let refused = |why: String| SandboxError::Refused(format!("the image {name} cannot be used: {why}"));
        if image.layers.len() > MAX_LAYERS {
            return Err(refused(format!("it has more than {MAX_LAYERS} layers")));
        }
        let too_large = || refused(format!("{TOO_LARGE}, {} MiB", self.layers.max_bytes >> 20));
        if image.bytes.is_some_and(|bytes| bytes > self.layers.max_bytes) {
            return Err(too_large());
        }
        let adds = distinct_layers(&image).into_iter().map(|(digest, index)| {
            let archive = open(index);
            async move { self.layers.find_or_add(&digest, archive).await }
        });
        let (mut added, mut layers) = (stream::iter(Vec::from_iter(adds)).buffered(LAYERS_AT_ONCE), Vec::new());
        let named = |error| {
            if let SandboxError::Refused(why) = error {
                refused(why)
            } else {
                SandboxError::cannot(&format!("keep {name} in {}", self.shim.folder.display()), error)
            }
        };
        while let Some(layer) = added.try_next().await.map_err(named)? {
            layers.push(layer);
            if layers.iter().map(|layer| layer.bytes).sum::<u64>() > self.layers.max_bytes {
                return Err(too_large());
            }
        }
        self.keep(name, image, Arc::new(layers))
    }
}
