//! Reads in a command's output which programs and modules it did not find, or that its own text has a mistake.

use std::sync::LazyLock;

use bytes::Bytes;
use indexmap::IndexSet;
use regex::Regex;

use crate::sandboxes::{Command, Exit, Output, Program};

/// The agent's work may print any number.
const MOST_NAMES: usize = 8;

const HAS_PROGRAM: &str = r#"command -v "$EVALQ_NAME""#;
const HAS_PYTHON_MODULE: &str = r#"python3 -c 'import os; __import__(os.environ["EVALQ_NAME"])'"#;

/// How shells and interpreters word it, each with a command that succeeds if a sandbox has `$EVALQ_NAME`.
const WORDINGS: [(&str, Option<&str>); 20] = [
    (r"(?m): ([^\s:/]+): (?:command )?not found\r?$", Some(HAS_PROGRAM)),
    (r"(?m)\b(?:env|exec|xargs|nohup): (?:can't execute )?['‘]?([^\s:/'‘’]+)['’]?: No such file", Some(HAS_PROGRAM)),
    (r"failed to run command ['‘]([^\s'‘’]+)['’]: No such file", Some(HAS_PROGRAM)),
    (r"child_exception_type.*\s+FileNotFoundError: .*: '([^'/]+)'", Some(HAS_PROGRAM)),
    (r"(?m)^make(?:\[\d+\])?: ([^\s:/]+): (?:No such file|Command not found)", Some(HAS_PROGRAM)),
    (r"No module named '?([\w.]+)", Some(HAS_PYTHON_MODULE)),
    (r"cannot import name '(\w+)'(?: from '[\w.]+' \((?<file>/[^)\n]+)\))?", None),
    (r"(?m)^\S*sh: (?:line )?(?:\d+: )?(\S*/\S+): (?:not found|No such file)", None),
    (r"(?m)^\S*sh: (?:line )?(?:\d+: )?(\S*/\S+): (?:Permission denied|cannot execute)", None),
    (r"(?m)^\S*sh: (?:0: cannot open )?([^\s:]+): No such file", None),
    (r"can't open (?:file '|perl script .)([^'\x22]+)", None),
    (r"Cannot find (?:module|package) '([^']+)'", None),
    (r"cannot load such file -- (\S+)", None),
    (r"Can't locate (\S+) in @INC", None),
    (r"there is no package called ['‘]([\w.]+)", None),
    (r"Could not find or load main class (\S+)", None),
    (r"(\S+): cannot open shared object file", None),
    // A mistake in the text of `run` or `script`, which is under /dev while it runs.
    (r#"File "(?:<string>|/dev/[^"]+)", line \d+.*\n(?:    .*\n)*((?:Syntax|Indentation|Tab|Name)Error: .*)"#, None),
    (r"(?m)^(?:\S*sh: -c|/dev/\S+): line \d+: (syntax error.*|unexpected EOF.*)", None),
    (r"(?m)^(?:\S*sh|/dev/\S+): \d+: (Syntax error.*)", None),
];

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Missing {
    pub name: String,
    /// A place in `WORDINGS`. A file that is there but cannot be run is not one that is absent.
    wording: Option<usize>,
    /// A Python file lacks it that is neither Python's, an installed package's, nor under `/tests`.
    pub is_in_project: bool,
}

/// The exit code of a shell that cannot find a program.
const NOT_FOUND: i32 = 127;

pub fn in_output(done: &Output) -> Vec<Missing> {
    let named = in_text(&super::with_line(super::text(&done.stderr), super::text(&done.stdout)));
    if named.is_empty() && done.exit == Exit::Code(NOT_FOUND) {
        return vec![Missing {
            name: format!("a program that it does not name (exit code {NOT_FOUND})"),
            wording: None,
            is_in_project: false,
        }];
    }
    named
}

fn in_text(text: &str) -> Vec<Missing> {
    static PATTERNS: LazyLock<Vec<Option<Regex>>> =
        LazyLock::new(|| WORDINGS.iter().map(|(pattern, _)| Regex::new(pattern).ok()).collect());
    if text.is_empty() {
        return Vec::new();
    }
    let is_foreign =
        |file: &str| file.starts_with("/tests/") || file.contains("/lib/python") || file.contains("-packages/");
    let found = PATTERNS.iter().enumerate().flat_map(|(wording, pattern)| {
        let matches = pattern.iter().flat_map(|pattern| pattern.captures_iter(text)).take(MOST_NAMES);
        matches.map(move |found| Missing {
            name: found[1].into(),
            wording: Some(wording),
            is_in_project: found.name("file").is_some_and(|file| !is_foreign(file.as_str())),
        })
    });
    IndexSet::<_>::from_iter(found).into_iter().take(MOST_NAMES).collect()
}

impl Missing {
    fn check(&self) -> Option<&'static str> {
        WORDINGS[self.wording?].1
    }

    /// Whether it is a program on the `PATH` or a Python module, and `command` has no file of that name to import.
    pub fn needs_installing(&self, command: &Command) -> bool {
        self.check().is_some() && !String::from_utf8_lossy(&source(command)).contains(&format!("{}.py", self.name))
    }

    /// Whether `text` has the name, or the last part of its path, as a word.
    pub fn is_named_in(&self, text: &str) -> bool {
        let name = self.name.rsplit('/').next().unwrap_or_default();
        let is_word = |next: Option<char>| next.is_some_and(|next| next.is_alphanumeric() || next == '_');
        text.match_indices(name)
            .any(|(at, _)| !is_word(text[..at].chars().next_back()) && !is_word(text[at + name.len()..].chars().next()))
    }

    /// A command that succeeds if `command` or one of `files` has the name as a word, and the sandbox lacks it.
    pub fn probe<'a>(&self, command: &Command, files: impl Iterator<Item = &'a String>) -> Option<Command> {
        let files = shlex::try_join(files.map(String::as_str)).ok()?;
        let script = format!(r#"grep -rqsFw -e "$EVALQ_NAME" -- - {files} && ! {}"#, self.check()?);
        let env = command.env.iter().cloned().chain([("EVALQ_NAME".into(), self.name.clone())]).collect();
        Some(Command { program: Program::Shell(script), stdin: source(command), env, ..command.clone() })
    }
}

