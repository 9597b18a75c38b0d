//! A trial's files against those that the eval put into its sandbox. What the image held is not known here.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use evalq_backends::store::{Owner, RunRow};
use evalq_core::blocking::blocking;
use evalq_core::checkpoint::Files;
use evalq_core::files::{AssetKind, FileKind, asset_name};
use evalq_core::plan::{FileSource, SandboxKind};
use evalq_core::sample::TaskState;
use evalq_core::saved_sandbox::SavedSandbox;
use evalq_core::trial::TrialNumber;
use evalq_evalfile::template::{Context, Templates};
use sha2::{Digest, Sha256};

use super::StoredFiles;
use super::archive::Archive;
use super::index::Action;
use crate::Coordinator;
use crate::error::Result;

const LARGEST_TEXT: u64 = 256 << 10;
/// Of the texts that are held, for the eval's files and for the trial's.
const MOST_BYTES: [usize; 2] = [64 << 20, 4 << 20];
const USUAL_WORKDIR: &str = "/workspace";

#[derive(Clone, PartialEq)]
pub struct Content {
    pub size: u64,
    digest: [u8; 32],
    /// Unless it is large, or is not text.
    pub text: Option<String>,
}

/// With neither content, it is a link or was left out.
#[derive(Default)]
pub struct Change {
    pub before: Option<Content>,
    pub after: Option<Content>,
    pub remark: Option<String>,
}

pub struct Changes {
    pub by_path: BTreeMap<PathBuf, Change>,
    /// How many of the eval's files are as they were.
    pub unchanged: usize,
    pub missing: Vec<String>,
}

/// `room` is how many bytes of text may still be kept.
fn read(mut from: impl Read, size: u64, room: &mut usize) -> io::Result<Content> {
    let (mut hasher, mut kept, mut buffer) = (Sha256::new(), Vec::new(), vec![0; 1 << 16]);
    let keeps = size <= LARGEST_TEXT.min(*room as u64);
    while let length @ 1.. = from.read(&mut buffer)? {
        hasher.update(&buffer[..length]);
        kept.extend(buffer[..length].iter().filter(|_| keeps));
    }
    let text = String::from_utf8(kept).ok().filter(|text| keeps && !text.contains('\0'));
    *room -= text.as_ref().map_or(0, String::len).min(*room);
    Ok(Content { size, digest: hasher.finalize().into(), text })
}

impl Coordinator {
    pub(crate) async fn changes(&self, run: &RunRow, trial: TrialNumber) -> Result<Changes> {
        let (stored, saved) = tokio::try_join!(self.files(run, trial), self.saved_sandbox(run, trial))?;
        let context = Context::new(&TaskState::new(saved.sample.clone(), saved.epoch, saved.params.clone()));
        let (templates, mut by_path, mut room) = (Templates::default(), BTreeMap::new(), MOST_BYTES[0]);
        for (destination, source) in saved.spec.files.iter().filter(|_| matches!(saved.files, Files::Saved { .. })) {
            let (FileSource::Text(template) | FileSource::Path { path: template }) = source;
            let Ok(text) = templates.render(template, &context) else { continue };
            let Some(place) = stored.place_of(destination, &saved) else { continue };
            let FileSource::Path { .. } = source else {
                by_path.insert(place, read(text.as_bytes(), text.len() as u64, &mut room)?);
                continue;
            };
            let Some(asset) = saved.assets.get(&asset_name(&text)).cloned() else { continue };
            let file = self.store.get_blob(&run.id, Owner::Eval, &asset.blob).await?;
            let is_folder =
                stored.index.files.iter().any(|it| it.kind == FileKind::Folder && Path::new(&it.path) == place);
            let read_all = move || {
                let (file, mut found) = (File::open(&file)?, Vec::new());
                if asset.kind != AssetKind::Folder {
                    let place =
                        if is_folder { place.join(Path::new(&text).file_name().unwrap_or_default()) } else { place };
                    return io::Result::Ok((vec![(place, read(file, asset.blob.size, &mut room)?)], room));
                }
                for member in tar::Archive::new(io::BufReader::new(file)).entries()? {
                    let member = member?;
                    let (path, size) = (place.join(member.path()?).components().collect(), member.size());
                    if member.header().entry_type().is_file() {
                        found.push((path, read(member, size, &mut room)?));
                    }
                }
                Ok((found, room))
            };
            let (found, left) = blocking(read_all).await?;
            by_path.extend(found);
            room = left;
        }
        Ok(blocking(move || stored.against(by_path)).await?)
    }
}

impl StoredFiles {
    /// Where one of the eval's `files` went. An image's own working folder shows only in the paths that were saved.
    fn place_of(&self, destination: &str, saved: &SavedSandbox) -> Option<PathBuf> {
        let usual =
            (saved.spec.kind() == SandboxKind::NoImage || destination.starts_with('/')).then_some(USUAL_WORKDIR);
        if let Some(workdir) = saved.spec.workdir.as_deref().filter(|it| it.starts_with('/')).or(usual) {
            return Some(Path::new(workdir).join(destination).components().collect());
        }
        let (name, paths) = (asset_name(destination), self.index.files.iter().map(|file| Path::new(&file.path)));
        paths.filter(|path| path.ends_with(&name)).min_by_key(|path| path.components().count()).map(Path::to_owned)
    }

    fn against(self, originals: BTreeMap<PathBuf, Content>) -> io::Result<Changes> {
        let changes = originals.into_iter().map(|(path, it)| (path, Change { before: Some(it), ..Change::default() }));
        let (mut by_path, mut unchanged, mut room) = (BTreeMap::from_iter(changes), 0, MOST_BYTES[1]);
        for (source, actions) in self.sources.iter().zip(&self.index.actions) {
            let mut archive = Archive::open(&source.file)?;
            for (path, action) in actions {
                let (path, _) = (Path::new("/").join(path), archive.entry()?);
                let Action::File(size) = action else { continue };
                let (mut left, change) = (room, by_path.entry(path.clone()).or_default());
                let after = match &change.before {
                    // There is nothing to compare it with, and it would not be shown.
                    None if *size > LARGEST_TEXT.min(room as u64) => {
                        Content { size: *size, digest: [0; 32], text: None }
                    }
                    _ => read(archive.content(*size), *size, &mut left)?,
                };
                if change.before.as_ref().is_some_and(|before| before.digest == after.digest) {
                    unchanged += usize::from(by_path.remove(&path).is_some());
                } else {
                    (change.after, room) = (Some(after), left);
                    change.remark = source.scorer.as_ref().map(|scorer| format!("a log of the scorer `{scorer}`"));
                }
            }
        }
        let linked = self.index.actions.iter().flatten().filter_map(|(path, action)| match action {
            Action::Link(original) => {
                Some((Path::new("/").join(path), format!("another name for /{}", original.display())))
            }
            _ => None,
        });
        let others = self.index.files.iter().filter(|file| file.kind != FileKind::Folder).filter_map(|file| {
            let link = file.target.as_ref().map(|target| format!("a link to {target}"));
            Some((
                file.path.clone().into(),
                link.or_else(|| Some(format!("not shown, since {}", file.left_out.as_ref()?)))?,
            ))
        });
        by_path.extend(
            linked.chain(others).map(|(path, remark)| (path, Change { remark: Some(remark), ..Change::default() })),
        );
        Ok(Changes { by_path, unchanged, missing: self.missing })
    }
}
