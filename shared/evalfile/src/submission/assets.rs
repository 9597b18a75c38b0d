//! Private copies of the files and folders that an eval names. None is ever read from outside the eval's folder.

use std::collections::HashMap;
use std::fs::{self, File, Permissions};
use std::io::{self, BufWriter, Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use evalq_core::diagnostics::excerpt;
use evalq_core::files::{AssetKind, asset_name};
use indexmap::{IndexMap, IndexSet};
use sha2::{Digest, Sha256};
use tempfile::TempDir;

use super::{Asset, MAX_ASSET_BYTES, MAX_ASSETS, MAX_TOTAL_ASSET_BYTES, archive};
use crate::harbor::TaskFiles;
use crate::spec::{AssetUse, Eval};
use crate::template::is_template;
use crate::{settings, trajectory};

struct AssetEntry {
    asset: Asset,
    has_dockerfile: bool,
    /// It has been read as one, so the next row need not.
    is_trajectory: bool,
    used: bool,
}

#[derive(Default)]
pub(super) struct Assets {
    /// The eval's folder. A server has none, and knows only what was uploaded.
    folder: Option<PathBuf>,
    /// Where a `.env` file holds the user's keys. Any other is part of a task.
    key_folders: Vec<PathBuf>,
    /// Names with this start are of Harbor tasks, and stay inside this folder of theirs.
    mount: Option<(String, PathBuf)>,
    copies: Option<TempDir>,
    kept: IndexMap<String, AssetEntry>,
    /// Remembered, so that a bad folder is not packed again for each row.
    refused: HashMap<String, String>,
    bytes: u64,
    pub notes: IndexSet<String>,
}

impl Assets {
    pub fn in_folder(folder: &Path) -> io::Result<Self> {
        let folder = folder.join(".").canonicalize()?;
        Ok(Self { key_folders: vec![folder.clone()], folder: Some(folder), ..Self::default() })
    }

    /// Named from the root. Inspect's users keep keys beside the task, in the working folder, or above either.
    pub fn of_inspect_task(file: &Path) -> io::Result<Self> {
        let starts = [file, Path::new(".")].into_iter().filter_map(|path| path.canonicalize().ok());
        let key_folders = starts.flat_map(|start| Vec::from_iter(start.ancestors().map(PathBuf::from))).collect();
        Ok(Self { key_folders, ..Self::in_folder(Path::new("/"))? })
    }

    pub fn mount(&mut self, prefix: &str, folder: PathBuf) {
        self.key_folders.push(folder.clone());
        self.mount = Some((prefix.to_owned(), folder));
    }

    /// The same folders, with nothing copied.
    pub fn without_copies(&self) -> Self {
        let (folder, key_folders, mount) = (self.folder.clone(), self.key_folders.clone(), self.mount.clone());
        Self { folder, key_folders, mount, ..Self::default() }
    }

    pub fn require(&mut self, path: &str, wanted: AssetUse) -> Result<(), String> {
        let name = asset_name(path);
        let refuse = |cause: &str| format!("`{}`: {cause}", excerpt(path));
        if let Some(cause) = self.refused.get(&name) {
            return Err(refuse(cause));
        }
        if !self.kept.contains_key(&name) {
            let source = self.locate(path).map_err(|error| refuse(&error.to_string()))?;
            if let Err(error) = self.copy(&name, &source) {
                self.refused.insert(name, error.to_string());
                return Err(refuse(&error.to_string()));
            }
        }
        let kept = &mut self.kept[&name];
        kept.used = true;
        match wanted {
            AssetUse::ToolScript | AssetUse::ScorerScript | AssetUse::Module | AssetUse::Trajectory
                if kept.asset.kind == AssetKind::Folder =>
            {
                Err(refuse("this is a folder, not a file"))
            }
            AssetUse::ToolScript | AssetUse::ScorerScript => {
                let mut head = Vec::new();
                let read = File::open(&kept.asset.file).and_then(|file| file.take(256).read_to_end(&mut head));
                read.map_err(|error| refuse(&error.to_string()))?;
                let Err(why) = check_first_line(&head) else { return Ok(()) };
                // A broken tool would pass for the model's failure. A broken scorer leaves its trials unscored.
                let message = format!("`{}` will not start: {why}", excerpt(path));
                if wanted == AssetUse::ToolScript {
                    return Err(message);
                }
                self.notes.insert(message);
                Ok(())
            }
            AssetUse::Trajectory if !kept.is_trajectory => {
                let read = File::open(&kept.asset.file).map_err(|error| error.to_string()).and_then(trajectory::read);
                kept.is_trajectory = read.is_ok();
                read.map(drop).map_err(|cause| refuse(&cause))
            }
            AssetUse::BuildContext if !kept.has_dockerfile => Err(refuse("this is not a folder with a Dockerfile")),
            AssetUse::Folder if kept.asset.kind != AssetKind::Folder => Err(refuse("this is not a folder")),
            _ => Ok(()),
        }
    }

    /// `None` if there is no such file or folder.
    pub fn is_folder(&self, path: &str) -> Option<bool> {
        let kept = self.kept.get(&asset_name(path)).map(|kept| kept.asset.kind == AssetKind::Folder);
        kept.or_else(|| Some(self.locate(path).ok()?.is_dir()))
    }

    /// The content of a file that is not itself sent along.
    pub fn read(&self, path: &str, limit: u64) -> Result<Vec<u8>, String> {
        let uploaded = self.kept.get(&asset_name(path)).filter(|_| self.folder.is_none());
        let read = || {
            let file = uploaded.map_or_else(|| self.locate(path), |kept| Ok(kept.asset.file.clone()))?;
            match fs::metadata(&file)? {
                about if !about.is_file() => Err(io::Error::other("this is not a file")),
                about if about.len() > limit => Err(over(limit)),
                _ => fs::read(file),
            }
        };
        read().map_err(|error| format!("`{}`: {error}", excerpt(path)))
    }

    pub fn locate(&self, path: &str) -> io::Result<PathBuf> {
        let folder = self.folder.as_ref().ok_or_else(|| io::Error::other("the upload has no asset of this name"))?;
        let outside = || io::Error::other("this is outside the eval's folder, where a path must stay, links included");
        if path.trim().is_empty() {
            return Err(io::Error::other("the path is empty"));
        } else if Path::new(path).is_absolute() {
            return Err(io::Error::other("the path must be relative, and stay inside the eval's folder"));
        }
        let name = asset_name(path) + "/";
        let mounted = self.mount.as_ref().and_then(|(prefix, folder)| Some((folder, name.strip_prefix(prefix)?)));
        let (folder, name) = mounted.unwrap_or((folder, &name));
        let named = folder.join(name.trim_end_matches('/'));
        let real = named.canonicalize()?;
        let mut inside = real.ancestors().take_while(|path| path != folder);
        if !real.starts_with(folder) {
            return Err(outside());
        } else if real != named && inside.any(|path| self.is_private(path)) {
            return Err(io::Error::other("this is a link to keys, or to evalq's own settings or results"));
        }
        Ok(real)
    }

    fn copy(&mut self, name: &str, source: &Path) -> io::Result<()> {
        let about = fs::metadata(source)?;
        let kind = match about.is_dir() {
            true => AssetKind::Folder,
            false if about.is_file() => AssetKind::File { executable: about.permissions().mode() & 0o100 != 0 },
            false => return Err(io::Error::other("this is neither a file nor a folder")),
        };
        let mut copy = self.begin(name.to_owned(), kind)?;
        match kind {
            AssetKind::Folder => {
                let copies = copy.path.parent().unwrap_or(&copy.path).canonicalize()?;
                let settings = settings::path().canonicalize().ok();
                // The folder may hold the tar that is being written.
                let skip = |path: &Path| path == copies || Some(path) == settings.as_deref() || self.is_private(path);
                archive::pack(source, skip, &mut copy)?;
            }
            AssetKind::File { .. } => drop(io::copy(&mut File::open(source)?, &mut copy)?),
        }
        self.keep(copy)
    }

    /// Whether this holds evalq's settings or results, under whatever name, or the keys that lie beside the eval.
    fn is_private(&self, path: &Path) -> bool {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let holds_keys = name.starts_with(".env") || name.ends_with(".env");
        name == settings::FILE_NAME
            || path.join(settings::DATABASE_FILE).exists()
            || holds_keys && self.key_folders.iter().any(|folder| path.parent() == Some(folder))
    }

    pub fn begin(&mut self, name: String, kind: AssetKind) -> io::Result<AssetWriter> {
        if self.kept.len() >= MAX_ASSETS {
            return Err(io::Error::other(format!("an eval can name {MAX_ASSETS} files and folders at most")));
        } else if self.kept.contains_key(&name) {
            return Err(io::Error::other("this asset is given twice"));
        }
        let copies = match self.copies.take() {
            Some(copies) => copies,
            None => tempfile::Builder::new().prefix("evalq-").permissions(Permissions::from_mode(0o700)).tempdir()?,
        };
        let path = self.copies.insert(copies).path().join(self.kept.len().to_string());
        Ok(AssetWriter {
            name,
            kind,
            file: BufWriter::new(File::create(&path)?),
            path,
            hasher: Sha256::new(),
            bytes: 0,
        })
    }

    pub fn keep(&mut self, mut copy: AssetWriter) -> io::Result<()> {
        copy.flush()?;
        let AssetWriter { name, kind, path, hasher, bytes, .. } = copy;
        self.bytes += bytes;
        if self.bytes > MAX_TOTAL_ASSET_BYTES {
            let limit = MAX_TOTAL_ASSET_BYTES >> 30;
            return Err(io::Error::other(format!("the eval's files together are over the limit of {limit} GiB")));
        }
        let has_dockerfile = matches!(kind, AssetKind::Folder) && archive::inspect(&path)?;
        let asset = Asset { name: name.clone(), kind, hash: hex::encode(hasher.finalize()), file: path };
        self.kept.insert(name, AssetEntry { asset, has_dockerfile, is_trajectory: false, used: false });
        Ok(())
    }

    /// The assets that some sample needs, and the folder that holds them.
    pub fn finish(self) -> (Vec<Asset>, Option<TempDir>) {
        (self.kept.into_values().filter(|kept| kept.used).map(|kept| kept.asset).collect(), self.copies)
    }
}

impl TaskFiles for Assets {
    fn read(&self, path: &str, limit: u64) -> Result<Vec<u8>, String> {
        Self::read(self, path, limit)
    }

    fn copy_ahead(&mut self, eval: &Eval, sample_id: &str) -> Vec<String> {
        let (before, files) = (self.kept.len(), eval.uses(sample_id).files);
        let fixed = files.iter().filter(|file| !is_template(file.name));
        let faults = fixed.filter_map(|file| self.require(file.name, file.wanted).err()).collect();
        // The task may yet be skipped, so none is sent unless it is required again.
        self.kept[before..].values_mut().for_each(|kept| kept.used = false);
        faults
    }
}

/// Writes one asset to disk.
pub(super) struct AssetWriter {
    pub name: String,
    kind: AssetKind,
    path: PathBuf,
    file: BufWriter<File>,
    hasher: Sha256,
    bytes: u64,
}

impl Write for AssetWriter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.bytes += bytes.len() as u64;
        if self.bytes > MAX_ASSET_BYTES {
            return Err(over(MAX_ASSET_BYTES));
        }
        self.hasher.update(bytes);
        self.file.write_all(bytes).map(|()| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.file.flush()
    }
}

pub(super) fn check_first_line(script: &[u8]) -> Result<(), &'static str> {
    match script.split(|byte| *byte == b'\n').next().unwrap_or(script) {
        [b'#', b'!', .., b'\r'] => Err("it has Windows line endings; save it with LF"),
        [0xef, 0xbb, 0xbf, ..] => Err("it begins with a byte order mark; save it without one"),
        [b'#', b'!', ..] | [0x7f, b'E', b'L', b'F', ..] => Ok(()),
        _ => Err("its first line must name the interpreter, as in `#!/usr/bin/env python3`"),
    }
}

fn over(limit: u64) -> io::Error {
    io::Error::other(format!("this is over the limit of {} MiB", limit >> 20))
}
