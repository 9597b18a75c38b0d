//! Finds what has changed since the sandbox started, without reading the whole image.
//!
//! A file has changed if its ctime is at or after the start; no program can set a ctime. On an overlay, changing
//! anything copies up every folder above it, which gives those a new ctime too, so an old folder is skipped whole.
//! Other file systems are walked in full. Moving a folder leaves the ctimes inside it alone, so wherever the
//! image's folders can be moved, their places are noted at the start.

use std::collections::{BTreeMap, HashMap};
use std::fs;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::time::Duration;

use evalq_guest::protocol::SCRATCH;
use rustix::fs::FileType;

use crate::folder::{Folder, about};
use crate::sandbox::{is_no_folder, split};
use crate::sys::{Stat, Time};

/// Each level holds a file descriptor and a stack frame.
const MAX_DEPTH: usize = 512;

pub struct Baseline {
    start: Time,
    /// The inode that each movable folder had at the start.
    folders: HashMap<PathBuf, u64>,
    /// The files that were written just before the start.
    written: Vec<PathBuf>,
}

pub struct Change<'a> {
    pub path: &'a Path,
    /// The same place, through its open parent.
    pub at: &'a Path,
    pub stat: &'a Stat,
    /// What a folder holds.
    pub names: &'a [PathBuf],
}

#[derive(Clone, Copy)]
struct Mount {
    copies_up: bool,
    moves_folders: bool,
}

/// Every mount point, with `None` for those that hold nothing to keep.
type Mounts = BTreeMap<PathBuf, Option<Mount>>;

impl Baseline {
    pub fn take(written: Vec<PathBuf>) -> io::Result<Self> {
        let mounts = mounts()?;
        let mut folders = HashMap::new();
        for (path, _) in mounts.iter().filter(|(_, mount)| mount.is_some_and(|mount| mount.moves_folders)) {
            note_folders(path, &mounts, &mut folders);
        }
        Ok(Self { start: next_tick()?, folders, written })
    }

    pub fn is_changed(&self, stat: &Stat) -> bool {
        stat.changed >= self.start
    }

    /// Visits parents before their children, and says whether it saw everything. It leaves out what is nested too
    /// deep, or under a path that the file system itself finds too long, so that the rest can still be scored.
    pub fn changes(&self, visit: &mut dyn FnMut(Change) -> io::Result<()>) -> io::Result<bool> {
        let (mounts, mut is_complete) = (mounts()?, true);
        for (path, mount) in &mounts {
            let (Some(mount), (parent, name)) = (*mount, split(path)) else { continue };
            let mut walk = Walk { baseline: self, mounts: &mounts, mount, visit, is_complete };
            walk.enter(&Folder::open(parent)?.at(name), path, false)?;
            is_complete = walk.is_complete;
        }
        Ok(is_complete)
    }
}

struct Walk<'a> {
    baseline: &'a Baseline,
    mounts: &'a Mounts,
    mount: Mount,
    visit: &'a mut dyn FnMut(Change) -> io::Result<()>,
    is_complete: bool,
}

impl Walk<'_> {
    fn enter(&mut self, at: &Path, path: &Path, in_moved_folder: bool) -> io::Result<()> {
        let Some(stat) = unless_gone(Stat::of(at)).map_err(about(path))? else { return Ok(()) };
        let changed = in_moved_folder || self.baseline.is_changed(&stat);
        if stat.kind != FileType::Directory {
            return if changed { (self.visit)(Change { path, at, stat: &stat, names: &[] }) } else { Ok(()) };
        }
        // The folders above these were copied up before the start, so their age proves nothing.
        let mut early = self.mounts.keys().chain(&self.baseline.written);
        if !changed && self.mount.copies_up && !early.any(|inner| inner.starts_with(path)) {
            return Ok(());
        }
        if path.iter().count() > MAX_DEPTH {
            return Err(ErrorKind::InvalidFilename.into());
        }
        let Some(folder) = unless_gone(Folder::open(at)).map_err(about(path))? else { return Ok(()) };
        let mut names = unless_gone(folder.names()).map_err(about(path))?.unwrap_or_default();
        // Equal folders then give equal snapshots, which are stored once.
        names.sort_unstable();
        if changed {
            (self.visit)(Change { path, at, stat: &stat, names: &names })?;
        }
        let is_elsewhere = || self.mount.moves_folders && self.baseline.folders.get(path) != Some(&stat.inode);
        let moved = in_moved_folder || (changed && is_elsewhere());
        for name in &names {
            let inner = path.join(name);
            if self.mounts.contains_key(&inner) {
                continue;
            }
            match self.enter(&folder.at(name), &inner, moved) {
                Err(error) if error.kind() == ErrorKind::InvalidFilename => self.is_complete = false,
                entered => entered?,
            }
        }
        Ok(())
    }
}