fn source(command: &Command) -> Bytes {
    match &command.program {
        Program::Shell(text) | Program::LoginShell(text) => text.clone().into(),
        Program::Words(words) => words.join(" ").into(),
        Program::Script { content, .. } => content.clone(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_wording_gives_its_name() {
        let cases = [
            ("bash: line 1: grader: command not found", "grader"),
            ("sh: 1: grader: not found\r", "grader"),
            ("/usr/bin/env: ‘ruby’: No such file or directory", "ruby"),
            ("timeout: failed to run command 'lean': No such file or directory", "lean"),
            ("ModuleNotFoundError: No module named 'scipy.stats'", "scipy.stats"),
            ("/usr/bin/python3: No module named pytest", "pytest"),
            ("ImportError: cannot import name 'solve' from 'solution'", "solve"),
            ("bash: line 1: ./check: Permission denied", "./check"),
            ("bash: test.sh: No such file or directory", "test.sh"),
            ("python3: can't open file '/workspace/check.py': [Errno 2]", "/workspace/check.py"),
            ("raise child_exception_type(a, b)\nFileNotFoundError: [Errno 2] No such file or directory: 'z3'", "z3"),
            ("make[1]: gcc: No such file or directory", "gcc"),
            ("  File \"<string>\", line 1\n    if x\n       ^\nSyntaxError: expected ':'", "SyntaxError: expected ':'"),
            ("bash: -c: line 2: syntax error: unexpected end of file", "syntax error: unexpected end of file"),
            ("/dev/run/check.sh: 3: Syntax error: end of file", "Syntax error: end of file"),
            ("Error: Cannot find module 'jest'", "jest"),
            ("cannot load such file -- rspec (LoadError)", "rspec"),
            ("Can't locate JSON.pm in @INC", "JSON.pm"),
            ("there is no package called ‘testthat’", "testthat"),
            ("Error: Could not find or load main class Grader", "Grader"),
            ("z3: error while loading shared libraries: libz3.so: cannot open shared object file", "libz3.so"),
        ];
        for (line, name) in cases {
            let names = Vec::from_iter(in_text(&format!("first\n{line}\nlast")).into_iter().map(|it| it.name));
            assert_eq!(names, [name], "{line}");
        }
    }

    #[test]
    fn missing_data_and_failed_tests_name_nothing() {
        assert_eq!(in_text("cat: answer.txt: No such file or directory\nAssertionError: key not found\n"), []);
    }

    #[test]
    fn a_name_is_a_whole_word() {
        let missing = Missing { name: "/app/run".into(), wording: None, is_in_project: false };
        assert!(missing.is_named_in("Write `run`.") && !missing.is_named_in("running a rerun"));
    }
}
