//! Turns a request to run something into a process.

use std::fs::{self, File, Permissions};
use std::hash::{BuildHasher, RandomState};
use std::io::{self, ErrorKind, PipeReader, Write};
use std::os::unix::fs::{PermissionsExt, fchown};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use evalq_guest::protocol::{DEFAULT_PATH, Failure, Launch, Run, SCRATCH, Setup};

use crate::channel::failure;
use crate::confine::{confine, link_through_process};
use crate::folder::{Folder, remove};
use crate::sandbox::{Missing, Sandbox, split};

/// Linux takes no argument of 128 KiB, so a longer command is read from a file.
const MAX_INLINE_COMMAND: usize = 120 << 10;
/// Debian's /etc/profile resets PATH, and so hides an image's virtual environment or toolchain from a login shell. This
/// puts them back before the system's folders, and after what the profile has put first.
const RESTORE_PATH: &str = "case $PATH in *\"$EVALQ_PATH\"*) ;; *) \
    evalq_first=${PATH%%/usr/local/sbin:*}; evalq_first=${evalq_first%%/usr/local/bin:*}; \
    PATH=${evalq_first:+${evalq_first%:}:}$EVALQ_PATH:$PATH ;; esac; unset evalq_first EVALQ_PATH; ";

pub struct Started {
    pub pid: i32,
    pub pipes: [PipeReader; 2],
    pub scratch: Scratch,
}

pub enum NotLaunched {
    ProcessLimit,
    /// Only this command is affected.
    Command(String),
    Sandbox(Failure),
}

impl From<io::Error> for NotLaunched {
    fn from(error: io::Error) -> Self {
        Self::Sandbox(failure(&error, format!("cannot start a command: {error}")))
    }
}

fn path_in(env: &[(String, String)]) -> Option<&str> {
    env.iter().rfind(|(name, _)| name == "PATH").map(|(_, path)| path.as_str())
}

pub fn find_shell(setup: &Setup) -> Option<PathBuf> {
    let path = path_in(&setup.env).unwrap_or_default();
    let folders = || path.split(':').chain(DEFAULT_PATH.split(':')).filter(|folder| folder.starts_with('/'));
    let mut candidates =
        ["bash", "sh"].into_iter().flat_map(|shell| folders().map(move |folder| Path::new(folder).join(shell)));
    candidates.find(|shell| shell.is_file())
}

/// Refuses a script that only something else would start: `sh`, which the C library falls back on, or `env`. Their
/// failure would read as the script's own verdict.
fn check_script(setup: &Setup, run: &Run) -> Result<(), String> {
    let Launch::Script(name, content) = &run.launch else { return Ok(()) };
    if !content.starts_with(b"#!") && !content.starts_with(b"\x7fELF") {
        return Err(format!("{name} does not begin with a #! line"));
    }
    let missing = missing_behind_env(setup, run, content);
    missing.map_or(Ok(()), |program| Err(format!("the #! line of {name} names {program:?}, which the sandbox lacks")))
}

fn missing_behind_env<'a>(setup: &Setup, run: &Run, content: &'a [u8]) -> Option<&'a str> {
    let line = std::str::from_utf8(content.strip_prefix(b"#!")?.split(|&byte| byte == b'\n').next()?).ok()?;
    let blanks = [' ', '\t'];
    let (_, argument) = line.trim_matches(blanks).split_once(blanks).filter(|(first, _)| first.ends_with("/env"))?;
    // The kernel passes the rest of the line as one word, and only `-S` splits it.
    let argument = argument.trim_matches(blanks);
    let name = argument.strip_prefix("-S").map_or(Some(argument), |words| words.split_whitespace().next())?;
    let is_plain = !name.starts_with('-') && !name.contains(['=', '$', '"', '\'', '\\']);
    let path = path_in(&run.env).or(path_in(&setup.env)).unwrap_or(DEFAULT_PATH);
    let mut folders = (if name.contains('/') { "" } else { path }).split(':');
    (is_plain && !folders.any(|folder| setup.workdir.join(folder).join(name).is_file())).then_some(name)
}