/// A background process may remove or replace anything during a walk.
pub fn unless_gone<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if is_no_folder(&error) => Ok(None),
        other => other.map(Some),
    }
}

/// A folder that cannot be noted counts as moved, which only makes a snapshot larger.
fn note_folders(path: &Path, mounts: &Mounts, folders: &mut HashMap<PathBuf, u64>) {
    let (Ok(stat), Ok(entries)) = (Stat::of(path), fs::read_dir(path)) else { return };
    folders.insert(path.into(), stat.inode);
    for entry in entries.flatten().filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir())) {
        if !mounts.contains_key(&entry.path()) {
            note_folders(&entry.path(), mounts, folders);
        }
    }
}

/// A ctime later than every existing one, read from the file system itself because its clock is coarse.
fn next_tick() -> io::Result<Time> {
    let root = Path::new("/");
    let permissions = fs::metadata(root)?.permissions();
    let touch =
        || fs::set_permissions(root, permissions.clone()).and_then(|()| Stat::of(root)).map(|stat| stat.changed);
    let first = touch()?;
    for _ in 0..2000 {
        let now = touch()?;
        if now > first {
            return Ok(now);
        }
        std::thread::sleep(Duration::from_millis(1));
    }
    Err(io::Error::other("the sandbox's file system does not record when files change"))
}

fn mounts() -> io::Result<Mounts> {
    let table = fs::read("/proc/self/mountinfo")?;
    Ok(String::from_utf8_lossy(&table).lines().filter_map(parse_mount).collect())
}

fn parse_mount(line: &str) -> Option<(PathBuf, Option<Mount>)> {
    let (mount, file_system) = line.split_once(" - ")?;
    let mut fields = mount.split(' ').skip(4);
    let (path, options) = (unescape(fields.next()?), fields.next()?);
    let kind = file_system.split(' ').next()?;
    let is_ours_or_the_kernels = ["/proc", "/sys", SCRATCH].iter().any(|skipped| path.starts_with(skipped));
    let mount = match kind {
        _ if options.starts_with("ro") || is_ours_or_the_kernels => None,
        "devpts" | "devtmpfs" | "mqueue" => None,
        "fuse.fuse-overlayfs" => Some(Mount { copies_up: true, moves_folders: false }),
        "overlay" if file_system.contains("upperdir=") => {
            Some(Mount { copies_up: true, moves_folders: redirects(file_system) })
        }
        _ => Some(Mount { copies_up: false, moves_folders: true }),
    };
    Some((path, mount))
}

/// Whether this overlay moves a lower folder by leaving a pointer, instead of making `mv` copy it.
fn redirects(options: &str) -> bool {
    match options.split_once("redirect_dir=") {
        Some((_, value)) => value.starts_with("on"),
        None => !fs::read("/sys/module/overlay/parameters/redirect_dir").is_ok_and(|value| value.starts_with(b"N")),
    }
}

fn unescape(path: &str) -> PathBuf {
    path.replace("\\040", " ").replace("\\011", "\t").replace("\\012", "\n").replace("\\134", "\\").into()
}
