//! The engine has no hooks for operators, so a filter of ours goes after each operand that `limits` or `cells` must
//! see. A filter binds more tightly than any operator, so where it goes depends only on the operand's two neighbours.

use std::collections::HashMap;

use evalq_core::diagnostics::excerpt;
use minijinja::Error;
use minijinja::tests::{is_filter, is_test};
use serde_json::json;

use super::dialect::{CHARGED, COMPARED, JINJA, PRINTED, TESTED};
use super::tags::{self, Token};
use super::{Code, Compiled, TemplateError};

const SUMS: [&str; 3] = ["+", "-", "~"];
const COMPARISONS: [&str; 7] = ["==", "!=", "<", "<=", ">", ">=", "in"];

/// Compiles `code` with its guards, and refuses what could only fail in a trial.
pub(super) fn compile<T>(code: &str, kind: Code, compile: impl FnOnce(String) -> Result<T, Error>) -> Compiled<T> {
    let ((tags, tokens), mut guards) = (tags::read(code, kind)?, Guards::default());
    for tag in &tags {
        match tag.text.strip_prefix("{%") {
            Some(inside) => guards.statement(tag, inside),
            None => guards.operands(&tag.inner, kind == Code::Condition, has_comma(&tag.inner)),
        }
    }
    let Guards { mut insertions, tested, uses, refusal } = guards;
    // In `{% if row.hint %}{{ row.hint }}{% endif %}` the test is only whether there is one.
    for (name, ends) in tested.iter().filter(|(name, ends)| uses.get(*name) == Some(&ends.len())) {
        insertions.extend(ends.iter().map(|end| (*end, format!("|{TESTED}({})", json!(name)))));
    }
    insertions.sort_by_key(|(at, _)| *at);
    let (mut guarded, mut copied) = (String::with_capacity(code.len()), 0);
    for (at, text) in &insertions {
        guarded.extend([&code[copied..*at], text]);
        copied = *at;
    }
    let compiled = compile(guarded + &code[copied..]).map_err(|error| TemplateError::of_syntax(&error, code))?;
    refusal.map_or(Ok((compiled, tokens)), |refusal| Err(TemplateError::new(refusal)))
}

#[derive(Default)]
struct Guards {
    insertions: Vec<(usize, String)>,
    /// By cell: where it is a condition by itself, and how often it is used in all.
    tested: HashMap<String, Vec<usize>>,
    uses: HashMap<String, usize>,
    refusal: Option<String>,
}

/// A value with its sign, subscripts, calls, filters and tests, or a product of such, between two operators.
struct Operand<'t> {
    before: &'t str,
    tokens: &'t [Token<'t>],
    after: &'t str,
}

impl Guards {
    fn statement(&mut self, tag: &Token<'_>, inside: &str) {
        let (keyword, rest) = (text(&tag.inner, 0), tag.inner.get(1..).unwrap_or_default());
        if !rest.is_empty() {
            // Printing reads the clock. The mark that trims the space before the tag is kept.
            let mark = if inside.starts_with('-') { "-" } else { "" };
            self.insertions.push((tag.start, format!("{{{{{mark} '' }}}}")));
        }
        // The names that are assigned to may look like a tuple.
        let after = |mark| rest.iter().skip(1).position(|token| token.text == mark).map_or(rest, |at| &rest[at + 2..]);
        let code = match keyword {
            "for" => after("in"),
            "set" => after("="),
            // As a call, so that its parameters are no tuple.
            "call" => &tag.inner,
            _ => rest,
        };
        match keyword {
            "include" | "import" | "from" | "extends" => {
                self.refusal = Some("a template cannot include, import or extend a file".into());
            }
            "filter" => self.require("filter", text(rest, 0)),
            _ => {}
        }
        // A loop's own condition is tried on every item before any tag inside it.
        let ifs = code.array_windows().filter(|[dot, word]| keyword == "for" && word.text == "if" && dot.text != ".");
        self.insertions.extend(ifs.map(|[_, word]| (word.end(), format!(" 0|{CHARGED} or "))));
        self.operands(code, matches!(keyword, "if" | "elif"), has_comma(code));
    }

