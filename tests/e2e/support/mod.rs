//! What the end-to-end tests share. Everything here blocks, and cleans up when it is dropped.

pub mod cluster;
mod collector;
mod lab;
pub mod limited;
pub mod markdown;
pub mod model;
pub mod process;
mod relay;
mod sandboxes;
pub mod script;
pub mod server;
mod services;

use std::time::{Duration, Instant};

use evalq_core::transcript::{Message, ToolResult};
use evalq_core::trial::TrialRecord;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

pub use self::cluster::Cluster;
pub use self::collector::Collector;
pub use self::lab::{API_KEY, Lab};
pub use self::model::{GENERIC_ANSWER, OUTPUT_TOKENS};
pub use self::process::Process;
pub use self::sandboxes::{RUNTIMES, containers};
pub use self::script::{bash, call, say, script, submit};
pub use self::server::free_address;
pub use self::services::{Service, Services};

/// Long enough for a lease to expire on a busy machine. Only a failing test waits it out.
const TIMEOUT: Duration = Duration::from_secs(120);

#[track_caller]
pub fn until(what: &str, mut holds: impl FnMut() -> bool) {
    until_some(what, || holds().then_some(()));
}

#[track_caller]
pub fn until_some<T>(what: &str, mut look: impl FnMut() -> Option<T>) -> T {
    let started = Instant::now();
    loop {
        if let Some(found) = look() {
            return found;
        }
        assert!(started.elapsed() < TIMEOUT, "not within {TIMEOUT:?}: {what}");
        std::thread::sleep((started.elapsed() / 10).clamp(Duration::from_millis(1), Duration::from_millis(200)));
    }
}

pub fn http() -> reqwest::blocking::Client {
    evalq_core::tls::install_tls_provider();
    reqwest::blocking::Client::builder().no_proxy().tls_certs_only([]).timeout(TIMEOUT).build().unwrap()
}

/// The body of a page that answers with success.
pub fn get(url: &str) -> Option<String> {
    http().get(url).send().ok()?.error_for_status().ok()?.text().ok()
}

/// A Docker image with Debian, python3 and procps.
pub fn test_image() -> String {
    std::env::var("EVALQ_TEST_IMAGE").unwrap_or_else(|_| "evalq-test:latest".into())
}

/// A Python with the packages that the tests and examples import.
pub fn test_python() -> String {
    std::env::var("EVALQ_TEST_PYTHON").expect("EVALQ_TEST_PYTHON is not set; `scripts/test` sets it")
}

/// The same bytes each time, which do not compress.
pub fn noise(bytes: u64) -> Vec<u8> {
    let mut noise = vec![0; bytes as usize];
    StdRng::seed_from_u64(1).fill_bytes(&mut noise);
    noise
}

/// Noise that starts as a PNG does.
pub fn png(bytes: u64) -> Vec<u8> {
    [&b"\x89PNG\r\n\x1a\n"[..], &noise(bytes)].concat()
}

pub fn tool_results(trial: &TrialRecord) -> Vec<&ToolResult> {
    let results = trial.messages.iter().filter_map(|message| match message {
        Message::Tool(result) => Some(result),
        _ => None,
    });
    results.collect()
}
