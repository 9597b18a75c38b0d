//! The worker's end of the channel to one guest: many calls at once over one byte stream.

use std::collections::HashMap;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use async_trait::async_trait;
use evalq_guest::network::TRAFFIC_CALL;
use evalq_guest::protocol::{CHUNK, Failure, Reply, Request};
use evalq_guest::wire::{decode, frame, frame_length};
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc, watch};
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use crate::error::SandboxError;

/// The longest frame that a guest may send.
pub const MAX_REPLY: usize = CHUNK + 1024;
/// Frames that may wait in memory: for each call coming in, and for all bulk data going out.
const WINDOW: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Disconnect {
    Closed,
    TimedOut,
}

/// A backend's handle on a guest's process. Only the backend can tell whether the agent ended it.
#[async_trait]
pub trait GuestProcess: Send + Sync + 'static {
    async fn diagnose(&self, disconnect: Disconnect) -> SandboxError;
}

/// Dropping it closes the stream, which makes the guest exit.
pub struct Channel {
    shared: Arc<Shared>,
    _task: AbortOnDropHandle<()>,
}

/// Opens calls, without keeping the channel open.
#[derive(Clone)]
pub struct Caller(Arc<Shared>);

struct Shared {
    outgoing: mpsc::UnboundedSender<(Vec<u8>, Option<OwnedSemaphorePermit>)>,
    upload_window: Arc<Semaphore>,
    calls: Mutex<HashMap<u64, mpsc::Sender<Reply>>>,
    next_id: AtomicU64,
    timed_out: CancellationToken,
    /// Why the channel ended, once it has.
    error: watch::Sender<Option<SandboxError>>,
}

impl Channel {
    pub fn open(
        input: impl AsyncRead + Send + Unpin + 'static,
        mut output: impl AsyncWrite + Send + Unpin + 'static,
        process: impl GuestProcess,
    ) -> Self {
        let (outgoing, mut queued) = mpsc::unbounded_channel();
        let shared = Arc::new(Shared {
            outgoing,
            upload_window: Arc::new(Semaphore::new(WINDOW)),
            calls: Mutex::default(),
            next_id: AtomicU64::default(),
            timed_out: CancellationToken::new(),
            error: watch::Sender::default(),
        });
        let state = shared.clone();
        let task = tokio::spawn(async move {
            let write = async {
                while let Some((frame, _permit)) = queued.recv().await {
                    output.write_all(&frame).await?;
                    output.flush().await?;
                }
                io::Result::Ok(())
            };
            let error = tokio::select! {
                error = state.deliver(input) => match error.kind() {
                    io::ErrorKind::InvalidData => SandboxError::cannot("read the sandbox's channel", error),
                    // The backend has seen that the host killed the guest.
                    io::ErrorKind::OutOfMemory => SandboxError::infrastructure(error),
                    _ => process.diagnose(Disconnect::Closed).await,
                },
                _ = write => process.diagnose(Disconnect::Closed).await,
                () = state.timed_out.cancelled() => process.diagnose(Disconnect::TimedOut).await,
            };
            state.error.send_replace(Some(error));
        });
        Self { shared, _task: AbortOnDropHandle::new(task) }
    }

    pub fn caller(&self) -> Caller {
        Caller(self.shared.clone())
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        self.shared.error.send_replace(Some(SandboxError::infrastructure("the sandbox has ended")));
    }
}

impl Shared {
    async fn deliver(&self, input: impl AsyncRead + Unpin) -> io::Error {
        let mut input = BufReader::new(input);
        loop {
            let (id, reply) = match read_reply(&mut input).await {
                Ok(message) => message,
                Err(error) => return error,
            };
            // A call that was dropped no longer wants its replies.
            let call = self.calls.lock().get(&id).cloned();
            if let Some(call) = call {
                let _ = call.send(reply).await;
            }
        }
    }

    async fn ended(&self) -> SandboxError {
        let mut errors = self.error.subscribe();
        loop {
            if let Some(error) = errors.borrow_and_update().clone() {
                return error;
            }
            let _ = errors.changed().await;
        }
    }
}