    /// With `is_collection`, the operands become the items of a list, a tuple or a map.
    fn operands(&mut self, tokens: &[Token<'_>], is_condition: bool, is_collection: bool) {
        let (operands, mut in_condition) = (split(tokens), is_condition);
        for operand @ &Operand { before, tokens, after } in &operands {
            if matches!(before, "if" | "else" | "," | ":") {
                in_condition = before == "if" || is_condition;
            }
            // It names an argument or a variable.
            if after == "=" {
                continue;
            }
            let stands_alone = !operand.is_beside(&SUMS) && !operand.is_beside(&COMPARISONS);
            let is_tested = (in_condition || before == "not") && stands_alone;
            self.parts(tokens, is_tested);
            if let Some(name) = cell(tokens).filter(|_| is_tested) {
                self.tested.entry(name).or_default().push(end(tokens));
            }
            if operand.is_beside(&["~"]) && cell(bare(tokens)).is_some() {
                self.append(tokens, PRINTED);
            }
            if tokens.iter().any(|token| token.text == "*") {
                self.insertions.extend([(tokens[0].start, "(".into()), (end(tokens), format!(")|{CHARGED} "))]);
            } else if is_collection && !is_constant(tokens) {
                self.append(tokens, CHARGED);
            }
        }
        for [left, right] in operands.array_windows() {
            let (operator, sides) = (left.after, [(left.tokens, right.tokens), (right.tokens, left.tokens)]);
            // No list can be added to a number or a text.
            if operator == "+" && !is_constant(left.tokens) && !is_constant(right.tokens) {
                sides.iter().for_each(|(side, _)| self.append(side, CHARGED));
            }
            let is_in_value = operator == "in" && !text(right.tokens, 0).starts_with(['[', '(']);
            if !COMPARISONS.contains(&operator) || is_in_value || left.is_beside(&SUMS) || right.is_beside(&SUMS) {
                continue;
            }
            let is_ordered = operator.starts_with(['<', '>']);
            for (side, other) in sides {
                if let Some((name, other)) = cell(bare(side)).zip(example_value(other)) {
                    self.append(side, &format!("{COMPARED}({}, {other}, {is_ordered})", json!(name)));
                }
            }
        }
    }

    fn append(&mut self, operand: &[Token<'_>], filter: &str) {
        self.insertions.push((end(operand), format!("|{filter} ")));
    }

    /// What is inside one operand.
    fn parts(&mut self, tokens: &[Token<'_>], is_tested: bool) {
        let mut root = 0;
        for (index, token) in tokens.iter().enumerate() {
            let previous = |steps| index.checked_sub(steps).map(|at| &tokens[at]);
            match [2, 1].map(|steps| previous(steps).map_or("", |token| token.text)) {
                [".", _] => {}
                [_, "|"] => self.require("filter", token.text),
                ["is", "not"] => self.require("test", token.text),
                [_, "is"] if token.text != "not" => self.require("test", token.text),
                _ => {}
            }
            let (follows_value, has_comma) = (previous(1).is_some_and(Token::is_atom), has_comma(&token.inner));
            match token.text.bytes().next() {
                Some(b'(') => self.operands(&token.inner, is_tested && tokens.len() == 1, has_comma && !follows_value),
                Some(b'[') => self.operands(&token.inner, false, has_comma || !follows_value),
                _ => self.operands(&token.inner, false, true),
            }
            root = if matches!(token.text, "row" | "params") { index } else { root };
            if let Some(name) = cell(&tokens[root..=index]) {
                *self.uses.entry(name).or_default() += 1;
            }
        }
    }

    fn require(&mut self, kind: &str, name: &str) {
        let is_known = if kind == "filter" { is_filter } else { is_test };
        if !is_known(&JINJA.empty_state(), name) {
            self.refusal = Some(format!("there is no {kind} `{}`", excerpt(name)));
        }
    }
}

impl Operand<'_> {
    fn is_beside(&self, operators: &[&str]) -> bool {
        operators.contains(&self.before) || operators.contains(&self.after)
    }
}

/// Operands and operators alternate, so a word is a name or a keyword by its place alone, as it is to the engine.
fn split<'t>(tokens: &'t [Token<'t>]) -> Vec<Operand<'t>> {
    let is_atom = |at: usize| tokens.get(at).is_some_and(Token::is_atom);
    let (mut operands, mut at, mut before) = (Vec::new(), 0, "");
    while at < tokens.len() {
        let start = at;
        if text(tokens, at) == "not" || !(is_atom(at) || text(tokens, at) == "-") {
            (before, at) = (tokens[at].text, at + 1);
            continue;
        }
        let mut wants_atom = true;
        while let Some(token) = tokens.get(at) {
            wants_atom = match token.text {
                "-" if wants_atom => true,
                _ if wants_atom => false,
                "." | "|" | "*" | "/" | "//" | "%" | "**" => true,
                "is" => {
                    // A test's name, and then perhaps one argument with no brackets around it.
                    at += 1 + usize::from(text(tokens, at + 1) == "not");
                    (is_atom(at + 1) || text(tokens, at + 1) == "-")
                        && !["and", "or", "else", "is"].contains(&text(tokens, at + 1))
                }
                _ if token.is_literal() || token.text.starts_with(['(', '[']) => false,
                _ => break,
            };
            at += 1;
        }
        let operand = &tokens[start..at.min(tokens.len())];
        at += usize::from(text(tokens, at) == "not");
        operands.push(Operand { before, tokens: operand, after: text(tokens, at) });
        (before, at) = (text(tokens, at), at + 1);
    }
    operands
}

fn text<'t>(tokens: &[Token<'t>], at: usize) -> &'t str {
    tokens.get(at).map_or("", |token| token.text)
}

