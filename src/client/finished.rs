//! Reads a run's trials as they finish, each once, however often the connection breaks.

use std::io;
use std::time::Duration;

use evalq_core::report::RunStatus;
use evalq_core::trial::RunId;
use tokio::io::AsyncBufReadExt;
use tokio::time::{Instant, sleep};

use super::{ApiCall, Client};
use crate::exit::Failure;

const RETRY_DELAY: Duration = Duration::from_millis(250);
/// A response that breaks sooner than this, with no trial in it, has failed. A later break may be an idle timeout.
const QUICK_BREAK: Duration = Duration::from_secs(2);
const MAX_QUICK_BREAKS: u32 = 40;

impl Client {
    /// Gives `take` each trial's cursor, and its JSON from the first key on. Returns when the run stops.
    pub async fn finished_trials(
        &self,
        id: &RunId,
        mut after: u32,
        mut take: impl FnMut(u32, &str) -> io::Result<()>,
    ) -> Result<RunStatus, Failure> {
        let (client, mut breaks) = (self.with_long_retries(), 0);
        loop {
            let (run, before) = (client.status(&id.0).await?, after);
            let mut lines = client.stream(ApiCall::get(&["runs", &id.0, "follow"]).query([("after", after)])).await?;
            let (began, mut line) = (Instant::now(), String::new());
            let ending = loop {
                line.clear();
                match lines.read_line(&mut line).await {
                    Ok(0) => break Ok(()),
                    Ok(_) if !line.ends_with('\n') => break Err(io::Error::other("the response was cut short")),
                    Ok(_) => {
                        let split = without_cursor(&line);
                        let (cursor, rest) =
                            split.ok_or_else(|| Failure::service("the response is not a coordinator's"))?;
                        take(cursor, rest)?;
                        after = cursor;
                    }
                    Err(error) => break Err(error),
                }
            };
            // A proxy may end a response as if it were whole. Only an empty one about a stopped run proves the end.
            match ending {
                Ok(()) if after == before && self.has_stopped(&run) => return Ok(run),
                _ if after != before || began.elapsed() > QUICK_BREAK => breaks = 0,
                Err(error) if breaks >= MAX_QUICK_BREAKS => return Err(Failure::service(error)),
                _ => {
                    sleep(RETRY_DELAY * breaks.min(1)).await;
                    breaks += 1;
                }
            }
        }
    }
}

/// The cursor is the first key, so that no transcript has to be parsed to find it.
fn without_cursor(line: &str) -> Option<(u32, &str)> {
    let (cursor, rest) = line.strip_prefix(r#"{"cursor":"#)?.split_once(',')?;
    Some((cursor.parse().ok()?, rest.trim_end()))
}
