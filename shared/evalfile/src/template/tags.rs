//! Splits Jinja into tags and tokens, and bounds their number. The engine compiles a chain of operators or of `elif`s,
//! and drops a nested value, by recursion with no limit of its own. All other syntax errors are left to it.

use super::{Code, TemplateError};
use crate::text::{is_in_word, quoted_length};

/// Each takes far more memory compiled than written.
const MAX_TOKENS: usize = 100_000;
/// Names and operators in one tag. Literals do not count.
const MAX_TERMS: usize = 256;
/// The same in all `{% … %}` tags together, since each can wrap what the last one set.
const MAX_STATEMENT_TERMS: usize = 1024;
const MAX_ELIFS: usize = 128;

/// A word, a literal, a mark, or a pair of brackets with the tokens between them.
pub(super) struct Token<'a> {
    pub text: &'a str,
    pub start: usize,
    pub inner: Vec<Token<'a>>,
}

impl Token<'_> {
    pub fn end(&self) -> usize {
        self.start + self.text.len()
    }

    pub fn is_literal(&self) -> bool {
        self.text.starts_with(|first: char| first.is_ascii_digit() || matches!(first, '"' | '\''))
    }

    /// Whether a value can start with it.
    pub fn is_atom(&self) -> bool {
        self.text.starts_with(|first| is_in_word(first) || "\"'([{".contains(first))
    }
}

/// The tags of a template, each as a token that holds its own, and the count of all tokens. An expression is one tag.
pub(super) fn read(code: &str, kind: Code) -> Result<(Vec<Token<'_>>, usize), TemplateError> {
    let (mut lexer, mut tags) = (Lexer { code, ..Lexer::default() }, Vec::new());
    if kind != Code::Template {
        tags.push(Token { text: "", start: 0, inner: lexer.tokens(&[])? });
    }
    while let Some(start) = code[lexer.at..].find('{').map(|offset| lexer.at + offset) {
        let (opening, inside) = code[start..].split_at_checked(2).unwrap_or_default();
        let after = match (opening, after_tag("raw", inside)) {
            ("{#", _) => inside.split_once("#}").map(|(_, after)| after),
            ("{%", Some(raw)) => raw.match_indices("{%").find_map(|(at, _)| after_tag("endraw", &raw[at + 2..])),
            ("{%" | "{{", _) => {
                let closings = if opening == "{%" { ["%}", "-%}", "+%}"] } else { ["}}", "-}}", "+}}"] };
                (lexer.at, lexer.terms) = (code.len() - unmarked(inside).len(), 0);
                lexer.in_statement = opening == "{%";
                lexer.count += 1;
                let inner = lexer.tokens(&closings)?;
                tags.push(Token { text: &code[start..lexer.at], start, inner });
                continue;
            }
            _ => Some(&code[start + 1..]),
        };
        lexer.at = code.len() - after.map_or(0, str::len);
    }
    Ok((tags, lexer.count))
}

/// Without the mark that controls the space around a tag.
fn unmarked(text: &str) -> &str {
    text.strip_prefix(['-', '+']).unwrap_or(text)
}

/// What follows a `{% … %}` tag of one word, given the text after its opening.
fn after_tag<'a>(word: &str, text: &'a str) -> Option<&'a str> {
    unmarked(unmarked(text).trim_ascii_start().strip_prefix(word)?.trim_ascii_start()).strip_prefix("%}")
}

#[derive(Default)]
struct Lexer<'a> {
    code: &'a str,
    at: usize,
    in_statement: bool,
    count: usize,
    terms: usize,
    statement_terms: usize,
    elifs: usize,
}

impl<'a> Lexer<'a> {
    /// Reads past the first of `closings`, or to the end.
    fn tokens(&mut self, closings: &[&str]) -> Result<Vec<Token<'a>>, TemplateError> {
        let mut tokens = Vec::new();
        loop {
            let rest = self.code[self.at..].trim_ascii_start();
            let (start, closing) = (self.code.len() - rest.len(), closings.iter().find(|end| rest.starts_with(**end)));
            self.at = start + closing.map_or_else(|| token_length(rest), |closing| closing.len());
            let mut token = Token { text: &self.code[start..self.at], start, inner: Vec::new() };
            self.count(&token, closing.is_none() && !token.is_literal() && !matches!(token.text, "," | ":"))?;
            if closing.is_some() {
                return Ok(tokens);
            }
            // The engine will stop here too. What follows may be prose, which must not be counted.
            if !token.is_atom() && !token.text.starts_with(|first| "+-*/%.,:~|=<>!".contains(first)) {
                self.at = self.code.len();
                return Ok(tokens);
            }
            if matches!(token.text, "(" | "[" | "{") {
                token.inner = self.tokens(&[")", "]", "}"])?;
                token.text = &self.code[start..self.at];
            }
            tokens.push(token);
        }
    }

    fn count(&mut self, token: &Token<'_>, is_term: bool) -> Result<(), TemplateError> {
        self.count += 1;
        self.terms += usize::from(is_term);
        self.statement_terms += usize::from(is_term && self.in_statement);
        self.elifs += usize::from(token.text == "elif");
        let limits = [
            (self.count, MAX_TOKENS, "tags, names, values and marks"),
            (self.terms, MAX_TERMS, "names and operators in one tag"),
            (self.statement_terms, MAX_STATEMENT_TERMS, "names and operators in its `{% … %}` tags"),
            (self.elifs, MAX_ELIFS, "`elif`s"),
        ];
        match limits.iter().find(|(count, most, _)| count > most) {
            Some((_, most, what)) => Err(TemplateError::new(format!("a template may have at most {most} {what}"))),
            None => Ok(()),
        }
    }
}

fn token_length(text: &str) -> usize {
    let span = |from: usize, takes: fn(char) -> bool| text.len() - text[from..].trim_start_matches(takes).len();
    let digits = |from| span(from, |letter| letter.is_ascii_digit() || letter == '_');
    match text.as_bytes() {
        [b'"' | b'\'', ..] => quoted_length(text).unwrap_or(text.len()),
        [b'0', b'b' | b'B' | b'o' | b'O', ..] => digits(2),
        [b'0', b'x' | b'X', ..] => span(2, |letter| letter.is_ascii_hexdigit() || letter == '_'),
        [b'0'..=b'9', ..] => {
            let has_fraction =
                text[digits(0)..].strip_prefix('.').is_some_and(|rest| !rest.starts_with(char::is_alphabetic));
            let end = if has_fraction { digits(digits(0) + 1) } else { digits(0) };
            text[end..].strip_prefix(['e', 'E']).map_or(end, |power| digits(text.len() - unmarked(power).len()))
        }
        [b'/', b'/', ..] | [b'*', b'*', ..] | [b'=' | b'!' | b'<' | b'>', b'=', ..] => 2,
        _ => span(0, is_in_word).max(text.chars().next().map_or(0, char::len_utf8)),
    }
}

/// Whether Jinja code may use one of these names. It may give false positives.
pub(crate) fn mentions(code: &str, names: &[&str]) -> bool {
    let mut paths = code.split(|letter: char| !letter.is_alphanumeric() && !matches!(letter, '_' | '.'));
    paths.any(|path| path.split('.').next().is_some_and(|name| names.contains(&name)))
}