pub fn launch(sandbox: &Sandbox, run: &Run) -> Result<Started, NotLaunched> {
    let Sandbox { setup, .. } = sandbox;
    let user = sandbox.user_named(run.user.as_deref()).map_err(|why| NotLaunched::Sandbox(Failure::Refused(why)))?;
    check_script(setup, run).map_err(NotLaunched::Command)?;
    // A name that cannot be guessed, so that nothing can be planted there beforehand.
    let folder = Path::new(SCRATCH).join(format!("{:x}", RandomState::new().hash_one(())));
    let scratch = Scratch { folder, owner: (user.uid, user.gid) };
    let mut command = program(sandbox, run, &scratch)?;

    command.envs([("PATH", DEFAULT_PATH), ("HOME", &user.home), ("USER", &user.name)]);
    command.envs(setup.env.iter().chain(&run.env).map(|(name, value)| (name, value)));
    if let Some((variable, content)) = &run.attachment {
        command.env(variable, scratch.add(".attachment.json", content)?);
    }
    command.stdin(if run.stdin.is_empty() {
        Stdio::null()
    } else {
        File::open(scratch.add(".stdin", &run.stdin)?)?.into()
    });
    if !setup.workdir.is_dir() {
        sandbox.resolve(&setup.workdir, Missing::Create)?;
    }
    command.current_dir(&*setup.workdir);

    let ((stdout, stdout_end), (stderr, stderr_end)) = (io::pipe()?, io::pipe()?);
    for pipe in [&stdout, &stderr] {
        rustix::io::ioctl_fionbio(pipe, true).map_err(io::Error::from)?;
        // Only a pipe's owner can open it again as /dev/stderr.
        fchown(pipe, Some(user.uid), Some(user.gid))?;
    }
    command.stdout(stdout_end).stderr(stderr_end);
    if let Some((link, folder)) = &run.private_folder {
        let (parent, name) = split(link);
        let (parent, _) = sandbox.resolve(parent, Missing::Create)?;
        remove(&parent.at(name))?;
        link_through_process(&mut command, parent, name, Folder::open(folder)?)?;
    }
    confine(&mut command, user, setup, run.private_folder.is_some());

    match command.spawn() {
        Ok(child) => Ok(Started { pid: child.id() as i32, pipes: [stdout, stderr], scratch }),
        Err(error) => Err(match (error.kind(), &run.launch) {
            (ErrorKind::WouldBlock, _) => NotLaunched::ProcessLimit,
            (ErrorKind::InvalidInput, _) => NotLaunched::Command("the command or its environment holds a NUL".into()),
            (ErrorKind::ArgumentListTooLong, _) => NotLaunched::Command("the environment is too large".into()),
            (ErrorKind::OutOfMemory, _) => error.into(),
            (_, Launch::Shell(..)) => {
                NotLaunched::Sandbox(failure(&error, format!("the shell no longer starts: {error}")))
            }
            (_, Launch::Script(name, _)) => {
                NotLaunched::Command(format!("cannot start {name} by its #! line: {error}"))
            }
            (_, Launch::Words(words)) => NotLaunched::Command(format!("cannot start {words:?}: {error}")),
        }),
    }
}

/// With none of this program's own variables.
fn program(sandbox: &Sandbox, run: &Run, scratch: &Scratch) -> Result<Command, NotLaunched> {
    let mut command;
    match &run.launch {
        Launch::Shell(text, login) => {
            let shell = sandbox.shell.clone().filter(|shell| shell.is_file()).or_else(|| find_shell(&sandbox.setup));
            let gone = || NotLaunched::Sandbox(Failure::Broken("the sandbox has no shell left".into()));
            command = Command::new(shell.ok_or_else(gone)?);
            command.env_clear().args(login.then_some("-l")).args(["-c", "--"]);
            let is_unusual = |path: &&str| path.split(':').any(|own| DEFAULT_PATH.split(':').all(|usual| own != usual));
            let path = path_in(&run.env).or(path_in(&sandbox.setup.env)).filter(|_| *login).filter(is_unusual);
            command.envs(path.map(|path| ("EVALQ_PATH", path)));
            let prelude = path.map_or("", |_| RESTORE_PATH);
            if text.len() > MAX_INLINE_COMMAND && !text.contains('\0') {
                command.arg(format!("{prelude}. {}", scratch.add(".command", text.as_bytes())?.display()));
            } else {
                command.arg(format!("{prelude}{text}"));
            }
        }
        Launch::Script(name, content) => {
            let name = Path::new(name).file_name().unwrap_or("script".as_ref());
            command = Command::new(scratch.add(name, content)?);
            command.env_clear();
        }
        Launch::Words(words) => {
            command = Command::new(words.first().map_or("", String::as_str));
            command.env_clear().args(words.iter().skip(1));
        }
    }
    Ok(command)
}

/// The files that last as long as one command.
pub struct Scratch {
    folder: PathBuf,
    owner: (u32, u32),
}

impl Scratch {
    fn add(&self, name: impl AsRef<Path>, content: &[u8]) -> io::Result<PathBuf> {
        fs::create_dir_all(&self.folder)?;
        let path = self.folder.join(name);
        let mut file = File::create_new(&path)?;
        file.set_permissions(Permissions::from_mode(0o500))?;
        fchown(&file, Some(self.owner.0), Some(self.owner.1))?;
        file.write_all(content).map(|()| path)
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        let _ = remove(&self.folder);
    }
}
