//! Bounds on a template's text. The engine compiles a chain of operators or of `elif`s, and drops a nested value, by
//! recursion with no limit of its own.

use minijinja::machinery::{Token, tokenize};

use super::dialect::syntax;
use super::{Code, TemplateError};

/// Each takes far more memory compiled than written.
const MAX_TOKENS: usize = 100_000;
/// Names and operators in one tag. Literals do not count.
const MAX_TERMS: usize = 256;
/// The same in all `{% … %}` tags together, since each can wrap what the last one set.
const MAX_STATEMENT_TERMS: usize = 1024;
const MAX_ELIFS: usize = 128;

/// Gives the number of tokens. Syntax errors are left to the parser.
pub(super) fn check(code: &str, kind: Code) -> Result<usize, TemplateError> {
    let (mut tokens, mut terms, mut statement_terms, mut elifs) = (0, 0, 0, 0);
    for (token, _) in tokenize(code, kind != Code::Template, syntax()).map_while(Result::ok) {
        tokens += 1;
        elifs += usize::from(matches!(token, Token::Ident("elif")));
        match token {
            Token::BlockEnd => statement_terms += terms,
            Token::VariableStart | Token::BlockStart => terms = 0,
            Token::TemplateData(_) | Token::VariableEnd | Token::Comma | Token::Colon => {}
            Token::Str(_) | Token::String(_) | Token::Int(_) | Token::Int128(_) | Token::Float(_) => {}
            Token::BracketClose | Token::ParenClose | Token::BraceClose => {}
            _ => terms += 1,
        }
        for (count, most, what) in [
            (tokens, MAX_TOKENS, "tags, names, values and marks"),
            (terms, MAX_TERMS, "names and operators in one tag"),
            (statement_terms, MAX_STATEMENT_TERMS, "names and operators in its `{% … %}` tags"),
            (elifs, MAX_ELIFS, "`elif`s"),
        ] {
            if count > most {
                return Err(TemplateError::new(format!("a template may have at most {most} {what}")));
            }
        }
    }
    Ok(tokens)
}