fn end(tokens: &[Token<'_>]) -> usize {
    tokens.last().map_or(0, Token::end)
}

fn has_comma(tokens: &[Token<'_>]) -> bool {
    tokens.iter().any(|token| token.text == ",")
}

fn is_constant(tokens: &[Token<'_>]) -> bool {
    tokens.iter().all(Token::is_literal)
}

/// Without the round brackets around it.
fn bare<'t>(tokens: &'t [Token<'t>]) -> &'t [Token<'t>] {
    match tokens {
        [only] if only.text.starts_with('(') => bare(&only.inner),
        _ => tokens,
    }
}

/// Code that reads the same part of `row` or `params`, if the tokens do no more than that.
fn cell(tokens: &[Token<'_>]) -> Option<String> {
    let holder = |tokens: &[Token<'_>]| match tokens {
        [root] => matches!(root.text, "row" | "params").then(|| root.text.to_owned()),
        _ => cell(tokens),
    };
    let item = |of, key: &Token<'_>| {
        let is_word =
            |key: &str| !key.is_empty() && key.chars().all(|letter| letter.is_ascii_alphabetic() || letter == '_');
        let of = holder(of).filter(|_| key.is_literal())?;
        Some(match key.text.strip_prefix(['"', '\'']).and_then(|key| key.strip_suffix(['"', '\''])) {
            Some(word) if is_word(word) => format!("{of}.{word}"),
            Some(words) if !words.contains('"') => format!("{of}[\"{words}\"]"),
            _ => format!("{of}[{}]", key.text),
        })
    };
    match tokens {
        [of @ .., dot, name] if dot.text == "." => Some(format!("{}.{}", holder(of)?, name.text)),
        [of @ .., key] if key.text.starts_with('[') && key.inner.len() == 1 => item(of, &key.inner[0]),
        [of @ .., dot, get, call] if [dot.text, get.text] == [".", "get"] && matches!(call.inner.len(), 1 | 3) => {
            item(of, &call.inner[0])
        }
        _ => None,
    }
}

/// Code for a value of the kind that the tokens give, or hold, where that can be told without running them.
fn example_value(tokens: &[Token<'_>]) -> Option<String> {
    match (tokens, text(tokens, 0)) {
        ([only], _) if only.text.starts_with(['(', '[']) => {
            example_value(only.inner.split(|token| token.text == ",").next()?)
        }
        ([_], "true" | "false" | "True" | "False") => Some("true".into()),
        ([_], "epoch") | ([_, _], "-") => Some("0".into()),
        ([_], number) if number.starts_with(|first: char| first.is_ascii_digit()) => Some("0".into()),
        // `get` allows for a cell that is missing, which its name would not.
        _ => cell(tokens).filter(|_| !tokens.iter().any(|token| token.text == "get")),
    }
}
