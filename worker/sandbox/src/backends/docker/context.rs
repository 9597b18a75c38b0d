//! Applies a build context's `.dockerignore`. Docker leaves that to its clients, and builds from all that it is sent.

use std::fs::File;
use std::io::{self, BufReader, BufWriter, Read, Seek};
use std::path::Path;

use regex::Regex;
use tar::{Archive, Builder};

const IGNORE_FILE: &str = ".dockerignore";

/// A copy of the tar, less what it asks to have left out.
pub fn without_ignored(context: &Path) -> io::Result<File> {
    let open = || File::open(context).map(|file| Archive::new(BufReader::new(file)));
    let mut text = Vec::new();
    for entry in open()?.entries_with_seek()? {
        let mut entry = entry?;
        if entry.path()? == Path::new(IGNORE_FILE) {
            entry.read_to_end(&mut text)?;
        }
    }
    let rules = Rules::parse(&String::from_utf8_lossy(&text))?;

    let mut copy = Builder::new(BufWriter::new(tempfile::tempfile()?));
    for entry in open()?.entries_with_seek()? {
        let entry = entry?;
        let (mut header, path) = (entry.header().clone(), entry.path()?.into_owned());
        match entry.link_name()? {
            _ if rules.ignore(&path.to_string_lossy()) => {}
            Some(target) => copy.append_link(&mut header, path, target)?,
            None => copy.append_data(&mut header, path, entry)?,
        }
    }
    let mut file = copy.into_inner()?.into_inner()?;
    file.rewind().map(|()| file)
}

/// Each pattern, and whether it ignores what it matches or brings that back.
struct Rules(Vec<(Regex, bool)>);

impl Rules {
    fn parse(text: &str) -> io::Result<Self> {
        let lines = text.trim_start_matches('\u{feff}').lines().filter(|line| !line.starts_with('#')).map(str::trim);
        let rule = |line: &str| {
            let (pattern, ignores) = line.strip_prefix('!').map_or((line, true), |rest| (rest.trim(), false));
            let invalid =
                |_| io::Error::new(io::ErrorKind::InvalidData, format!("{IGNORE_FILE} has a bad line: {line}"));
            Ok((Regex::new(&expression(pattern)).map_err(invalid)?, ignores))
        };
        lines.map(rule).collect::<io::Result<_>>().map(Self)
    }

    /// The last match decides. Docker needs the two files that steer the build, and drops them itself if asked to.
    fn ignore(&self, path: &str) -> bool {
        let last_match = self.0.iter().rfind(|(pattern, _)| pattern.is_match(path));
        last_match.is_some_and(|(_, ignores)| *ignores) && !["Dockerfile", IGNORE_FILE].contains(&path)
    }
}

/// A pattern starts at the top of the context, and one that matches a folder matches all that is in it.
fn expression(pattern: &str) -> String {
    let pattern = Vec::from_iter(pattern.split('/').filter(|part| !matches!(*part, "" | "."))).join("/");
    let (mut expression, mut letters) = (String::new(), pattern.chars().peekable());
    while let Some(letter) = letters.next() {
        expression += &match letter {
            '*' if letters.next_if_eq(&'*').is_none() => "[^/]*".into(),
            '*' if letters.next_if_eq(&'/').is_some() => "(.*/)?".into(),
            '*' => ".*".into(),
            '?' => "[^/]".into(),
            '[' => format!("[{}]", String::from_iter(letters.by_ref().take_while(|&letter| letter != ']'))),
            '\\' => regex::escape(&String::from_iter(letters.next())),
            _ => regex::escape(&letter.to_string()),
        };
    }
    format!("^{expression}(/|$)")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn patterns_mean_what_they_do_to_docker() {
        let rules =
            Rules::parse("# a\n\n*.md\n!README.md\n/solution/\r\n**/*.py[co]\nte?t/**\n./x\\*\nDocker*").unwrap();
        for path in ["a.md", "solution", "solution/a/b", "a.pyc", "a/b/c.pyo", "test/a", "x*", "Dockerfile.old"] {
            assert!(rules.ignore(path), "{path}");
        }
        for path in ["# a", "README.md", "docs/a.md", "a/solution", "solutions", "a.py", "xy", "Dockerfile"] {
            assert!(!rules.ignore(path), "{path}");
        }
    }
}
