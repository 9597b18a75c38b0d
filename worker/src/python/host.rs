//! One Python process, and the requests that are open in it.
//!
//! A host has one turn. Whoever sends it work holds the turn until the host says that it is idle again, so the worker
//! knows whose code is running, and the others' wait is known to be a wait.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};
use tokio::time::{sleep, timeout};
use tokio_util::codec::{FramedRead, LinesCodec};
use tokio_util::sync::CancellationToken;

use super::cpu_wait::CpuWait;
use super::launch::Process;

const MOST_LINE_BYTES: usize = 256 << 20;
/// A host whose memory has grown by this much since it warmed up takes no new requests.
const MOST_GROWTH: u64 = 512 << 20;
/// How long a request that was given up may go on.
const CANCEL_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a host whose pipe has closed gets to say why.
const EXIT_TIMEOUT: Duration = Duration::from_secs(2);

pub type Turn = OwnedSemaphorePermit;

/// What a host tells one request.
pub enum Event {
    Answered(Result<Box<RawValue>, Raised>),
    Call { call: u64, method: String, params: Box<RawValue> },
    CallDropped(u64),
    Lost(HostExit),
}

#[derive(Deserialize)]
pub struct Raised {
    pub kind: String,
    pub message: String,
}

/// Why a host is gone.
#[derive(Clone)]
pub struct HostExit {
    pub why: String,
    /// Whether the request that caused it is known.
    pub is_explained: bool,
    /// The request that had the turn.
    pub holder: Option<u64>,
}

#[derive(Deserialize)]
struct Line {
    id: Option<u64>,
    result: Option<Box<RawValue>>,
    error: Option<Raised>,
    call: Option<u64>,
    #[serde(rename = "for")]
    caller: Option<u64>,
    method: Option<String>,
    params: Option<Box<RawValue>>,
    idle: Option<u64>,
    #[serde(default)]
    memory: u64,
}

pub struct Host {
    pub cpu_wait: CpuWait,
    turn: Arc<Semaphore>,
    lines: mpsc::UnboundedSender<String>,
    state: Mutex<State>,
    lost: CancellationToken,
}

#[derive(Default)]
struct State {
    requests: HashMap<u64, mpsc::UnboundedSender<Event>>,
    last_id: u64,
    lines_sent: u64,
    /// The request, and the number of its line.
    holder: Option<(u64, u64, Turn)>,
    memory: u64,
    /// The memory after the first call of the last function to have had one, since a first call may load a lot.
    warm_memory: Option<u64>,
    warmed: HashSet<String>,
    exit: Option<HostExit>,
}

impl Host {
    /// It runs until it is killed, or nothing refers to it.
    pub fn new(Process { input, output, mut end, id }: Process) -> Arc<Self> {
        let (lines, unwritten) = mpsc::unbounded_channel();
        let (turn, lost) = (Arc::new(Semaphore::new(1)), CancellationToken::new());
        let host =
            Arc::new(Self { cpu_wait: CpuWait::new(id), turn, lines, state: Mutex::default(), lost: lost.clone() });
        let weak = Arc::downgrade(&host);
        tokio::spawn(lost.run_until_cancelled_owned(async move {
            let reading = read(output, |line| {
                if let Some(host) = weak.upgrade() {
                    host.receive(line);
                }
            });
            let why = tokio::select! {
                biased;
                broken = reading => match broken {
                    Some(why) => why,
                    None => timeout(EXIT_TIMEOUT, &mut end).await.unwrap_or_else(|_| "Python closed its pipe".into()),
                },
                why = &mut end => why,
                never = write(input, unwritten) => never,
            };
            weak.upgrade().inspect(|host| host.kill(why, false));
        }));
        host
    }

    /// `None` if the host is gone.
    pub async fn turn(&self) -> Option<Turn> {
        self.turn.clone().acquire_owned().await.ok()
    }

    pub fn turn_if_free(&self) -> Option<Turn> {
        self.turn.clone().try_acquire_owned().ok()
    }

    /// The request whose code is running.
    pub fn holder(&self) -> Option<u64> {
        self.state.lock().holder.as_ref().map(|(id, ..)| *id)
    }

    pub fn open_requests(&self) -> usize {
        self.state.lock().requests.len()
    }

    pub fn takes_requests(&self) -> bool {
        let state = self.state.lock();
        state.exit.is_none() && state.warm_memory.is_none_or(|warm| state.memory < warm + MOST_GROWTH)
    }

    /// Notes that a call of this function has ended.
    pub fn warm(&self, function: &str) {
        let mut state = self.state.lock();
        if !state.warmed.contains(function) {
            state.warmed.insert(function.into());
            state.warm_memory = Some(state.memory).filter(|_| state.holder.is_none());
        }
    }

