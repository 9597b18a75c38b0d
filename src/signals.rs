//! Ctrl-C and SIGTERM.

use std::io;
use std::sync::OnceLock;

use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;

/// The token is cancelled by the first signal, which asks for an orderly stop. A second Ctrl-C ends the process at
/// once.
pub fn stop_requested() -> io::Result<CancellationToken> {
    static STOP: OnceLock<CancellationToken> = OnceLock::new();
    if let Some(stop) = STOP.get() {
        return Ok(stop.clone());
    }
    let (mut interrupts, mut terminations) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    let stop = STOP.get_or_init(CancellationToken::new).clone();
    let requested = stop.clone();
    tokio::spawn(async move {
        loop {
            let name = tokio::select! {
                _ = interrupts.recv() => "SIGINT",
                _ = terminations.recv() => "SIGTERM",
            };
            // A supervisor may well repeat its SIGTERM, and has SIGKILL to force a stop.
            if !requested.is_cancelled() {
                tracing::info!("stopping on {name}");
                requested.cancel();
            } else if name == "SIGINT" {
                tracing::warn!("exiting at once on SIGINT");
                std::process::exit(130);
            }
        }
    });
    Ok(stop)
}
