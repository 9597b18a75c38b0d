//! Splits a Dockerfile into instructions, each with its heredocs.

use std::ops::Range;

use super::words;

pub struct Dockerfile<'a> {
    /// With their endings.
    pub lines: Vec<&'a str>,
    pub escape: char,
    /// The line of the `# syntax` directive, and the image that it names.
    pub syntax: Option<(usize, &'a str)>,
    pub instructions: Vec<Instruction>,
}

pub struct Instruction {
    pub lines: Range<usize>,
    /// In capitals.
    pub keyword: String,
    pub flags: Vec<String>,
    pub arguments: String,
    pub heredocs: Vec<Heredoc>,
}

pub struct Heredoc {
    /// Among the words of the arguments: one, or two for `<< END`.
    pub words: Range<usize>,
    pub name: String,
    pub is_quoted: bool,
    /// Less its leading tabs, after `<<-`.
    pub text: String,
    pub written_text: String,
}

impl<'a> Dockerfile<'a> {
    pub fn parse(text: &'a str) -> Result<Self, String> {
        let lines: Vec<_> = text.trim_start_matches('\u{feff}').split_inclusive('\n').collect();
        let (mut escape, mut syntax) = ('\\', None);
        for (at, (key, value)) in lines.iter().map_while(|line| directive(line)).enumerate() {
            match key.to_ascii_lowercase().as_str() {
                "escape" if value == "`" => escape = '`',
                "syntax" => syntax = Some((at, value.split_whitespace().next().unwrap_or_default())),
                _ => {}
            }
        }
        let (mut file, mut next) = (Self { lines, escape, syntax, instructions: Vec::new() }, 0);
        while let Some(start) = (next..file.lines.len()).find(|&at| !is_blank_or_comment(file.lines[at])) {
            let instruction = file.instruction(start).map_err(|why| format!("line {}: {why}", start + 1))?;
            next = instruction.lines.end;
            file.instructions.push(instruction);
        }
        Ok(file)
    }

    fn instruction(&self, start: usize) -> Result<Instruction, String> {
        let (mut joined, mut end) = (String::new(), start);
        for (at, line) in self.lines.iter().enumerate().skip(start).filter(|(_, line)| !is_blank_or_comment(line)) {
            let line = line.trim_end_matches(['\r', '\n']);
            let continued = line.trim_end_matches([' ', '\t']).strip_suffix(self.escape);
            let continued = continued.filter(|line| !line.ends_with(self.escape));
            joined += continued.unwrap_or(line);
            end = at + 1;
            if continued.is_none() {
                break;
            }
        }
        let (keyword, mut arguments) = words::first(joined.trim_end(), self.escape);
        let mut flags = Vec::new();
        while arguments.starts_with("--") {
            let (flag, rest) = words::first(arguments, self.escape);
            flags.push(flag.to_owned());
            arguments = rest;
        }
        let (keyword, arguments) = (keyword.to_ascii_uppercase(), arguments.to_owned());
        let mut instruction = Instruction { lines: start..end, keyword, flags, arguments, heredocs: Vec::new() };
        if ["RUN", "COPY", "ADD", "ONBUILD"].contains(&instruction.keyword.as_str()) && instruction.list().is_none() {
            self.read_heredocs(&mut instruction)?;
        }
        Ok(instruction)
    }

    fn read_heredocs(&self, instruction: &mut Instruction) -> Result<(), String> {
        let words = words::split(&instruction.arguments, '\\');
        for (at, word) in words.iter().enumerate() {
            let Some(marker) = word.trim_start_matches(|it: char| it.is_ascii_digit()).strip_prefix("<<") else {
                continue;
            };
            let (strips_tabs, marker) = marker.strip_prefix('-').map_or((false, marker), |rest| (true, rest));
            let is_apart = marker.is_empty();
            let marker = if is_apart { words.get(at + 1).copied().unwrap_or_default() } else { marker };
            let name = marker.replace(['"', '\'', '\\'], "");
            if name.is_empty() || marker.contains('<') {
                continue;
            }
            let rest = &self.lines[instruction.lines.end..];
            let stripped = rest.iter().map(|line| if strips_tabs { line.trim_start_matches('\t') } else { line });
            let length = match stripped.clone().position(|line| line.trim_end_matches(['\r', '\n']) == name) {
                Some(length) => length,
                // A shift, as in `$((1 << 4))`.
                None if is_apart => continue,
                None => return Err(format!("no line ends the heredoc `{name:.40}`")),
            };
            instruction.lines.end += length + 1;
            instruction.heredocs.push(Heredoc {
                words: at..at + 1 + usize::from(is_apart),
                name,
                is_quoted: marker.contains(['"', '\'']),
                text: stripped.take(length).collect(),
                written_text: rest[..length].concat(),
            });
        }
        Ok(())
    }
}

impl Instruction {
    /// Its arguments, if they are written as JSON.
    pub fn list(&self) -> Option<Vec<String>> {
        serde_json::from_str(&self.arguments).ok()
    }

    pub fn flag(&self, name: &str) -> Option<&str> {
        self.flags.iter().find_map(|flag| flag.strip_prefix("--")?.strip_prefix(name)?.strip_prefix('='))
    }
}

fn directive(line: &str) -> Option<(&str, &str)> {
    let (key, value) = line.trim_start().strip_prefix('#')?.split_once('=')?;
    key.trim().chars().all(|letter| letter.is_ascii_alphanumeric()).then(|| (key.trim(), value.trim()))
}

fn is_blank_or_comment(line: &str) -> bool {
    matches!(line.trim_start().chars().next(), None | Some('#'))
}
