//! Starts programs as the root of sandboxes' files: the host's own, or for an ordinary user that of a user namespace.

use std::fs::{self, DirBuilder, Permissions};
use std::io::{self, BufReader, Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::LazyLock;

use evalq_core::runtime::RuntimeSettings;
use evalq_guest::shim::{Archive, BAD_ARCHIVE, Job};
use evalq_guest::wire::frame;
use rustix::process::geteuid;
use sha2::{Digest, Sha256};

use crate::backends::make_folder;
use crate::error::SandboxError;
use crate::guest;

static SHIM: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/shim"));
const AS_ROOT: &[&[&str]] = &[&[]];
/// With the user's subordinate ids, and without.
const AS_USER: &[&[&str]] = &[&["unshare", "--map-root-user", "--map-auto"], &["unshare", "--map-root-user"]];
/// Where Debian has runc, and what an ordinary user's `PATH` lacks.
const SYSTEM_PATH: &str = evalq_guest::protocol::DEFAULT_PATH;

#[derive(Clone)]
pub struct Shim {
    /// The runtime's own folder. Only this user can enter it, since images have setuid programs.
    pub folder: PathBuf,
    /// Stands for how the ids in a sandbox are those of the host, which an unpacked layer depends on.
    pub id_map: String,
    pub has_one_user: bool,
    /// The command that makes the user namespace, if one is needed.
    wrapper: &'static [&'static str],
}

impl Shim {
    pub async fn find(settings: &RuntimeSettings) -> Result<Self, SandboxError> {
        if !cfg!(target_os = "linux") {
            return Err(SandboxError::infrastructure("this is not Linux"));
        }
        let folder = folder(settings)?;
        let unusable = |error| SandboxError::cannot(&format!("keep sandboxes in {}", folder.display()), error);
        make_private(&folder).map_err(unusable)?;
        let mut why = String::new();
        for wrapper in if geteuid().is_root() { AS_ROOT } else { AS_USER } {
            let shim = Self { folder: folder.clone(), id_map: String::new(), has_one_user: false, wrapper };
            let mut maps = shim.command("cat", None);
            maps.args(["/proc/self/uid_map", "/proc/self/gid_map"]);
            let output = tokio::process::Command::from(maps).output().await;
            let output = output.map_err(|error| SandboxError::cannot("make a user namespace", error))?;
            if output.status.success() {
                let has_one_user = String::from_utf8_lossy(&output.stdout).lines().all(|range| range.ends_with(" 1"));
                return Ok(Self { id_map: folder_hash(&output.stdout), has_one_user, ..shim });
            }
            why = String::from_utf8_lossy(&output.stderr).trim().into();
        }
        Err(SandboxError::infrastructure(format!("cannot make a user namespace: {why}")))
    }

    /// With `beside`, it shares the user namespace of the shim that has this pid.
    pub fn command(&self, program: impl AsRef<Path>, beside: Option<u32>) -> Command {
        let mut words = Vec::from_iter(self.wrapper.iter().map(PathBuf::from));
        if let Some(pid) = beside.filter(|_| !words.is_empty()) {
            words = ["nsenter", "--user", "--preserve-credentials", &format!("--target={pid}")].map(Into::into).into();
        }
        words.push(program.as_ref().into());
        let mut command = Command::new(&words[0]);
        let own_path = std::env::var("PATH").map_or(String::new(), |path| path + ":");
        command.args(&words[1..]).env_clear().env("PATH", own_path + SYSTEM_PATH).current_dir("/");
        // Ctrl-C must reach only the worker, which decides what becomes of its sandboxes.
        command.process_group(0);
        command
    }

    /// The files of the guest and of the shim. They are written again if the folder was emptied.
    pub fn programs(&self) -> Result<[PathBuf; 2], SandboxError> {
        let programs = [("guest", guest::program()?), ("shim", SHIM)];
        static VERSION: LazyLock<String> =
            LazyLock::new(|| folder_hash(&[guest::program().unwrap_or_default(), SHIM].concat()));
        let folder = self.folder.join("programs").join(&*VERSION);
        for (name, program) in programs.into_iter().filter(|(name, _)| !folder.join(name).exists()) {
            let written = make_private(&self.folder).and_then(|()| write_whole(&folder.join(name), program, 0o555));
            written.map_err(|error| SandboxError::cannot(&format!("write in {}", folder.display()), error))?;
        }
        Ok(programs.map(|(name, _)| folder.join(name)))
    }

    /// Unpacks a tar into a new folder, and gives the bytes of disk that it took. Blocks.
    pub fn unpack(&self, tar: impl Read, folder: &Path, kind: Archive) -> Result<u64, SandboxError> {
        let ([_, shim], failed) = (self.programs()?, |error| SandboxError::cannot("unpack an archive", error));
        make_folder(folder).map_err(failed)?;
        let mut command = self.command(shim, None);
        let piped = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = piped.spawn().map_err(failed)?;
        let job = frame(&Job::Unpack(folder.into(), kind));
        let mut input = BufReader::with_capacity(1 << 16, job.as_slice().chain(tar));
        let sent = child.stdin.take().map_or(Ok(0), |mut pipe| io::copy(&mut input, &mut pipe));
        let output = child.wait_with_output().map_err(failed)?;
        let why = String::from_utf8_lossy(&output.stderr).trim().to_owned();
        match (sent, String::from_utf8_lossy(&output.stdout).parse()) {
            (Err(error), _) if error.kind() == io::ErrorKind::FileTooLarge => {
                Err(SandboxError::Refused(error.to_string()))
            }
            (Err(error), _) if error.kind() != io::ErrorKind::BrokenPipe => Err(failed(error)),
            (_, Ok(bytes)) => Ok(bytes),
            _ if output.status.code() == Some(BAD_ARCHIVE.into()) => Err(SandboxError::Refused(why)),
            _ => Err(failed(io::Error::other(format!("{why} ({})", output.status)))),
        }
    }
}

/// Where [`Shim::folder`] is, which need not exist yet.
pub fn folder(settings: &RuntimeSettings) -> Result<PathBuf, SandboxError> {
    let folder = settings.folder.as_ref().and_then(|folder| std::path::absolute(folder).ok());
    let folder = folder.ok_or_else(|| SandboxError::infrastructure("there is no home folder; set `sandbox_dir`"))?;
    Ok(folder.join(format!("native-{}", geteuid().as_raw())))
}

fn make_private(folder: &Path) -> io::Result<()> {
    folder.parent().map_or(Ok(()), fs::create_dir_all)?;
    DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
    let about = fs::symlink_metadata(folder)?;
    let is_private = about.is_dir() && about.uid() == geteuid().as_raw() && about.mode() & 0o077 == 0;
    if is_private { Ok(()) } else { Err(io::Error::other("it is not a folder that only this user can enter")) }
}

/// No reader sees a part of it, even after a power cut.
pub fn write_whole(path: &Path, content: &[u8], mode: u32) -> io::Result<()> {
    let folder = path.parent().unwrap_or(path);
    make_folder(folder)?;
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    file.write_all(content)?;
    file.as_file().set_permissions(Permissions::from_mode(mode))?;
    file.as_file().sync_all()?;
    // Closed first, since a program that is open for writing cannot be run.
    Ok(file.into_temp_path().persist(path)?)
}

pub fn folder_hash(bytes: &[u8]) -> String {
    hex::encode(&Sha256::digest(bytes)[..16])
}
