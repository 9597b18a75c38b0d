//! Rewrites a Dockerfile so that the BuildKit in any Docker from 20.10 on builds what a current one would.
//!
//! A heredoc becomes the command or the file that BuildKit makes of it. Every other line stays as it is written, and
//! keeps its number. What has no equivalent is refused.

use std::collections::HashMap;

use bollard::models::ImageConfig;
use evalq_core::plan::BuildOptions;

use super::dockerfile::{Dockerfile, Heredoc, Instruction};
use super::words::{self, Variables};

/// The folder that is added to a context, for the new Dockerfile and its heredocs.
pub const ADDED: &str = ".evalq-build";
/// The context once more, for a `COPY . …` that must not see what was added.
pub const CLEAN_CONTEXT: &str = ".evalq-build/context";
/// BuildKit reads no line of 64 KiB.
const LINE_BYTES: usize = 60_000;

pub struct Builder {
    /// As Docker names it, such as `amd64`.
    pub architecture: String,
    /// Before Docker 23.
    pub is_old: bool,
}

#[derive(Default)]
pub struct Rewritten {
    pub text: String,
    /// Whether the build needs `text` in place of the file that was written.
    pub differs: bool,
    /// Each with its path in the context and its mode.
    pub files: Vec<(String, u32, String)>,
    pub needs_clean_context: bool,
    /// What the build reads from a registry or the host.
    pub images: Vec<String>,
}

#[derive(Clone)]
struct Stage {
    variables: Variables,
    shell: Vec<String>,
}

struct Rewriter<'a> {
    builder: &'a Builder,
    options: &'a BuildOptions,
    bases: &'a HashMap<String, ImageConfig>,
    escape: char,
    /// The arguments before the first `FROM`.
    global: Variables,
    stages: Vec<(Option<String>, Stage)>,
    out: Rewritten,
}

/// `bases` has the `images` that a first call gave. They decide only variables and shells.
pub fn rewrite(
    text: &str,
    options: &BuildOptions,
    builder: &Builder,
    bases: &HashMap<String, ImageConfig>,
) -> Result<Rewritten, String> {
    let file = Dockerfile::parse(text)?;
    let global = automatic_arguments(&builder.architecture);
    let mut rewriter = Rewriter {
        builder,
        options,
        bases,
        escape: file.escape,
        global,
        stages: Vec::new(),
        out: Rewritten::default(),
    };
    let mut lines: Vec<String> = file.lines.iter().map(|&line| line.into()).collect();
    // The daemon has the standard frontend built in, and so needs no registry for it.
    let is_built_in = |image: &str| {
        let name = image.trim_start_matches("docker.io/").split([':', '@']).next();
        name == Some("docker/dockerfile") && (builder.is_old || !image.contains("labs"))
    };
    let frontend = file.syntax.filter(|(_, image)| !is_built_in(image)).map(|(_, image)| image.to_owned());
    for instruction in &file.instructions {
        let new = rewriter.instruction(instruction);
        if let Some(new) = new.map_err(|why| format!("line {}: {why}", instruction.lines.start + 1))? {
            let padding = instruction.lines.len().saturating_sub(new.lines().count());
            lines[instruction.lines.clone()].fill(String::new());
            lines[instruction.lines.start] = new + &"\n".repeat(padding + 1);
        }
    }
    let mut out = rewriter.out;
    if let (Some((at, _)), None) = (file.syntax, &frontend) {
        // A blank line in its place would hide the directives after it.
        let first = file.instructions.first().map_or(at, |first| first.lines.start);
        lines[at].clear();
        lines[first].insert(0, '\n');
        out.differs = true;
    }
    out.images.extend(frontend);
    Ok(Rewritten { text: lines.concat(), ..out })
}

fn automatic_arguments(architecture: &str) -> Variables {
    let platform = format!("linux/{architecture}");
    let values = [("PLATFORM", platform.as_str()), ("OS", "linux"), ("ARCH", architecture), ("VARIANT", "")];
    let named = |side| values.map(|(name, value)| (format!("{side}{name}"), Ok(value.to_owned())));
    ["TARGET", "BUILD"].into_iter().flat_map(named).collect()
}

