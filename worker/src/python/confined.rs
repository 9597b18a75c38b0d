//! The sandbox of a function's host. It has no network and none of the worker's variables, and sees the system's
//! programs, the Python environment and the eval's Python files, all read-only.

use std::ffi::OsStr;
use std::fs::{self, File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context as _, ensure};
use async_trait::async_trait;
use evalq_core::files::AssetKind;
use tokio::process::Command;

use super::interpreter::Interpreter;
use super::launch::{Launch, Package, Process};
use crate::install::make_readable;
use crate::sandboxes::{NOBODY, system_mounts};

const MODULE: &str = "evalq._host.functions";
const PACKAGE_FOLDER: &str = "/.evalq/python";
const EVAL_FOLDER: &str = "/.evalq/eval";
/// Where container images often keep a project, and so an eval with its keys.
const SOURCE_FOLDERS: [&str; 2] = ["/usr/src", "/usr/local/src"];
const TEMPORARY_BYTES: u64 = 1 << 30;

/// One of the eval's files: its name there, and a copy of it.
pub struct EvalFile {
    pub name: String,
    pub kind: AssetKind,
    pub copy: PathBuf,
}

#[derive(Clone)]
pub struct Confined {
    interpreter: Interpreter,
    package: Arc<Package>,
}

impl Confined {
    pub fn new(interpreter: Interpreter, files: &[EvalFile]) -> anyhow::Result<Self> {
        let confined = Self { interpreter, package: Arc::new(Package::unpack()?) };
        fs::create_dir(confined.eval_folder())?;
        let folders = Vec::from_iter(files.iter().filter(|file| file.kind == AssetKind::Folder));
        // A folder has what lies in it already, and may have links that a later file would be written through.
        let holds = |folder: &EvalFile, file: &EvalFile| {
            folder.name != file.name && (folder.name == "." || Path::new(&file.name).starts_with(&folder.name))
        };
        for file in files.iter().filter(|file| !folders.iter().any(|folder| holds(folder, file))) {
            confined.put(file).with_context(|| format!("cannot copy `{}`", file.name))?;
        }
        make_readable(&confined.eval_folder())?;
        make_readable(&confined.package.folder())?;
        Ok(confined)
    }

    /// Who the host must become before it runs users' code. Root cannot start it as that user, who may be unable to
    /// reach the environment, as under `/root`.
    pub fn user() -> Option<u32> {
        rustix::process::geteuid().is_root().then_some(NOBODY)
    }

    fn eval_folder(&self) -> PathBuf {
        self.package.folder().with_file_name("eval")
    }

    fn put(&self, EvalFile { name, kind, copy }: &EvalFile) -> anyhow::Result<()> {
        let is_inside = Path::new(name).components().all(|part| matches!(part, Component::Normal(_)));
        ensure!(is_inside || name == ".", "its path leads out of the eval's folder");
        let path = self.eval_folder().join(name);
        fs::create_dir_all(path.parent().unwrap_or(&path))?;
        match kind {
            AssetKind::Folder => tar::Archive::new(File::open(copy)?).unpack(path)?,
            AssetKind::File { executable } => {
                fs::copy(copy, &path)?;
                fs::set_permissions(path, Permissions::from_mode(if *executable { 0o755 } else { 0o644 }))?;
            }
        }
        Ok(())
    }
}

#[async_trait]
impl Launch for Confined {
    async fn start(&self) -> anyhow::Result<Process> {
        let Interpreter { executable, links, visible, hidden, variables, .. } = &self.interpreter;
        let mut bwrap = Command::new("bwrap");
        bwrap.env_clear().envs(std::env::var_os("PATH").map(|path| ("PATH", path))).current_dir("/");
        bwrap.args(["--unshare-ipc", "--unshare-pid", "--unshare-net", "--unshare-uts", "--unshare-cgroup-try"]);
        bwrap.args(["--new-session", "--die-with-parent", "--clearenv", "--cap-drop", "ALL"]);
        match Self::user() {
            Some(_) => bwrap.args(["--cap-add", "CAP_SETUID", "--cap-add", "CAP_SETGID"]),
            None => bwrap.args(["--unshare-user", "--disable-userns"]),
        };
        bwrap.args(system_mounts()).args(["--dev", "/dev"]);
        for folder in SOURCE_FOLDERS.into_iter().filter(|folder| Path::new(folder).is_dir()) {
            bwrap.args(["--size", "4096", "--tmpfs", folder]);
        }
        for folder in ["/tmp", "/dev/shm"] {
            bwrap.args(["--perms", "1777", "--size", &TEMPORARY_BYTES.to_string(), "--tmpfs", folder]);
        }

        let mut mount = |flag: &str, source: &Path, destination: &Path| {
            // Bubblewrap would make them readable by their owner alone.
            let parents = Vec::from_iter(destination.ancestors().skip(1));
            bwrap.args(parents.into_iter().rev().flat_map(|parent| [Path::new("--dir"), parent]));
            bwrap.arg(flag).arg(source).arg(destination);
        };
        let is_shown = |path: &Path| {
            let is_in = |folders: &[&str]| folders.iter().any(|folder| path.starts_with(folder));
            is_in(&["/usr", "/bin", "/lib", "/lib64"]) && !is_in(&SOURCE_FOLDERS)
        };
        let is_inner = |path: &Path| visible.iter().any(|outer| outer != path && path.starts_with(outer));
        visible.iter().filter(|path| !is_shown(path) && !is_inner(path)).for_each(|it| mount("--ro-bind-try", it, it));
        links.iter().filter(|(link, _)| !is_shown(link)).for_each(|(link, end)| mount("--symlink", end, link));
        mount("--ro-bind", &self.package.folder(), PACKAGE_FOLDER.as_ref());
        mount("--ro-bind", &self.eval_folder(), EVAL_FOLDER.as_ref());
        for path in hidden.iter().filter(|path| path.exists()) {
            match path.is_dir() {
                true => bwrap.arg("--tmpfs").arg(path).arg("--remount-ro").arg(path),
                false => bwrap.args(["--ro-bind", "/dev/null"]).arg(path),
            };
        }
        bwrap.args(["--remount-ro", "/dev", "--remount-ro", "/", "--chdir", EVAL_FOLDER]);

        let path = format!("{}:/usr/local/bin:/usr/bin:/bin", executable.parent().unwrap_or(executable).display());
        let own = [("PATH", path.as_str()), ("HOME", "/tmp"), ("USER", "evalq"), ("LANG", "C.UTF-8")];
        // The first makes a function that runs again take the same course. There is a host for each core already.
        let tuning = [("PYTHONHASHSEED", "0"), ("OMP_NUM_THREADS", "1")];
        for (name, value) in variables.iter().map(|(name, value)| (&**name, &**value)).chain(own).chain(tuning) {
            bwrap.args(["--setenv", name, value]);
        }
        bwrap
            .args([OsStr::new("--"), executable.as_os_str()])
            .args(Package::arguments(PACKAGE_FOLDER.as_ref(), MODULE));
        Process::spawn(bwrap).await.context("cannot run bwrap; Python functions need Linux and bubblewrap 0.8 or later")
    }
}