pub async fn read_reply(input: &mut (impl AsyncRead + Unpin)) -> io::Result<(u64, Reply)> {
    let mut header = [0; 4];
    input.read_exact(&mut header).await?;
    let mut body = vec![0; frame_length(header, MAX_REPLY)?];
    input.read_exact(&mut body).await?;
    decode(&body)
}

impl Caller {
    pub fn call(&self, request: Request) -> Call {
        let id = self.0.next_id.fetch_add(1, Ordering::Relaxed);
        let (sender, replies) = mpsc::channel(WINDOW);
        self.0.calls.lock().insert(id, sender);
        let call = Call { sender: CallSender { id, shared: self.0.clone() }, replies, finished: false };
        call.sender.send(request);
        call
    }

    /// The frames of the guest's network. They must be taken as they come, or the whole channel waits.
    pub fn traffic(&self) -> (CallSender, mpsc::Receiver<Reply>) {
        let (sender, replies) = mpsc::channel(WINDOW);
        self.0.calls.lock().insert(TRAFFIC_CALL, sender);
        (CallSender { id: TRAFFIC_CALL, shared: self.0.clone() }, replies)
    }

    /// Ends the channel because the guest has missed a deadline, and gives the backend's diagnosis.
    pub async fn give_up(&self) -> SandboxError {
        self.0.timed_out.cancel();
        self.0.ended().await
    }
}

/// Dropping an unfinished call cancels it in the guest.
pub struct Call {
    pub sender: CallSender,
    replies: mpsc::Receiver<Reply>,
    finished: bool,
}

#[derive(Clone)]
pub struct CallSender {
    id: u64,
    shared: Arc<Shared>,
}

pub enum Answer {
    Data(Vec<u8>),
    Ack,
    Done(u32),
}

impl Call {
    pub async fn next(&mut self) -> Result<Answer, SandboxError> {
        let reply = tokio::select! {
            biased;
            Some(reply) = self.replies.recv() => reply,
            error = self.sender.shared.ended() => return Err(error),
        };
        self.finished = matches!(reply, Reply::Done(_) | Reply::Failed(_));
        match reply {
            Reply::Data(bytes) => Ok(Answer::Data(bytes)),
            Reply::Ack => Ok(Answer::Ack),
            Reply::Done(value) => Ok(Answer::Done(value)),
            Reply::Failed(Failure::Broken(why)) => Err(SandboxError::Broken(why)),
            Reply::Failed(Failure::Infrastructure(why)) => Err(SandboxError::infrastructure(why)),
            Reply::Failed(Failure::Refused(why)) => Err(SandboxError::Refused(why)),
            Reply::Traffic(_) => Err(SandboxError::infrastructure("the sandbox answered a call with network traffic")),
        }
    }

    /// All of the call's data, up to a limit, and its final value.
    pub async fn collect(&mut self, max: u64) -> Result<(Vec<u8>, u32), SandboxError> {
        let mut data = Vec::new();
        loop {
            match self.next().await? {
                Answer::Data(bytes) if (data.len() + bytes.len()) as u64 <= max => data.extend(bytes),
                Answer::Done(value) => return Ok((data, value)),
                _ => return Err(SandboxError::infrastructure("the sandbox sent more than it was asked for")),
            }
        }
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        self.sender.shared.calls.lock().remove(&self.sender.id);
        if !self.finished {
            self.sender.send(Request::Cancel);
        }
    }
}

// A send to a channel that has ended is dropped here, and shows as an error in `Call::next`.
impl CallSender {
    pub fn send(&self, request: Request) {
        let _ = self.shared.outgoing.send((frame(&(self.id, request)), None));
    }

    /// Waits until the channel has room, so that little is ever ahead of a command.
    pub async fn send_bulk(&self, request: Request) {
        let permit = self.shared.upload_window.clone().acquire_owned().await.ok();
        let _ = self.shared.outgoing.send((frame(&(self.id, request)), permit));
    }
}
