//! One running guest, and the calls that it takes. The deadlines are kept here, outside the sandbox.

pub mod archive;
pub mod channel;
pub mod proxy;
#[cfg(test)]
mod tests;

use std::io::{self, BufWriter, Cursor, Read, Write};
use std::net::Ipv4Addr;
use std::path::{Component, Path, PathBuf};
use std::time::Duration;

use evalq_core::awake;
use evalq_guest::network::{NetworkSetup, OWN_ADDRESS, RESOLVER};
use evalq_guest::protocol::{
    CHUNK, CpuSample, Exit, Listing, MAX_LISTED_PATH, MAX_REQUEST, Output, Request, Run, Setup,
};
use evalq_guest::wire::{WirePath, frame, read_frame};
use tokio::sync::{Mutex, mpsc};
use tokio::task::spawn_blocking;

use self::archive::Snapshot;
use self::channel::{Answer, Call, Caller, Channel};
use crate::error::SandboxError;

pub const DEFAULT_WORKDIR: &str = "/workspace";
pub const HOSTNAME: &str = "sandbox";
/// Where the guest's program is mounted. Under `/dev`, it is in nobody's way and changes nothing in the image.
pub const GUEST_FOLDER: &str = "/dev/.evalq-guest";
pub const SCRATCH_SIZE: usize = MAX_REQUEST;
/// Of `/dev/shm`, as in Docker.
pub const SHARED_MEMORY: u64 = 64 << 20;

/// How long a guest may take to answer, on a host that is very busy.
const REPLY_TIMEOUT: Duration = Duration::from_secs(30);
/// How long a guest may go without progress in work on files.
const FILE_TIMEOUT: Duration = Duration::from_secs(300);
/// Room in a frame for what surrounds its content.
const OVERHEAD: usize = 64 << 10;

pub fn program() -> Result<&'static [u8], SandboxError> {
    static PROGRAM: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/guest"));
    if PROGRAM.is_empty() {
        let target = format!("{}-unknown-linux-musl", std::env::consts::ARCH);
        let advice = format!("run `rustup target add {target}`, then build evalq again");
        return Err(SandboxError::Refused(format!("this evalq was built without sandboxes; {advice}")));
    }
    Ok(PROGRAM)
}

pub fn hosts_file() -> (WirePath, String) {
    ("/etc/hosts".into(), format!("127.0.0.1\tlocalhost {HOSTNAME}\n::1\tip6-localhost\n"))
}

pub fn resolver_file() -> (WirePath, String) {
    ("/etc/resolv.conf".into(), format!("nameserver {RESOLVER}\n"))
}

/// For a guest that has a network and no neighbours.
pub fn network_files(hostname: &str) -> Vec<(WirePath, String)> {
    let hosts = format!("127.0.0.1\tlocalhost\n::1\tip6-localhost\n{OWN_ADDRESS}\t{hostname}\n");
    vec![("/etc/hosts".into(), hosts), resolver_file()]
}

/// As Docker writes it for each container of a sandbox with services.
pub fn hosts_with_services(address: Ipv4Addr, hostname: &str) -> String {
    format!("127.0.0.1\tlocalhost\n::1\tlocalhost ip6-localhost ip6-loopback\n{address}\t{hostname}\n")
}

pub struct Guest {
    channel: Channel,
    workdir: PathBuf,
    /// The most CPU that its processes can use together.
    pub cores: f64,
    pub network: Option<NetworkSetup>,
    /// The guest works on files one call at a time, so a second upload would block the first.
    file_lock: Mutex<()>,
}

impl Guest {
    pub async fn start(channel: Channel, setup: Setup, cores: f64) -> Result<Self, SandboxError> {
        let (workdir, network) = (setup.workdir.0.clone(), setup.network.clone());
        let guest = Self { channel, cores, network, workdir, file_lock: Mutex::default() };
        match guest.ask(Request::Start(setup), FILE_TIMEOUT).await {
            Ok(_) => Ok(guest),
            // No agent has run yet.
            Err(SandboxError::Broken(why)) => Err(SandboxError::infrastructure(why)),
            Err(other) => Err(other),
        }
    }

    pub fn caller(&self) -> Caller {
        self.channel.caller()
    }

    pub fn absolute(&self, path: &str) -> PathBuf {
        self.workdir.join(path).components().collect()
    }

    /// A path that may be replaced.
    pub fn destination(&self, path: &str) -> Result<PathBuf, SandboxError> {
        let absolute = self.absolute(path);
        match absolute.components().next_back() {
            Some(Component::Normal(_)) => Ok(absolute),
            _ => Err(SandboxError::Refused(format!("`{path}` does not name a file or folder to write"))),
        }
    }

    /// Kills the command when `stop` resolves, and still gives what it printed.
    pub async fn run(&self, run: Run, stop: impl Future<Output = ()>) -> Result<Output, SandboxError> {
        if frame(&run).len() + OVERHEAD > MAX_REQUEST {
            let why = format!("the command and its input are over {} MiB", MAX_REQUEST >> 20);
            return Ok(Output::silent(Exit::NotStarted(why)));
        }
        let max = run.max_output.saturating_mul(2).saturating_add(OVERHEAD as u64);
        let mut call = self.caller().call(Request::Run(run));
        let sender = call.sender.clone();
        let overdue = async {
            stop.await;
            sender.send(Request::Cancel);
            awake::sleep(REPLY_TIMEOUT).await;
            self.caller().give_up().await
        };
        let (data, _) = tokio::select! {
            biased;
            collected = call.collect(max) => collected?,
            error = overdue => return Err(error),
        };
        decoded(&data)
    }

    pub async fn cpu_sample(&self) -> Result<CpuSample, SandboxError> {
        decoded(&self.caller().call(Request::CpuSample).collect(OVERHEAD as u64).await?.0)
    }

