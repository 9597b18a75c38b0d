//! What every part of the guest knows about its sandbox, and how paths are resolved in it.

use std::collections::VecDeque;
use std::ffi::OsString;
use std::fs;
use std::io::{self, ErrorKind};
use std::os::unix::fs::fchown;
use std::path::{Path, PathBuf};

use evalq_guest::protocol::Setup;
use rustix::fs::FileType;
use rustix::process::Resource;

use crate::changes::Baseline;
use crate::folder::{Folder, about, remove};
use crate::limits::DiskWatch;
use crate::sys::Stat;
use crate::users::{Accounts, User};

const MAX_LINKS: usize = 40;

pub struct Sandbox {
    pub setup: Setup,
    pub user: User,
    /// As they were at the start, so that a command cannot take a user away.
    accounts: Accounts,
    /// Where it was at the start. Searching the PATH for each command is slow on a FUSE file system.
    pub shell: Option<PathBuf>,
    pub baseline: Baseline,
    pub disk: DiskWatch,
}

/// What to do where a folder on the way is missing, or is something else.
#[derive(Clone, Copy, PartialEq)]
pub enum Missing {
    Fail,
    Create,
}

impl Sandbox {
    pub fn prepare(setup: Setup) -> io::Result<Self> {
        for (path, text) in &setup.files {
            fs::write(&**path, text).map_err(about(path))?;
        }
        // In a user namespace, only that namespace's processes count.
        setup.processes.inspect(|&count| crate::confine::limit(Resource::Nproc, count));
        if setup.single_user {
            crate::seccomp::protect_limits().map_err(io::Error::other)?;
        }
        let accounts = Accounts::read();
        let user = accounts.find(&setup.user);
        let user = user.ok_or_else(|| io::Error::other(format!("the image has no user `{}`", setup.user)))?;
        let shell = crate::launch::find_shell(&setup);
        if setup.needs_shell && shell.is_none() {
            return Err(io::Error::other("the image has neither bash nor sh"));
        }
        let baseline = Baseline::take(setup.files.iter().map(|(path, _)| path.0.clone()).collect())?;
        let sandbox = Self { baseline, disk: DiskWatch::new(), setup, user, accounts, shell };
        sandbox.resolve(&sandbox.setup.workdir, Missing::Create).map_err(about(&sandbox.setup.workdir))?;
        Ok(sandbox)
    }

    /// With no name, the sandbox's own.
    pub fn user_named(&self, name: Option<&str>) -> Result<User, String> {
        let name = name.unwrap_or(&self.setup.user);
        let user = match self.accounts.find(name) {
            Some(first) if first.uid == 0 || self.setup.single_user => Some(first),
            // `setup` may have given it groups or a home.
            Some(first) => Accounts::read().find(name).filter(|now| now.uid == first.uid).or(Some(first)),
            None => Accounts::read().find(name),
        };
        if self.setup.single_user && user.as_ref().is_none_or(|user| user.uid != self.user.uid) {
            let why = "this sandbox has one user, which `sandbox.user` names";
            return Err(format!("cannot run as `{name}`: {why}"));
        }
        user.ok_or_else(|| format!("the sandbox has no user `{name}`"))
    }

    /// Opens a folder and gives its real path. The image's own links are followed. Any newer link is not a folder.
    pub fn resolve(&self, path: &Path, missing: Missing) -> io::Result<(Folder, PathBuf)> {
        let mut real = PathBuf::from("/");
        let mut folder = Folder::open(&real)?;
        let mut ahead: VecDeque<OsString> = path.iter().map(Into::into).collect();
        let mut links = 0;
        while let Some(name) = ahead.pop_front() {
            let next = folder.at(&name);
            folder = match Folder::open(&next) {
                Ok(inner) => inner,
                Err(_) if links < MAX_LINKS && self.is_image_link(&next) => {
                    links += 1;
                    fs::read_link(&next)?.iter().rev().for_each(|part| ahead.push_front(part.into()));
                    continue;
                }
                Err(error) if missing == Missing::Create && is_no_folder(&error) => {
                    remove(&next)?;
                    fs::create_dir(&next)?;
                    let inner = Folder::open(&next)?;
                    fchown(&inner.0, Some(self.user.uid), Some(self.user.gid))?;
                    inner
                }
                Err(error) => return Err(error),
            };
            if name == ".." {
                real.pop();
            } else {
                real.push(name);
            }
        }
        Ok((folder, real))
    }

    fn is_image_link(&self, path: &Path) -> bool {
        Stat::of(path).is_ok_and(|stat| stat.kind == FileType::Symlink && !self.baseline.is_changed(&stat))
    }
}

pub fn is_no_folder(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory)
}

/// A path's folder, and its name in that folder.
pub fn split(path: &Path) -> (&Path, &Path) {
    path.parent().zip(path.file_name().map(Path::new)).unwrap_or((path, Path::new(".")))
}
