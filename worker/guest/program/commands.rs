//! One thread that starts commands, gathers their output and reaps every process in the sandbox.

use std::collections::VecDeque;
use std::io::{self, PipeReader, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::{Duration, Instant};

use evalq_guest::oom::{OomCause, OomCounters};
use evalq_guest::protocol::{CHUNK, Captured, Exit, Failure, HOST_OUT_OF_MEMORY, Output, Run};

use crate::channel::Call;
use crate::launch::{NotLaunched, Scratch, Started, launch};
use crate::sandbox::Sandbox;
use crate::usage::memory_cgroup;
use crate::{limits, processes, sys};

/// How long output may trail its command, as that of `> >(tee log)` does.
const LINGER: Duration = Duration::from_millis(50);
/// How long a killed command may take to die before it is reported anyway.
const KILL_TIMEOUT: Duration = Duration::from_secs(3);
/// The most that a pipe can hold.
const PIPE_CAPACITY: usize = 1 << 20;
const LAUNCH_ATTEMPTS: usize = 50;
const PROCESS_LIMIT_NOTE: &[u8] = b"[the process limit was reached, so earlier background processes were killed]\n";

enum Message {
    Run(Call, Box<Run>),
    Kill(Call),
}

pub struct Commands {
    messages: Sender<Message>,
    waker: UnixStream,
}

impl Commands {
    pub fn start(sandbox: &'static Sandbox) -> io::Result<Self> {
        let (messages, received) = mpsc::channel();
        let (waker, wakeups) = UnixStream::pair()?;
        waker.set_nonblocking(true)?;
        wakeups.set_nonblocking(true)?;
        signal_hook::low_level::pipe::register(libc::SIGCHLD, waker.try_clone()?)?;
        let runner = Runner { sandbox, running: Vec::new(), ignored: Vec::new(), oom: OomCounters::default() };
        std::thread::Builder::new().spawn(move || runner.serve(&received, wakeups))?;
        Ok(Self { messages, waker })
    }

    pub fn run(&self, call: Call, run: Run) {
        self.send(Message::Run(call, Box::new(run)));
    }

    pub fn kill(&self, call: Call) {
        self.send(Message::Kill(call));
    }

    fn send(&self, message: Message) {
        // The thread never ends, and a full socket wakes it anyway.
        let _ = self.messages.send(message);
        let _ = (&self.waker).write(&[0]);
    }
}

struct Runner {
    sandbox: &'static Sandbox,
    running: Vec<Running>,
    /// Pipes that background processes still hold. They are still read, or those would block or get SIGPIPE.
    ignored: Vec<Stream>,
    oom: OomCounters,
}

struct Running {
    call: Call,
    pid: i32,
    streams: [Stream; 2],
    scratch: Scratch,
    /// Known once the command exits or is killed, with the time at which to stop waiting for its output.
    ending: Option<(Exit, Instant)>,
}

impl Runner {
    fn serve(mut self, messages: &Receiver<Message>, mut wakeups: UnixStream) {
        let mut buffer = vec![0; CHUNK];
        loop {
            let streams = self.running.iter().flat_map(|command| &command.streams).chain(&self.ignored);
            let pipes = streams.filter_map(|stream| stream.pipe.as_ref().map(AsFd::as_fd));
            let deadline = self.running.iter().filter_map(|command| Some(command.ending.as_ref()?.1)).min();
            sys::wait_readable(pipes.chain([wakeups.as_fd()]), deadline.map(|at| at.duration_since(Instant::now())));
            let _ = wakeups.read(&mut buffer);

            self.reap();
            for message in messages.try_iter() {
                match message {
                    Message::Run(call, run) => self.start(call, &run),
                    Message::Kill(call) => self.kill(call),
                }
            }
            for stream in self.running.iter_mut().flat_map(|command| &mut command.streams).chain(&mut self.ignored) {
                stream.read(&mut buffer);
            }
            self.ignored.retain(|stream| stream.pipe.is_some());
            for command in self.running.extract_if(.., |command| command.is_over()).collect::<Vec<_>>() {
                self.report(command, &mut buffer);
            }
        }
    }

    fn reap(&mut self) {
        while let Some((pid, code)) = sys::reap() {
            if let Some(command) = self.running.iter_mut().find(|command| command.pid == pid) {
                let exit = command.ending.take().map_or(Exit::Code(code), |(exit, _)| exit);
                command.ending = Some((exit, Instant::now() + LINGER));
                command.pid = 0;
            }
        }
    }

    fn start(&mut self, call: Call, run: &Run) {
        if let Some(overrun) = self.overrun() {
            return call.finish(Err(overrun));
        }
        for attempt in 0..LAUNCH_ATTEMPTS {
            match launch(self.sandbox, run) {
                Ok(Started { pid, pipes, scratch }) => {
                    let mut streams = pipes.map(|pipe| Stream::new(Some(pipe), run.max_output as usize));
                    streams[1].keep(if attempt > 0 { PROCESS_LIMIT_NOTE } else { &[] });
                    return self.running.push(Running { call, pid, streams, scratch, ending: None });
                }
                Err(NotLaunched::Command(why)) => return call.answer(&Output::silent(Exit::NotStarted(why))),
                Err(NotLaunched::Sandbox(failure)) => return call.finish(Err(failure)),
                // With no room for a shell, the agent could not clear up by itself.
                Err(NotLaunched::ProcessLimit) => {
                    processes::largest_session().into_iter().for_each(processes::kill_session);
                    std::thread::sleep(Duration::from_millis(100));
                    self.reap();
                }
            }
        }
        call.finish(Err(match processes::any() {
            true => Failure::Broken("the sandbox stays at its limit of processes".into()),
            false => Failure::Infrastructure("the host cannot start more processes".into()),
        }));
    }

    fn kill(&mut self, call: Call) {
        if let Some(command) = self.running.iter_mut().find(|command| command.call == call && command.ending.is_none())
        {
            processes::kill_session(command.pid);
            command.ending = Some((Exit::TimedOut, Instant::now() + KILL_TIMEOUT));
        }
    }

    fn report(&mut self, command: Running, buffer: &mut [u8]) {
        let Running { call, streams, scratch, ending, .. } = command;
        drop(scratch);
        let [stdout, stderr] = streams.map(|mut stream| {
            let enough = stream.total + PIPE_CAPACITY as u64;
            while stream.total < enough && stream.read(buffer) {}
            self.ignored.push(Stream::new(stream.pipe.take(), 0));
            stream.captured()
        });
        limits::check_disk(self.sandbox, limits::Recount::IfPossiblyOverLimit);
        match self.overrun().or_else(|| self.host_failure()) {
            Some(overrun) => call.finish(Err(overrun)),
            None => call.answer(&Output { stdout, stderr, exit: ending.map_or(Exit::TimedOut, |(exit, _)| exit) }),
        }
    }

    /// What the host may have done to a command's result.
    fn host_failure(&mut self) -> Option<Failure> {
        if self.oom.update(memory_cgroup()) == Some(OomCause::Host) {
            return Some(Failure::Infrastructure(HOST_OUT_OF_MEMORY.into()));
        }
        sys::host_disk_is_full().then(|| Failure::Infrastructure("the host's disk is full".into()))
    }

    fn overrun(&self) -> Option<Failure> {
        let limit = self.sandbox.setup.disk.filter(|_| self.sandbox.disk.take_overrun())?;
        Some(Failure::Broken(format!("the sandbox wrote more than its disk limit of {} MiB", limit >> 20)))
    }
}

impl Running {
    fn is_over(&self) -> bool {
        let is_gone = self.pid == 0 && self.streams.iter().all(|stream| stream.pipe.is_none());
        self.ending.as_ref().is_some_and(|(_, deadline)| is_gone || *deadline <= Instant::now())
    }
}

/// The first and last bytes that came out of a pipe.
struct Stream {
    pipe: Option<PipeReader>,
    max: usize,
    head: Vec<u8>,
    tail: VecDeque<u8>,
    total: u64,
}

impl Stream {
    fn new(pipe: Option<PipeReader>, max: usize) -> Self {
        Self { pipe, max, head: Vec::new(), tail: VecDeque::new(), total: 0 }
    }

    /// Says whether there was anything to read.
    fn read(&mut self, buffer: &mut [u8]) -> bool {
        match self.pipe.as_mut().map(|pipe| pipe.read(buffer)) {
            Some(Ok(0)) => self.pipe = None,
            Some(Ok(length)) => {
                self.keep(&buffer[..length]);
                return true;
            }
            _ => {}
        }
        false
    }

    fn keep(&mut self, bytes: &[u8]) {
        self.total += bytes.len() as u64;
        let tail_max = self.max / 2;
        let (head, rest) = bytes.split_at(bytes.len().min(self.max - tail_max - self.head.len()));
        self.head.extend_from_slice(head);
        self.tail.extend(&rest[rest.len().saturating_sub(tail_max)..]);
        self.tail.drain(..self.tail.len().saturating_sub(tail_max));
    }

    fn captured(self) -> Captured {
        let omitted = self.total - (self.head.len() + self.tail.len()) as u64;
        Captured { head: self.head, tail: self.tail.into(), omitted }
    }
}
