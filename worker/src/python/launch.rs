//! Starting a host's process, and the copy of the Python package that it runs.

use std::ffi::OsString;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;
use std::{fs, io};

use async_trait::async_trait;
use futures::future::BoxFuture;
use futures::{FutureExt, StreamExt};
use rustix::process::{Pid, Signal, kill_process_group};
use tempfile::TempDir;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::process::{Child, Command};
use tokio::sync::oneshot;
use tokio_util::io::ReaderStream;

/// Paths inside the package, and their text.
const FILES: &[(&str, &str)] = include!(concat!(env!("OUT_DIR"), "/python_files.rs"));
const START: &str = "import importlib, sys; sys.path[0] = sys.argv[1]; importlib.import_module(sys.argv[2]).main()";
/// How much of what a host printed is included in the message about its exit.
const PRINTED_BYTES: usize = 2000;
const LAST_OUTPUT_TIMEOUT: Duration = Duration::from_millis(200);

/// Starts hosts for a pool.
#[async_trait]
pub trait Launch: Send + Sync {
    async fn start(&self) -> anyhow::Result<Process>;
}

/// A host that has been started.
pub struct Process {
    pub input: Box<dyn AsyncWrite + Send + Unpin>,
    pub output: Box<dyn AsyncRead + Send + Unpin>,
    /// Says how the host ended. Dropping it kills the host.
    pub end: BoxFuture<'static, String>,
    /// Where it is a process of this machine's.
    pub id: Option<u32>,
}

impl Process {
    /// Runs a command whose stdin and stdout lead to the host. What it prints to stderr is logged.
    pub async fn spawn(mut command: Command) -> io::Result<Self> {
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        // Ctrl-C must reach only the worker, which decides what becomes of its hosts.
        command.process_group(0);
        // The kernel's signal at a parent's death follows the thread that spawned, and Tokio's threads come and go.
        let ((spawned, child), (keep_thread, released)) = (oneshot::channel(), oneshot::channel::<()>());
        let runtime = tokio::runtime::Handle::current();
        std::thread::Builder::new().spawn(move || {
            let entered = runtime.enter();
            let _ = spawned.send(command.spawn().map(|child| Group { id: child.id(), child }));
            drop(entered);
            let _ = released.blocking_recv();
        })?;
        let mut group = child.await.map_err(io::Error::other)??;
        let (Some(input), Some(output), Some(errors)) =
            (group.child.stdin.take(), group.child.stdout.take(), group.child.stderr.take())
        else {
            return Err(io::Error::other("the process has no pipes"));
        };
        let id = group.id;
        let end = async move {
            let (_keep_thread, mut printed) = (keep_thread, Vec::new());
            let mut logging = Box::pin(log_output(errors, &mut printed).fuse());
            let status = loop {
                tokio::select! {
                    status = group.child.wait() => break status,
                    () = &mut logging => {}
                }
            };
            if !futures::future::FusedFuture::is_terminated(&*logging) {
                let _ = tokio::time::timeout(LAST_OUTPUT_TIMEOUT, &mut logging).await;
            }
            drop(logging);
            let status = status.map_or_else(|error| error.to_string(), |status| status.to_string());
            format!("Python ended ({status})\n{}", String::from_utf8_lossy(&printed)).trim_end().to_owned()
        };
        Ok(Self { input: Box::new(input), output: Box::new(output), end: end.boxed(), id })
    }
}

async fn log_output(output: impl AsyncRead + Unpin, last: &mut Vec<u8>) {
    let mut chunks = ReaderStream::new(output);
    while let Some(Ok(chunk)) = chunks.next().await {
        tracing::debug!("{}", String::from_utf8_lossy(&chunk).trim_end());
        last.extend(chunk);
        last.drain(..last.len().saturating_sub(PRINTED_BYTES));
    }
}

/// A child that leads a process group, which is killed when this is dropped.
struct Group {
    child: Child,
    /// The child forgets it once it has ended, when its own children may still run.
    id: Option<u32>,
}

impl Drop for Group {
    fn drop(&mut self) {
        if let Some(leader) = self.id.and_then(|id| Pid::from_raw(id as i32)) {
            let _ = kill_process_group(leader, Signal::KILL);
        }
    }
}

/// A temporary folder that holds the Python package `evalq`, as this binary has it.
pub struct Package(TempDir);

impl Package {
    pub fn unpack() -> io::Result<Self> {
        let private = fs::Permissions::from_mode(0o700);
        let package = Self(tempfile::Builder::new().prefix("evalq-python-").permissions(private).tempdir()?);
        for (name, text) in FILES {
            let path = package.folder().join("evalq").join(name);
            fs::create_dir_all(path.parent().unwrap_or(&path))?;
            fs::write(path, text)?;
        }
        Ok(package)
    }

    /// Paths inside the package, and their text.
    pub fn files() -> impl Iterator<Item = (&'static str, &'static str)> {
        FILES.iter().copied()
    }

    /// What goes on the search path.
    pub fn folder(&self) -> PathBuf {
        self.0.path().join("package")
    }

    /// Python's arguments for running the `main()` of one of the package's modules, where it sees the folder at `folder`.
    pub fn arguments(folder: &Path, module: &str) -> [OsString; 4] {
        ["-c".into(), START.into(), folder.into(), module.into()]
    }
}

/// Runs hosts as the worker's own user, in its folder, for code that is trusted.
pub struct Unconfined {
    pub executable: PathBuf,
    pub package: Package,
    pub module: &'static str,
    /// All that the hosts get.
    pub variables: Vec<(OsString, OsString)>,
}

#[async_trait]
impl Launch for Unconfined {
    async fn start(&self) -> anyhow::Result<Process> {
        let mut command = Command::new(&self.executable);
        command.args(Package::arguments(&self.package.folder(), self.module));
        command.env_clear().envs(self.variables.iter().cloned());
        Ok(Process::spawn(command).await?)
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::AsyncReadExt;

    use super::*;

    #[tokio::test]
    async fn the_children_of_a_host_that_dies_are_ended() {
        let mut host = Command::new("sh");
        host.args(["-c", "(sleep 60; echo survived) & exit 3"]);
        let Process { mut output, end, .. } = Process::spawn(host).await.unwrap();
        assert!(end.await.contains("exit status: 3"));
        let mut printed = String::new();
        output.read_to_string(&mut printed).await.unwrap();
        assert_eq!(printed, "");
    }
}
