//! The program's second use: started as a command, it gives an interactive shell a terminal, and carries that terminal
//! over two connections to a port of the guest's. The first has the keys and the screen, and the second the window's size.

use std::fs::File;
use std::io::{self, Read};
use std::net::{Ipv4Addr, TcpStream};
use std::os::unix::process::ExitStatusExt;
use std::process::Command;
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use rustix::fs::{Mode, OFlags};
use rustix::pty::{OpenptFlags, openpt, ptsname, unlockpt};
use rustix::termios::{Winsize, tcsetwinsize};

/// How long the screen may trail the shell. A background process can keep the terminal open for ever.
const LINGER: Duration = Duration::from_millis(300);
const SHELL: &str = "command -v bash >/dev/null && exec bash -i; exec sh -i";

/// Gives the shell's exit code.
pub fn run(port: &str) -> io::Result<i32> {
    let address = (Ipv4Addr::LOCALHOST, port.parse().map_err(io::Error::other)?);
    let (mut keys, mut sizes) = (TcpStream::connect(address)?, TcpStream::connect(address)?);
    keys.set_nodelay(true)?;
    let outer = File::from(openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC)?);
    unlockpt(&outer)?;
    // Every command leads a session, so opening it makes it the controlling terminal.
    let inner = rustix::fs::open(ptsname(&outer, Vec::new())?, OFlags::RDWR | OFlags::CLOEXEC, Mode::empty())?;
    resize(&mut sizes, &outer)?;
    let mut shell = Command::new("sh")
        .args(["-c", SHELL])
        .stdin(inner.try_clone()?)
        .stdout(inner.try_clone()?)
        .stderr(inner)
        .spawn()?;

    let (mut screen, mut typed, mut printed) = (keys.try_clone()?, outer.try_clone()?, outer.try_clone()?);
    let (drained, is_drained) = mpsc::channel();
    thread::Builder::new().spawn(move || io::copy(&mut keys, &mut typed))?;
    thread::Builder::new().spawn(move || drained.send(io::copy(&mut printed, &mut screen)))?;
    thread::Builder::new().spawn(move || while resize(&mut sizes, &outer).is_ok() {})?;
    let status = shell.wait()?;
    let _ = is_drained.recv_timeout(LINGER);
    Ok(status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1))
}

fn resize(sizes: &mut impl Read, terminal: &File) -> io::Result<()> {
    let mut next = || {
        let mut bytes = [0; 2];
        sizes.read_exact(&mut bytes).map(|()| u16::from_be_bytes(bytes))
    };
    Ok(tcsetwinsize(terminal, Winsize { ws_row: next()?, ws_col: next()?, ws_xpixel: 0, ws_ypixel: 0 })?)
}
