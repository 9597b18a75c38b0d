//! Evals in a scratch folder, read through the public API.

mod assets;
mod samples;
mod upload;

use std::fs;
use std::path::PathBuf;

use evalq_core::sample::Sample;
use tempfile::TempDir;

use super::Submission;
use crate::options::Options;

pub(crate) const EXACT: &str = "scorers: {ok: {type: exact}}";
pub(crate) const PNG: &[u8] = b"\x89PNG\r\n\x1a\n";

pub(crate) struct Folder(TempDir);

impl Folder {
    pub fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) -> &Self {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), content).unwrap();
        self
    }

    /// The errors come as text, without the folder's own path.
    pub fn open(&self, name: &str, options: &Options) -> Result<Vec<Submission>, String> {
        let own = self.path("").display().to_string();
        Submission::from_path(&self.path(name), options)
            .map_err(|diagnostics| diagnostics.to_string().replace(&own, ""))
    }

    /// The eval gets a model, and the `exact` scorer unless it has scorers.
    pub fn sweep(&self, eval: &str, options: &Options) -> Result<Vec<Submission>, String> {
        let scorers = if eval.contains("scorers:") { "" } else { EXACT };
        self.write("eval.yaml", format!("{eval}\nmodel: mock/one\n{scorers}")).open("eval.yaml", options)
    }

    pub fn submit(&self, eval: &str) -> Submission {
        self.sweep(eval, &Options::default()).unwrap().remove(0)
    }

    pub fn samples(&self, eval: &str) -> Vec<Sample> {
        samples_of(&self.submit(eval))
    }

    #[track_caller]
    pub fn refuses(&self, eval: &str, words: &str) -> String {
        let diagnostics = self.sweep(eval, &Options::default()).map(drop).expect_err(eval);
        assert!(diagnostics.contains(words), "expected `{words}` in: {diagnostics}");
        diagnostics
    }
}

pub(crate) fn samples_of(submission: &Submission) -> Vec<Sample> {
    submission.samples().map(|stored| serde_json::from_str(&stored.unwrap().json).unwrap()).collect()
}

/// Each sample as `id|input|target`.
pub(crate) fn brief(samples: &[Sample]) -> Vec<String> {
    let line = |sample: &Sample| {
        let input: Vec<_> = sample.input.messages().iter().map(|message| message.content().to_owned()).collect();
        format!("{}|{}|{}", sample.id, input.join("/"), sample.target.all().join("+"))
    };
    samples.iter().map(line).collect()
}
