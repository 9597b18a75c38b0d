//! The guest: process 1 of every sandbox, which runs commands and moves files for the worker.
//!
//! As process 1 it cannot be signalled from inside, and everything in the sandbox dies when it exits, which it
//! does as soon as the channel closes.

#![cfg_attr(not(target_os = "linux"), no_main)]
#![cfg(target_os = "linux")]

mod carry;
mod changes;
mod channel;
mod commands;
mod confine;
mod folder;
mod launch;
mod limits;
mod network;
mod pack;
mod pod;
mod processes;
mod proxy;
mod sandbox;
mod seccomp;
mod sys;
mod terminal;
mod unpack;
mod usage;
mod users;

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufReader, Read};
use std::os::fd::AsFd;
use std::sync::mpsc;
use std::thread;

use evalq_guest::protocol::{CHUNK, DUPLEX_FLAG, Failure, MAX_REQUEST, Request, Setup};
use evalq_guest::wire;

use channel::{Call, Upload};
use commands::Commands;
use network::Network;
use sandbox::Sandbox;

type FileJob = Box<dyn FnOnce() + Send>;

/// Frames of an upload that may wait in memory.
const UPLOAD_WINDOW: usize = 8;

fn main() -> io::Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let arguments: Vec<_> = arguments.iter().map(String::as_str).collect();
    if let Some(done) = pod::helpers::run(&arguments) {
        return done;
    }
    if let [evalq_guest::protocol::TERMINAL_FLAG, port] = arguments[..] {
        std::process::exit(terminal::run(port)?);
    }
    if std::process::id() != 1 {
        return Err(io::Error::other("this program runs only as the first process of a sandbox"));
    }
    confine::close_inherited()?;
    confine::protect_guest()?;
    pod::helpers::listen(&arguments)?;
    let duplex = arguments.contains(&DUPLEX_FLAG);
    let input =
        if duplex { io::stdout().as_fd().try_clone_to_owned() } else { io::stdin().as_fd().try_clone_to_owned() };
    match serve(BufReader::with_capacity(CHUNK, File::from(input?))) {
        Err(error) if matches!(error.kind(), io::ErrorKind::UnexpectedEof | io::ErrorKind::ConnectionReset) => Ok(()),
        other => other,
    }
}

fn prepare(setup: Setup) -> io::Result<(Option<Network>, Sandbox)> {
    pod::prepare(&setup)?;
    let network = setup.network.as_ref().map(Network::create).transpose().map_err(|error| {
        io::Error::other(format!("cannot make the sandbox's network, which needs `veth` and packet sockets: {error}"))
    })?;
    Ok((network, Sandbox::prepare(setup)?))
}

fn serve(mut input: impl Read) -> io::Result<()> {
    let mut next = || wire::read_frame::<(u64, Request)>(&mut input, MAX_REQUEST);
    let (id, Request::Start(setup)) = next()? else { return Err(wire::malformed("the first call must be Start")) };
    let (network, sandbox): (_, &Sandbox) = match prepare(setup) {
        Ok((network, sandbox)) => (network, Box::leak(Box::new(sandbox))),
        Err(error) => {
            Call(id).finish(Err(Failure::Refused(error.to_string())));
            return next().map(drop);
        }
    };

    // These threads start now, because a fork bomb would leave no room for them later.
    let commands = Commands::start(sandbox)?;
    let (file_jobs, queued) = mpsc::channel::<FileJob>();
    thread::Builder::new().spawn(move || queued.into_iter().for_each(|job| job()))?;
    thread::Builder::new().spawn(|| limits::watch(sandbox))?;
    let network = network.map(Network::start).transpose()?;
    Call(id).finish(Ok(0));

    let queue = |job: FileJob| file_jobs.send(job).map_err(|_| io::Error::other("the file thread has ended"));
    let mut upload = None;
    let mut listeners = HashMap::new();
    let mut connections = HashMap::<u64, proxy::Connection>::new();
    loop {
        let (id, request) = next()?;
        let call = Call(id);
        match request {
            Request::Start(_) => return Err(wire::malformed("a second Start")),
            Request::Run(run) => commands.run(call, run),
            Request::Unpack(only, user) => {
                let (sender, chunks) = mpsc::sync_channel(UPLOAD_WINDOW);
                upload = Some((id, sender));
                queue(Box::new(move || {
                    call.finish_io(unpack::unpack(sandbox, Upload::new(chunks), only, user.as_deref()).map(|()| 0))
                }))?;
            }
            Request::Snapshot => queue(Box::new(move || call.finish_io(pack::snapshot(sandbox, call).map(u32::from))))?,
            Request::Read(path, max) => {
                queue(Box::new(move || call.finish_io(pack::read(sandbox, &path, max, call).map(u32::from))))?;
            }
            Request::List(path, max) => queue(Box::new(move || call.answer(&pack::list(sandbox, &path, max))))?,
            Request::CpuSample => call.answer(&usage::cpu_sample()),
            Request::Background => call.finish(Ok(processes::any().into())),
            Request::Listen => call.finish_io(proxy::listen().map(|(port, listener)| {
                listeners.insert(port, listener);
                port
            })),
            Request::Accept(port) => {
                connections.extend(listeners.get(&port).map(|listener| (id, listener.accept(call))));
            }
            Request::Data(bytes) => match (&upload, connections.get(&id)) {
                // An upload that has failed no longer reads, and has said why.
                (Some((uploading, chunks)), _) if *uploading == id => drop(chunks.send(bytes)),
                (_, Some(connection)) => connection.write(bytes),
                _ => {}
            },
            Request::Ack => connections.get(&id).into_iter().for_each(proxy::Connection::acknowledge),
            Request::Traffic(traffic) => network.as_ref().map_or((), |network| network.deliver(traffic)),
            Request::Cancel => {
                upload.take_if(|(uploading, _)| *uploading == id);
                connections.remove(&id);
                commands.kill(call);
            }
        }
    }
}
