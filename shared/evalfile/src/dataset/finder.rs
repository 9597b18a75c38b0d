//! Finds the files that a dataset's path stands for.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use glob::{MatchOptions, Pattern};
use tempfile::TempPath;

use super::hub::{Hub, SCHEME};
use super::{MAX_FILES, Problem};

/// Only the CLI has one, which is why an upload cannot make a server read a file or the network.
pub(crate) struct Finder {
    pub(super) folder: PathBuf,
    pub(super) hub: Hub,
    /// Kept, so that the runs of a sweep share one download.
    downloads: HashMap<String, Vec<(String, TempPath)>>,
}

impl Finder {
    pub fn new(folder: &Path) -> Self {
        Self { folder: folder.to_owned(), hub: Hub::from_environment(), downloads: HashMap::new() }
    }

    /// Each file's name for messages, and where it is.
    pub(super) fn find(&mut self, path: &str) -> Result<Vec<(String, PathBuf)>, Problem> {
        let files = if path.trim().is_empty() {
            return Err("the path is empty".into());
        } else if path.starts_with(SCHEME) {
            self.download(path)?
        } else if path.contains("://") {
            return Err("of URLs, only hf://datasets/… can be read; download the file first".into());
        } else {
            self.local(path)?.into_iter().map(|file| (file.display().to_string(), file)).collect()
        };
        match files.len() {
            0 if path.starts_with(SCHEME) || Path::new(path).is_absolute() => Err("no such file".into()),
            0 => Err("no such file; a path starts from the eval's own folder".into()),
            1..=MAX_FILES => Ok(files),
            _ => Err(format!("over {MAX_FILES} files match").into()),
        }
    }

    fn download(&mut self, address: &str) -> Result<Vec<(String, PathBuf)>, Problem> {
        if !self.downloads.contains_key(address) {
            self.downloads.insert(address.to_owned(), self.hub.download(address)?);
        }
        let files = self.downloads.get(address).into_iter().flatten();
        Ok(files.map(|(name, file)| (name.clone(), file.to_path_buf())).collect())
    }

    fn local(&self, path: &str) -> Result<Vec<PathBuf>, String> {
        let literal = self.folder.join(path);
        if literal.is_dir() {
            return Err("this is a folder; name its files, as in `data/*.jsonl`".into());
        } else if literal.exists() {
            return Ok(vec![literal]);
        }
        let pattern = Path::new(&Pattern::escape(&self.folder.to_string_lossy())).join(path);
        let options = MatchOptions { require_literal_leading_dot: true, ..MatchOptions::new() };
        let matches = glob::glob_with(&pattern.to_string_lossy(), options).map_err(|error| error.to_string())?;
        let files = matches.filter(|found| !found.as_ref().is_ok_and(|file| file.is_dir())).take(MAX_FILES + 1);
        files.collect::<Result<_, _>>().map_err(|error| error.to_string())
    }
}
