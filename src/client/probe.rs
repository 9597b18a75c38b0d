//! Distinguishes a frozen or unreachable coordinator from a busy one. A plain timeout cannot, since admitting or
//! exporting a large run sends nothing for minutes.

use std::time::Duration;

use axum::body::Body;
use futures::{TryStreamExt, stream};
use reqwest::Url;
use tokio::time::sleep;

/// While a response is awaited, `/healthz` is asked this often, and has twice as long to answer.
const INTERVAL: Duration = Duration::from_secs(5);

pub(super) struct Probe {
    pub http: reqwest::Client,
    pub health: Url,
}

impl Probe {
    pub async fn while_reachable<T>(&self, work: impl Future<Output = T>) -> anyhow::Result<T> {
        let silence = async {
            loop {
                sleep(INTERVAL).await;
                let answer = self.http.get(self.health.clone()).timeout(2 * INTERVAL).send().await;
                // One that is stopping refuses new connections, and still finishes its responses.
                if answer.is_err_and(|error| error.is_timeout()) {
                    break;
                }
            }
        };
        tokio::select! {
            biased;
            done = work => Ok(done),
            () = silence => anyhow::bail!("it has stopped answering"),
        }
    }

    pub fn watch_body(self, body: Body) -> Body {
        Body::from_stream(stream::try_unfold((self, body.into_data_stream()), |(probe, mut chunks)| async move {
            let chunk = probe.while_reachable(chunks.try_next()).await??;
            anyhow::Ok(chunk.map(|chunk| (chunk, (probe, chunks))))
        }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::client::Client;
    use crate::exit::Exit;

    #[tokio::test(start_paused = true)]
    async fn a_coordinator_that_falls_silent_is_given_up_on() {
        let silent = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let server = format!("http://{}", silent.local_addr().unwrap());
        let failure = Client::remote(&server, None).unwrap().status("latest").await.unwrap_err();
        assert_eq!(failure.exit, Exit::Service);

        let http = reqwest::Client::builder().no_proxy().tls_certs_only([]).build().unwrap();
        let unfinished = Body::from_stream(stream::pending::<std::io::Result<Vec<u8>>>());
        let body = Probe { http, health: server.parse().unwrap() }.watch_body(unfinished);
        assert!(axum::body::to_bytes(body, 1).await.unwrap_err().to_string().contains("stopped answering"));
    }
}
