//! Ctrl-C and SIGTERM.

use std::io;

use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;

/// The token is cancelled by the first signal, which asks for an orderly stop. A second Ctrl-C ends the process at once.
pub fn stop_requested() -> io::Result<CancellationToken> {
    let (mut interrupts, mut terminations) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    let stop = CancellationToken::new();
    let requested = stop.clone();
    tokio::spawn(async move {
        loop {
            tokio::select! {
                _ = interrupts.recv() => if requested.is_cancelled() { std::process::exit(130) },
                // A supervisor may well repeat itself, and has SIGKILL for when it runs out of patience.
                _ = terminations.recv() => {}
            }
            requested.cancel();
        }
    });
    Ok(stop)
}
