//! Wall time and peak memory, and the tables that show them.

use std::fmt;
use std::fs::{self, File};
use std::io::{Read, Seek};
use std::process::{Command, Stdio};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use evalq_core::report::RunStatus;
use serde_json::Value;

use crate::support::{Lab, http};

pub struct Measured {
    pub seconds: f64,
    pub megabytes: Option<u64>,
    output: File,
}

impl Measured {
    pub fn json<T: serde::de::DeserializeOwned>(&mut self) -> T {
        let mut text = String::new();
        self.output.rewind().and_then(|()| self.output.read_to_string(&mut text)).unwrap();
        serde_json::from_str(&text).unwrap()
    }

    pub fn run(&mut self) -> RunStatus {
        self.json()
    }
}

impl fmt::Display for Measured {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{}", time(self.seconds))?;
        self.megabytes.filter(|_| self.seconds > 0.05).map_or(Ok(()), |megabytes| write!(out, ", {megabytes} MB"))
    }
}

pub fn time(seconds: f64) -> String {
    if seconds < 1.0 { format!("{:.0} ms", seconds * 1000.0) } else { format!("{seconds:.1} s") }
}

pub fn peak_megabytes(process: u32) -> Option<u64> {
    let status = fs::read_to_string(format!("/proc/{process}/status")).ok()?;
    let kilobytes: u64 = status.split_once("VmHWM:")?.1.split_whitespace().next()?.parse().ok()?;
    Some(kilobytes / 1024)
}

/// Runs a program, which must succeed, to its end.
pub fn process(command: &mut Command) -> Measured {
    let (output, mut errors) = (tempfile::tempfile().unwrap(), tempfile::tempfile().unwrap());
    command.stdin(Stdio::null()).stdout(output.try_clone().unwrap()).stderr(errors.try_clone().unwrap());
    let began = Instant::now();
    let mut child = command.spawn().unwrap();
    let (id, (ended, end)) = (child.id(), mpsc::channel::<()>());
    let watcher = std::thread::spawn(move || {
        let mut peak = None;
        while end.recv_timeout(Duration::from_millis(10)) == Err(RecvTimeoutError::Timeout) {
            peak = peak.max(peak_megabytes(id));
        }
        peak
    });
    let (status, seconds) = (child.wait().unwrap(), began.elapsed().as_secs_f64());
    drop(ended);
    let said = errors.rewind().and_then(|()| std::io::read_to_string(errors)).unwrap();
    assert!(status.success(), "{command:?} ended with {status}: {said}");
    Measured { seconds, megabytes: watcher.join().unwrap(), output }
}

pub fn evalq(lab: &Lab, args: &[&str]) -> Measured {
    process(&mut lab.command(args))
}

pub fn run(lab: &Lab, eval: Value, flags: &[&str]) -> Measured {
    evalq(lab, &[&["run", lab.eval(eval), "--json"], flags].concat())
}

/// The middle one of three.
pub fn median(mut measure: impl FnMut() -> Measured) -> Measured {
    let mut three = [measure(), measure(), measure()];
    three.sort_by(|a, b| a.seconds.total_cmp(&b.seconds));
    let [_, middle, _] = three;
    middle
}

pub fn get(url: &str, token: &str) -> Measured {
    fetch(http().get(url).bearer_auth(token))
}

pub fn fetch(request: reqwest::blocking::RequestBuilder) -> Measured {
    let (mut output, began) = (tempfile::tempfile().unwrap(), Instant::now());
    request.send().unwrap().error_for_status().unwrap().copy_to(&mut output).unwrap();
    Measured { seconds: began.elapsed().as_secs_f64(), megabytes: None, output }
}

/// Filled a column at a time.
#[derive(Default)]
pub struct Table {
    columns: Vec<String>,
    rows: Vec<(String, Vec<String>)>,
}

impl Table {
    pub fn column(&mut self, title: impl ToString) {
        self.columns.push(title.to_string());
    }

    pub fn cell(&mut self, row: &str, value: impl ToString) {
        let at = self.rows.iter().position(|(name, _)| name == row).unwrap_or_else(|| {
            self.rows.push((row.into(), Vec::new()));
            self.rows.len() - 1
        });
        let cells = &mut self.rows[at].1;
        cells.resize(self.columns.len() - 1, String::new());
        cells.push(value.to_string());
    }

    pub fn print(self) {
        println!("| | {} |\n|{}", self.columns.join(" | "), " --- |".repeat(self.columns.len() + 1));
        for (name, mut cells) in self.rows {
            cells.resize(self.columns.len(), String::new());
            println!("| {name} | {} |", cells.join(" | "));
        }
    }
}