    pub async fn has_background(&self) -> Result<bool, SandboxError> {
        Ok(self.ask(Request::Background, FILE_TIMEOUT).await? != 0)
    }

    pub async fn listen(&self) -> Result<u32, SandboxError> {
        self.ask(Request::Listen, REPLY_TIMEOUT).await
    }

    pub async fn read(&self, path: &str, max: usize) -> Result<Option<Vec<u8>>, SandboxError> {
        let _lock = self.file_lock.lock().await;
        let mut call = self.caller().call(Request::Read(self.absolute(path).into(), max as u64));
        let (data, found) = self.within(FILE_TIMEOUT, call.collect(max as u64)).await??;
        Ok((found != 0).then_some(data))
    }

    pub async fn list(&self, folder: &Path, max: u32) -> Result<Listing, SandboxError> {
        let _lock = self.file_lock.lock().await;
        let mut call = self.caller().call(Request::List(folder.into(), max));
        let most_bytes = max as usize * (MAX_LISTED_PATH + size_of::<(u32, u64)>()) + OVERHEAD;
        decoded(&self.within(FILE_TIMEOUT, call.collect(most_bytes as u64)).await??.0)
    }

    /// Streams in the archive that `write` makes, on a thread where it may block. `request` is an `Unpack`. `refusal`
    /// makes the error for an entry that the guest cannot write.
    pub async fn unpack(
        &self,
        request: Request,
        refusal: fn(String) -> SandboxError,
        write: impl FnOnce(&mut dyn Write) -> io::Result<()> + Send + 'static,
    ) -> Result<(), SandboxError> {
        let _lock = self.file_lock.lock().await;
        let mut call = self.caller().call(request);
        let sender = call.sender.clone();
        let (chunks, mut received) = mpsc::channel(1);
        let writing = spawn_blocking(move || {
            let mut out = BufWriter::with_capacity(CHUNK, Chunks(chunks));
            write(&mut out).and_then(|()| out.flush())
        });
        let upload = async {
            while let Some(chunk) = received.recv().await {
                self.within(FILE_TIMEOUT, sender.send_bulk(Request::Data(chunk))).await?;
            }
            writing.await.map_err(io::Error::from).flatten().map_err(|error| match error.kind() {
                io::ErrorKind::InvalidData => SandboxError::Refused(format!("cannot copy files in: {error}")),
                _ => SandboxError::cannot("read the files to copy in", error),
            })?;
            sender.send_bulk(Request::Data(Vec::new())).await;
            self.within(FILE_TIMEOUT, std::future::pending()).await
        };
        tokio::select! {
            biased;
            done = call.collect(0) => match done {
                Err(SandboxError::Refused(why)) => Err(refusal(why)),
                done => done.map(drop),
            },
            failed = upload => failed,
        }
    }

    pub async fn snapshot(&self, max: u64) -> Result<Snapshot, SandboxError> {
        let _lock = self.file_lock.lock().await;
        let mut call = self.caller().call(Request::Snapshot);
        let (chunks, received) = mpsc::channel(1);
        let saving = spawn_blocking(move || Snapshot::of(Received(received, Cursor::default())));
        let exact = self.download(&mut call, max, chunks).await.map_err(|error| match error {
            // Only the agent's changes to the files can cause this.
            SandboxError::Refused(why) => SandboxError::Broken(why),
            other => other,
        })?;
        let snapshot = saving
            .await
            .map_err(io::Error::from)
            .flatten()
            .map_err(|error| SandboxError::cannot("save a snapshot", error))?;
        Ok(Snapshot { exact, ..snapshot })
    }

    async fn download(&self, call: &mut Call, max: u64, chunks: mpsc::Sender<Vec<u8>>) -> Result<bool, SandboxError> {
        let mut total = 0;
        loop {
            let chunk = match self.within(FILE_TIMEOUT, call.next()).await?? {
                Answer::Data(chunk) => chunk,
                Answer::Ack => continue,
                Answer::Done(exact) => return Ok(exact != 0),
            };
            total += chunk.len() as u64;
            if total > max {
                return Err(SandboxError::Broken(format!("the changed files are over {} MiB", max >> 20)));
            }
            if chunks.send(chunk).await.is_err() {
                // Saving has failed, and says why.
                return Ok(false);
            }
        }
    }

    async fn ask(&self, request: Request, timeout: Duration) -> Result<u32, SandboxError> {
        Ok(self.within(timeout, self.caller().call(request).collect(0)).await??.1)
    }

    async fn within<T>(&self, timeout: Duration, work: impl Future<Output = T>) -> Result<T, SandboxError> {
        match awake::timeout(timeout, work).await {
            Some(value) => Ok(value),
            None => Err(self.caller().give_up().await),
        }
    }
}

fn decoded<T: borsh::BorshDeserialize>(mut data: &[u8]) -> Result<T, SandboxError> {
    let length = data.len();
    read_frame(&mut data, length).map_err(|error| SandboxError::cannot("read the sandbox's answer", error))
}

/// The chunks to come, and the current one.
struct Received(mpsc::Receiver<Vec<u8>>, Cursor<Vec<u8>>);

impl Read for Received {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.1.position() == self.1.get_ref().len() as u64
            && let Some(chunk) = self.0.blocking_recv()
        {
            self.1 = Cursor::new(chunk);
        }
        self.1.read(buffer)
    }
}

struct Chunks(mpsc::Sender<Vec<u8>>);

impl Write for Chunks {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let chunk = &bytes[..bytes.len().min(CHUNK)];
        self.0.blocking_send(chunk.to_vec()).map_err(|_| io::ErrorKind::BrokenPipe)?;
        Ok(chunk.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
