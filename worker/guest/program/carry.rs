//! For a clean scorer: chooses the entries that make the carried paths what the agent left, and nothing else.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::{fs, io};

use evalq_guest::archive::{Entry, Kind};
use evalq_guest::wire::WirePath;
use rustix::fs::FileType;

use crate::changes::unless_gone;
use crate::folder::{about, remove};
use crate::sandbox::{Missing, Sandbox, split};
use crate::sys::Stat;

/// Holds files that are not carried, in case a carried path is another name for one. Gone by the end.
const STASH: &str = "/.evalq-links";

pub struct Carry<'a> {
    sandbox: &'a Sandbox,
    paths: Vec<PathBuf>,
    stashed: HashMap<PathBuf, PathBuf>,
    links: Vec<PathBuf>,
}

impl<'a> Carry<'a> {
    pub fn new(sandbox: &'a Sandbox, paths: &[WirePath]) -> Self {
        // An archive holds real paths, so /bin/tool has to become /usr/bin/tool.
        let real = |path: &WirePath| {
            let through =
                |folder| Some(sandbox.resolve(folder, Missing::Fail).ok()?.1.join(path.strip_prefix(folder).ok()?));
            path.ancestors().find_map(through).map(|real| real.components().collect())
        };
        Self { sandbox, paths: paths.iter().filter_map(real).collect(), stashed: HashMap::new(), links: Vec::new() }
    }

    fn covers(&self, path: &Path) -> bool {
        self.paths.iter().any(|carried| path.starts_with(carried))
    }

    pub fn select(&mut self, mut entry: Entry) -> io::Result<Option<Entry>> {
        if self.covers(&entry.path) {
            match &mut entry.kind {
                Kind::Symlink(_) => self.links.push(entry.path.0.clone()),
                Kind::HardLink(original) => original.0 = self.stashed.get(&original.0).unwrap_or(&original.0).clone(),
                _ => {}
            }
            return Ok(Some(entry));
        }
        for carried in &self.paths {
            let Some(next) = carried.strip_prefix(&*entry.path).ok().and_then(|below| below.iter().next()) else {
                continue;
            };
            if !matches!(&entry.kind, Kind::Folder(names) if names.iter().any(|name| name.0 == next)) {
                self.remove(carried)?;
            }
        }
        if let Kind::File(_, true) = entry.kind {
            let stash = Path::new(STASH).join(self.stashed.len().to_string());
            self.stashed.insert(std::mem::replace(&mut entry.path.0, stash.clone()), stash);
            return Ok(Some(entry));
        }
        Ok(None)
    }

    fn remove(&self, path: &Path) -> io::Result<()> {
        let (parent, name) = split(path);
        let folder = unless_gone(self.sandbox.resolve(parent, Missing::Fail))?;
        folder.map_or(Ok(()), |(folder, _)| remove(&folder.at(name))).map_err(about(path))
    }

    /// Drops the links that could lead a scorer to its own hidden files. A link stays if it leads to something
    /// carried, or to a program of the image, as a virtual environment's `python` does.
    pub fn finish(self) -> io::Result<()> {
        let is_image_program = |stat: Stat| {
            stat.kind == FileType::RegularFile
                && stat.permissions & 0o111 != 0
                && !self.sandbox.baseline.is_changed(&stat)
        };
        for link in &self.links {
            let is_harmless = |target: PathBuf| self.covers(&target) || Stat::of(&target).is_ok_and(is_image_program);
            if !fs::canonicalize(link).is_ok_and(is_harmless) {
                self.remove(link)?;
            }
        }
        remove(Path::new(STASH))
    }
}
