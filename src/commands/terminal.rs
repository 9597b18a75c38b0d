//! Joins this process's terminal to an interactive shell in a sandbox.

use std::io;

use evalq_worker::sandboxes::{Exit, Sandbox, WindowSize};
use futures::{StreamExt, stream};
use rustix::termios::{OptionalActions, Termios, tcgetattr, tcgetwinsize, tcsetattr};
use tokio::signal::unix::{SignalKind, signal};

use crate::exit::Failure;

/// Puts the terminal back as it was when it is dropped.
struct RawMode(Termios);

impl RawMode {
    fn enter() -> io::Result<Self> {
        let usual = tcgetattr(io::stdin())?;
        let mut raw = usual.clone();
        raw.make_raw();
        tcsetattr(io::stdin(), OptionalActions::Drain, &raw)?;
        Ok(Self(usual))
    }
}

impl Drop for RawMode {
    fn drop(&mut self) {
        let _ = tcsetattr(io::stdin(), OptionalActions::Drain, &self.0);
    }
}

fn window_size() -> WindowSize {
    tcgetwinsize(io::stdout()).map_or([24, 80], |size| [size.ws_row, size.ws_col])
}

pub async fn attach(sandbox: &Sandbox) -> Result<Exit, Failure> {
    let changes = stream::unfold(signal(SignalKind::window_change())?, async |mut changes| {
        changes.recv().await.map(|()| (window_size(), changes))
    });
    let sizes = stream::iter([window_size()]).chain(changes);
    let _raw = RawMode::enter()?;
    let kind = std::env::var("TERM").unwrap_or("xterm".into());
    sandbox.terminal(&kind, (tokio::io::stdin(), tokio::io::stdout()), sizes).await.map_err(Failure::service)
}
