//! A sandbox's volumes, and its agent's programs. Each is an `emptyDir` that a guest in an init container fills.

use std::collections::{BTreeSet, HashMap};
use std::io::{self, BufWriter};
use std::path::{Path, PathBuf};

use evalq_core::files::AssetKind;
use evalq_core::plan::{Programs, VolumeContent};
use evalq_guest::pod::{PodSetup, Seed};
use evalq_guest::protocol::{Request, Setup};
use serde_json::{Value, json};
use tempfile::{NamedTempFile, TempPath};

use super::images::Reference;
use super::manifest::Manifest;
use super::pod::Pod;
use crate::backends::container::{Connection, ContainerPlan, VolumeIdentity};
use crate::backends::{blocking, programs};
use crate::error::SandboxError;
use crate::guest::Guest;
use crate::guest::archive::Content;

/// Where an init container has the volumes that it fills.
const FOLDER: &str = "/dev/.evalq-volumes";
/// The name in its volume of a single file.
const FILE: &str = "file";
/// The volume with the agent's programs.
const AGENT: &str = "agent";

enum Source {
    Image(Seed),
    Asset(VolumeContent),
    Programs(PathBuf),
}

/// Fills the volumes of one container.
pub struct Filler {
    pub container: String,
    volumes: Vec<(String, Source)>,
}

#[derive(Default)]
pub struct Volumes {
    names: HashMap<VolumeIdentity, String>,
    /// In the order in which they run.
    pub fillers: Vec<Filler>,
}

impl Volumes {
    /// Adds what a container needs to the pod, and gives its mounts.
    pub fn add(&mut self, pod: &mut Manifest, plan: &ContainerPlan, image: &Reference) -> Vec<Value> {
        let (mut mounts, mut volumes) = (Vec::new(), Vec::new());
        for (target, volume) in &plan.volumes {
            let next = format!("volume-{}", self.names.len());
            let name = self.names.entry(plan.volume_identity(target, volume)).or_insert(next.clone()).clone();
            let is_new = name == next;
            if is_new {
                pod.add_volume(&name, None);
            }
            let file = volume.content.as_ref().filter(|content| content.kind != AssetKind::Folder).map(|_| FILE);
            mounts.push(json!({"name": name, "mountPath": target, "readOnly": volume.read_only, "subPath": file}));
            let source = match &volume.content {
                Some(content) if is_new => Source::Asset(content.clone()),
                Some(_) => continue,
                None => Source::Image(Seed { place: target.into(), volume: place(&name).into(), is_new }),
            };
            volumes.push((name, source));
        }
        if let Some(programs) = &plan.programs {
            pod.add_volume(AGENT, None);
            volumes.push((AGENT.into(), Source::Programs(programs.folder.clone())));
            mounts.push(json!({"name": AGENT, "mountPath": Programs::FOLDER, "readOnly": true}));
        }
        if !volumes.is_empty() {
            let container = format!("fill-{}", self.fillers.len());
            let names = BTreeSet::from_iter(volumes.iter().map(|(name, _)| name));
            let places = names.into_iter().map(|name| json!({"name": name, "mountPath": place(name)}));
            pod.add_init_guest(&container, image, Connection::None, places.collect());
            self.fillers.push(Filler { container, volumes });
        }
        mounts
    }
}

impl Filler {
    /// Its container must be running, and ends with this.
    pub async fn fill(self, pod: &Pod) -> Result<(), SandboxError> {
        let seeds = self.volumes.iter().filter_map(|(_, source)| match source {
            Source::Image(seed) => Some(seed.clone()),
            _ => None,
        });
        let in_pod = Some(PodSetup { seeds: seeds.collect(), ..PodSetup::default() });
        let setup = Setup { workdir: "/".into(), user: "0:0".into(), pod: in_pod, ..Setup::default() };
        let guest = Guest::start(pod.connect(&self.container, &self.container).await?, setup, 1.0).await?;
        let put = async |path: PathBuf, content: Content| {
            guest.unpack(Request::Unpack(None, None), SandboxError::Refused, move |out| content.write(&path, out)).await
        };
        for (name, source) in self.volumes {
            match source {
                Source::Image(_) => {}
                Source::Asset(VolumeContent { file, kind: AssetKind::Folder }) => {
                    put(place(&name), Content::Folder(file)).await?
                }
                Source::Asset(VolumeContent { file, kind: AssetKind::File { executable } }) => {
                    put(place(&name).join(FILE), Content::File { path: file, executable }).await?;
                }
                Source::Programs(folder) => {
                    let tar = blocking(move || {
                        tar_of(&folder).map_err(|error| SandboxError::cannot("pack the agent", error))
                    })
                    .await?;
                    put(place(&name), Content::Folder(tar.to_path_buf())).await?;
                }
            }
        }
        Ok(())
    }
}

fn place(volume: &str) -> PathBuf {
    Path::new(FOLDER).join(volume)
}

fn tar_of(folder: &Path) -> io::Result<TempPath> {
    let builder = programs::archive(folder, BufWriter::new(NamedTempFile::with_prefix("evalq-agent-")?))?;
    Ok(builder.into_inner()?.into_inner()?.into_temp_path())
}
