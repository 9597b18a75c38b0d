//! A file's text, and the line and column of any byte in it.

use std::fmt::Display;
use std::io::Read;

use evalq_core::diagnostics::{Diagnostic, excerpt};

use crate::text::{decoded, refuse_code_fence};

pub const MAX_FILE_BYTES: usize = 64 << 20;
/// A place is counted from the nearest mark, since a generated file may be one line of 64 MiB.
const BYTES_PER_MARK: usize = 4096;

pub(crate) struct Source {
    file: String,
    pub text: String,
    /// The line and column at every `BYTES_PER_MARK`.
    marks: Vec<(usize, usize)>,
}

impl Source {
    pub fn decode(file: &str, bytes: &[u8]) -> Result<Self, Diagnostic> {
        if bytes.len() > MAX_FILE_BYTES {
            let message = format!("the file is over {} MiB; keep rows in a file of their own", MAX_FILE_BYTES >> 20);
            return Err(Diagnostic::in_file(file, message));
        }
        let mut text = String::with_capacity(bytes.len());
        if decoded(bytes).read_to_string(&mut text).is_err() {
            return Err(Diagnostic::in_file(file, "the file is not UTF-8 text; save it as UTF-8"));
        }
        refuse_code_fence(text.as_bytes()).map_err(|cause| Diagnostic::in_file(file, cause))?;
        // TOML would keep the carriage returns in a command of several lines.
        let text = text.replace("\r\n", "\n");
        let mut marks = vec![(1, 1)];
        for bytes in text.as_bytes().chunks_exact(BYTES_PER_MARK) {
            marks.extend(marks.last().map(|mark| advance(*mark, bytes)));
        }
        Ok(Self { file: file.to_owned(), text, marks })
    }

    pub fn line_and_column(&self, at: usize) -> (usize, usize) {
        let at = at.min(self.text.len());
        advance(self.marks[at / BYTES_PER_MARK], &self.text.as_bytes()[at - at % BYTES_PER_MARK..at])
    }

    pub fn diagnostic(&self, at: usize, path: &[impl AsRef<str>], message: impl Display) -> Diagnostic {
        let (line, column) = self.line_and_column(at);
        Diagnostic {
            line: Some(line),
            column: Some(column),
            key: key_of(path),
            ..Diagnostic::in_file(&self.file, message)
        }
    }
}

fn advance(place: (usize, usize), bytes: &[u8]) -> (usize, usize) {
    bytes.iter().fold(place, |(line, column), byte| match byte {
        b'\n' => (line + 1, 1),
        // The later bytes of a character.
        0x80..=0xbf => (line, column),
        _ => (line, column + 1),
    })
}

/// Such as `tools.bash.watch[0]` or `sandbox.files."/a.txt"`.
pub(super) fn key_of(path: &[impl AsRef<str>]) -> Option<String> {
    let step = |step: &str| match step {
        "" => ".\"\"".to_owned(),
        _ if step.bytes().all(|byte| byte.is_ascii_digit()) => format!("[{}]", excerpt(step)),
        _ if step.chars().all(|c| c.is_alphanumeric() || "_-$".contains(c)) => format!(".{}", excerpt(step)),
        _ => format!(".\"{}\"", excerpt(step)),
    };
    let key: String = path.iter().map(AsRef::as_ref).map(step).collect();
    (!key.is_empty()).then(|| key.trim_start_matches('.').to_owned())
}