impl Rewriter<'_> {
    /// What to write in its place, if anything.
    fn instruction(&mut self, it: &Instruction) -> Result<Option<String>, String> {
        self.out.differs |= !it.heredocs.is_empty();
        match it.keyword.as_str() {
            "FROM" => self.start_stage(it),
            "ARG" | "ENV" => self.define(it),
            "SHELL" => self.stages.last_mut().into_iter().zip(it.list()).for_each(|((_, it), shell)| it.shell = shell),
            "RUN" => return self.run(it),
            "COPY" | "ADD" => return self.copy(it),
            _ if !it.heredocs.is_empty() => return Err("evalq does not support a heredoc in `ONBUILD`".into()),
            _ => {}
        }
        Ok(None)
    }

    fn variables(&self) -> &Variables {
        self.stages.last().map_or(&self.global, |(_, stage)| &stage.variables)
    }

    fn expand(&self, word: &str) -> Result<String, String> {
        words::expand(word, self.escape, self.variables())
    }

    /// The stage of that name, or else the start of one from the image.
    fn source(&mut self, name: &str) -> Stage {
        let is_named = |own: &Option<String>| own.as_ref().is_some_and(|own| own.eq_ignore_ascii_case(name));
        if let Some((_, stage)) = self.stages.iter().find(|(own, _)| is_named(own)) {
            return stage.clone();
        } else if !["", "scratch"].contains(&name) && name.parse::<usize>().is_err() {
            self.out.images.push(name.into());
        }
        let ImageConfig { env, shell, .. } = self.bases.get(name).cloned().unwrap_or_default();
        let usual = ("PATH", evalq_guest::protocol::DEFAULT_PATH);
        let pairs = [usual].into_iter().chain(env.iter().flatten().filter_map(|pair| pair.split_once('=')));
        let variables = pairs.map(|(name, value)| (name.into(), Ok(value.into()))).collect();
        let shell = shell.filter(|shell| !shell.is_empty()).unwrap_or_else(|| vec!["/bin/sh".into(), "-c".into()]);
        Stage { variables, shell }
    }

    fn start_stage(&mut self, it: &Instruction) {
        let mut words = it.arguments.split_whitespace();
        let base = words::expand(words.next().unwrap_or_default(), self.escape, &self.global);
        let stage = self.source(&base.unwrap_or_default());
        self.stages.push((words.nth(1).map(String::from), stage));
    }

    fn define(&mut self, it: &Instruction) {
        let (first, rest) = words::first(&it.arguments, self.escape);
        if it.keyword == "ENV" && !first.contains('=') {
            return self.set([(first, self.expand(rest))]);
        }
        let pairs = words::split(&it.arguments, self.escape).into_iter();
        let pairs = pairs.map(|word| word.split_once('=').map_or((word, None), |(name, value)| (name, Some(value))));
        if it.keyword == "ENV" {
            // Every value sees the variables as they were before the line.
            let values: Vec<_> = pairs.map(|(name, value)| (name, self.expand(value.unwrap_or_default()))).collect();
            return self.set(values);
        }
        for (name, default) in pairs {
            let given = self.options.args.get(name).cloned().map(Ok);
            let value = given.or(default.map(|it| self.expand(it))).or_else(|| self.global.get(name).cloned());
            self.set(value.map(|value| (name, value)));
        }
    }

    fn set<'n>(&mut self, values: impl IntoIterator<Item = (&'n str, Result<String, String>)>) {
        let variables = self.stages.last_mut().map_or(&mut self.global, |(_, stage)| &mut stage.variables);
        variables.extend(values.into_iter().map(|(name, value)| (name.to_owned(), value)));
    }

    fn run(&mut self, it: &Instruction) -> Result<Option<String>, String> {
        let mut flags = it.flags.clone();
        for mount in flags.iter_mut().filter(|flag| flag.starts_with("--mount=")) {
            if self.builder.is_old && mount.contains('$') {
                *mount = self.expand(mount)?;
            }
            mount.split([',', '=']).skip_while(|&part| part != "from").nth(1).map(|name| self.source(name));
        }
        let mut shell = self.stages.last().map(|(_, stage)| stage.shell.clone()).unwrap_or_default();
        let is_alone = |heredoc: &Heredoc| heredoc.words.len() == words::split(&it.arguments, '\\').len();
        shell.push(match &it.heredocs[..] {
            [] if flags == it.flags => return Ok(None),
            [] => {
                self.out.differs = true;
                return Ok(Some(format!("RUN {} {}", flags.join(" "), it.arguments)));
            }
            [script] if is_alone(script) && script.written_text.starts_with("#!") => {
                let folder = self.add_file(script, 0o755, script.text.clone())?;
                flags.push(format!("--mount=type=bind,source={folder},target=/dev/pipes"));
                format!("/dev/pipes/{}", script.name)
            }
            [script] if is_alone(script) => script.text.clone(),
            all => all.iter().fold(it.arguments.clone(), |text, it| format!("{text}\n{}{}", it.written_text, it.name)),
        });
        Ok(Some(self.line("RUN", &flags, &shell)))
    }

    fn copy(&mut self, it: &Instruction) -> Result<Option<String>, String> {
        let mut flags = it.flags.clone();
        if self.builder.is_old {
            // It only changes how layers are cached.
            flags.retain(|flag| !["--link", "--link=true", "--link=false"].contains(&flag.as_str()));
            if let Some(mode) = it.flag("chmod").map(|mode| self.expand(mode)).transpose()? {
                u32::from_str_radix(&mode, 8).map_err(|_| format!("`--chmod={mode:.40}` needs a later Docker"))?;
                flags.retain(|flag| !flag.starts_with("--chmod="));
                flags.push(format!("--chmod={mode}"));
            }
        }
        let flags_differ = flags.len() != it.flags.len() || flags.iter().any(|flag| !it.flags.contains(flag));
        self.out.differs |= flags_differ;
        let written: Vec<_> = match it.list() {
            Some(list) => list,
            None if it.heredocs.is_empty() => it.arguments.split_whitespace().map(String::from).collect(),
            None => words::split(&it.arguments, '\\').into_iter().map(String::from).collect(),
        };
        let (mut paths, from) = (Vec::new(), it.flag("from").map(|name| self.source(name)));
        for (at, word) in written.iter().enumerate() {
            match it.heredocs.iter().find(|heredoc| heredoc.words.contains(&at)) {
                Some(_) if from.is_some() || at + 1 == written.len() => {
                    return Err("a heredoc cannot be the destination, or go with `--from`".into());
                }
                Some(heredoc) if heredoc.words.start == at => {
                    let text = &heredoc.text;
                    let text =
                        if heredoc.is_quoted { text.clone() } else { words::expand_heredoc(text, self.variables())? };
                    paths.push(format!("{}/{}", self.add_file(heredoc, 0o644, text)?, heredoc.name));
                }
                Some(_) => {}
                None if from.is_some() || at + 1 == written.len() => paths.push(word.clone()),
                None => paths.push(self.in_context(word)?),
            }
        }
        Ok((flags_differ || paths != written).then(|| self.line(&it.keyword, &flags, &paths)))
    }

    /// A source that could take in what was added to the context is read from the clean copy.
    fn in_context(&mut self, word: &str) -> Result<String, String> {
        let path = self.expand(word).unwrap_or_else(|_| word.into());
        let is_git = path.starts_with("git@") || path.split('#').next().is_some_and(|it| it.ends_with(".git"));
        if self.builder.is_old && is_git && path.contains(':') {
            return Err("`ADD` of a git repository needs Docker 23 or later".into());
        }
        let top = path.split('/').find(|part| !matches!(*part, "" | "."));
        if top.is_some_and(|top| !top.contains(['*', '?', '['])) {
            return Ok(word.into());
        }
        self.out.needs_clean_context = true;
        Ok(format!("{CLEAN_CONTEXT}/{word}"))
    }

    /// Gives the file's folder.
    fn add_file(&mut self, Heredoc { name, .. }: &Heredoc, mode: u32, text: String) -> Result<String, String> {
        if name.starts_with('.') || !name.chars().all(|letter| letter.is_alphanumeric() || "_-.".contains(letter)) {
            return Err(format!("the heredoc `{name:.40}` needs a plain name, such as `END`"));
        }
        let folder = format!("{ADDED}/{}", self.out.files.len());
        self.out.files.push((format!("{folder}/{name}"), mode, text));
        Ok(folder)
    }

    /// With the arguments as JSON, in which no line can begin as a comment or end in an escaped backslash.
    fn line(&self, keyword: &str, flags: &[String], arguments: &[String]) -> String {
        let json = serde_json::Value::from(arguments).to_string();
        let json = json.replace("\\\\", "\\u005c").replace('#', "\\u0023").replace('`', "\\u0060");
        let (mut line, mut rest) = ([&[keyword.into()], flags].concat().join(" ") + " ", json.as_str());
        while rest.len() > LINE_BYTES {
            let part = rest[..rest.floor_char_boundary(LINE_BYTES)].trim_end_matches('\\');
            line += &format!("{part}{}\n", self.escape);
            rest = &rest[part.len()..];
        }
        line + rest
    }
}