    pub fn open(self: &Arc<Self>, turn: Turn, method: &str, params: &RawValue) -> Exchange {
        let (sender, events) = mpsc::unbounded_channel();
        let mut state = self.state.lock();
        state.last_id += 1;
        let id = state.last_id;
        match &state.exit {
            Some(exit) => drop(sender.send(Event::Lost(HostExit { is_explained: true, ..exit.clone() }))),
            None => drop(state.requests.insert(id, sender)),
        }
        self.send(&mut state, format!(r#"{{"id":{id},"method":"{method}","params":{params}}}"#), Some((id, turn)));
        Exchange { host: self.clone(), id, events }
    }

    /// `outcome` is the `result` or `error` field, as JSON.
    pub fn reply(&self, turn: Turn, request: u64, call: u64, outcome: &str) {
        self.send(&mut self.state.lock(), format!(r#"{{"call":{call},{outcome}}}"#), Some((request, turn)));
    }

    pub fn kill(&self, why: String, is_explained: bool) {
        let mut state = self.state.lock();
        self.turn.close();
        let holder = state.holder.take().map(|(id, ..)| id);
        let exit = state.exit.get_or_insert(HostExit { why, is_explained, holder }).clone();
        state.requests.drain().for_each(|(_, request)| drop(request.send(Event::Lost(exit.clone()))));
        self.lost.cancel();
    }

    fn send(&self, state: &mut State, line: String, turn: Option<(u64, Turn)>) {
        state.lines_sent += 1;
        if let Some((id, turn)) = turn {
            state.holder = Some((id, state.lines_sent, turn));
        }
        let _ = self.lines.send(line + "\n");
    }

    fn receive(&self, line: Line) {
        let mut state = self.state.lock();
        let or_null = |json: Option<Box<RawValue>>| json.unwrap_or_else(|| RawValue::NULL.to_owned());
        match line {
            Line { idle: Some(lines_read), memory, .. } => {
                state.memory = memory;
                state.warm_memory.get_or_insert(memory);
                state.holder.take_if(|(_, line, _)| *line <= lines_read);
            }
            Line { id: Some(id), result, error, .. } => {
                let answer = error.map_or_else(|| Ok(or_null(result)), Err);
                state.requests.remove(&id).map(|request| request.send(Event::Answered(answer)));
            }
            Line { call: Some(call), caller: Some(id), method, params, .. } => {
                let event = method.map_or(Event::CallDropped(call), |method| Event::Call {
                    call,
                    method,
                    params: or_null(params),
                });
                if state.requests.get(&id).is_none_or(|request| request.send(event).is_err()) {
                    let error: Value = json!({"kind": "trial", "message": "the function's call is over"});
                    self.send(&mut state, json!({"call": call, "error": error}).to_string(), None);
                }
            }
            _ => {}
        }
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        self.lost.cancel();
    }
}

/// Ends with the pipe, or with the reason why it can be read no further.
async fn read(output: impl AsyncRead + Unpin, receive: impl Fn(Line)) -> Option<String> {
    let (mut lines, mut has_begun) = (FramedRead::new(output, LinesCodec::new_with_max_length(MOST_LINE_BYTES)), false);
    while let Some(line) = lines.next().await {
        let parsed = match line {
            Ok(line) => serde_json::from_str(&line),
            Err(error) => return Some(format!("Python's answer cannot be read: {error}")),
        };
        match parsed {
            Ok(line) => receive(line),
            Err(error) if has_begun => return Some(format!("Python's answer cannot be read: {error}")),
            // Printed while Python started.
            Err(_) => continue,
        }
        has_begun = true;
    }
    None
}

/// Never ends. If the pipe breaks, the reader or the process says why.
async fn write(mut input: impl AsyncWrite + Unpin, mut lines: mpsc::UnboundedReceiver<String>) -> String {
    while let Some(line) = lines.recv().await {
        if input.write_all(line.as_bytes()).await.is_err() || input.flush().await.is_err() {
            break;
        }
    }
    std::future::pending().await
}

/// An open request. Dropping it cancels the request, and kills a host that then does not let go of it.
pub struct Exchange {
    pub host: Arc<Host>,
    pub id: u64,
    pub events: mpsc::UnboundedReceiver<Event>,
}

impl Drop for Exchange {
    fn drop(&mut self) {
        let (id, mut state) = (self.id, self.host.state.lock());
        if state.requests.contains_key(&id)
            && let Ok(runtime) = tokio::runtime::Handle::try_current()
        {
            self.host.send(&mut state, json!({"cancel": id}).to_string(), None);
            let host = Arc::downgrade(&self.host);
            runtime.spawn(async move {
                sleep(CANCEL_TIMEOUT).await;
                if let Some(host) = host.upgrade().filter(|host| host.state.lock().requests.contains_key(&id)) {
                    host.kill("a function went on after its trial had ended".into(), true);
                }
            });
        }
    }
}
