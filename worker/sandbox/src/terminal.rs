//! An interactive shell in a sandbox. The guest's own program gives it a terminal, so the image needs only `sh`.

use std::pin::pin;
use std::time::Duration;

use evalq_guest::protocol::{Exit, TERMINAL_FLAG};
use futures::{Stream, StreamExt};
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, copy, split};
use tokio::time::timeout;

use crate::command::{Command, NO_TIMEOUT, Program};
use crate::error::SandboxError;
use crate::sandbox::Sandbox;

/// Rows and columns.
pub type WindowSize = [u16; 2];

/// How long the last of the screen may trail the shell's end.
const LINGER: Duration = Duration::from_secs(2);

impl Sandbox {
    /// Ends when the shell does. `kind` is the terminal's `TERM`, and `sizes` starts with the window's present size.
    pub async fn terminal(
        &self,
        kind: &str,
        (mut keys, mut screen): (impl AsyncRead + Unpin, impl AsyncWrite + Unpin),
        sizes: impl Stream<Item = WindowSize>,
    ) -> Result<Exit, SandboxError> {
        let (port, mut connections) = self.listen().await?;
        // Until a command's process starts its program, it is a copy of the guest.
        let words = vec!["/proc/self/exe".into(), TERMINAL_FLAG.into(), port.to_string()];
        let env = vec![("TERM".into(), kind.into())];
        let mut shell = pin!(self.exec(Command { env, timeout: NO_TIMEOUT, ..Command::new(Program::Words(words)) }));
        let mut carry = pin!(async {
            let ((mut printed, mut typed), mut window) = (split(connections.recv().await?), connections.recv().await?);
            let resize = async {
                let mut sizes = pin!(sizes);
                while let Some(size) = sizes.next().await {
                    let _ = window.write_all(size.map(u16::to_be_bytes).as_flattened()).await;
                }
            };
            let send = async {
                let _ = tokio::join!(copy(&mut keys, &mut typed), resize);
                std::future::pending().await
            };
            tokio::select! {
                shown = copy(&mut printed, &mut screen) => shown.ok(),
                never = send => never,
            }
        });
        let done = tokio::select! {
            done = &mut shell => {
                let _ = timeout(LINGER, carry).await;
                done?
            }
            _ = &mut carry => shell.await?,
        };
        // The shell itself writes only to its terminal.
        match String::from_utf8_lossy(&done.stderr.head).trim() {
            "" => Ok(done.exit),
            why => Err(SandboxError::infrastructure(format!("the sandbox cannot give a shell a terminal: {why}"))),
        }
    }
}
