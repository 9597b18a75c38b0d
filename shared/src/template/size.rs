//! Bounds on a template's shape. The engine compiles a chain of operators or of `elif`s, and drops a nested value, by
//! recursion with no limit of its own.

use super::TemplateError;

/// Names and operators in one tag. Literals do not count.
const MAX_TERMS: usize = 256;
/// The same in all `{% … %}` tags together, since each can wrap what the last one set.
const MAX_STATEMENT_TERMS: usize = 1024;
const MAX_ELIFS: usize = 128;

pub(super) fn check(template: &str) -> Result<(), TemplateError> {
    let (mut rest, mut elifs, mut statement_terms) = (template, 0, 0);
    while let Some((_, opened)) = rest.split_once('{') {
        rest = match opened.split_at_checked(1) {
            Some(("#", comment)) => after(comment, "#}"),
            Some(("{" | "%", tag)) => {
                let keyword = tag.trim_start_matches(['-', '+']).trim_start();
                let is_statement = opened.starts_with('%');
                elifs += usize::from(is_statement && keyword.starts_with("elif"));
                if is_statement && keyword.starts_with("raw") {
                    after(tag, "endraw")
                } else {
                    let (terms, rest) = measure_tag(tag)?;
                    statement_terms += if is_statement { terms } else { 0 };
                    rest
                }
            }
            _ => opened,
        };
    }
    if elifs > MAX_ELIFS {
        return Err(TemplateError::new(format!("a template may have at most {MAX_ELIFS} `elif`s")));
    }
    if statement_terms > MAX_STATEMENT_TERMS {
        let message =
            format!("a template's `{{% … %}}` tags may hold at most {MAX_STATEMENT_TERMS} names and operators");
        return Err(TemplateError::new(message));
    }
    Ok(())
}

fn after<'a>(text: &'a str, end: &str) -> &'a str {
    text.split_once(end).map_or("", |(_, rest)| rest)
}

/// Gives the tag's terms, and what follows its first closing brace.
fn measure_tag(tag: &str) -> Result<(usize, &str), TemplateError> {
    let (mut chars, mut terms, mut braces, mut in_name) = (tag.chars(), 0, 0_usize, false);
    while let Some(c) = chars.next() {
        let is_name = c.is_alphabetic() || c == '_';
        match c {
            '"' | '\'' => {
                while let Some(inside) = chars.next().filter(|inside| *inside != c) {
                    if inside == '\\' {
                        chars.next();
                    }
                }
            }
            '}' if braces == 0 => break,
            '}' => braces -= 1,
            '{' => braces += 1,
            ',' | ':' | ')' | ']' | '0'..='9' => {}
            _ if c.is_whitespace() || (is_name && in_name) => {}
            _ => terms += 1,
        }
        in_name = is_name;
        if terms > MAX_TERMS {
            return Err(TemplateError::new(format!("a tag may hold at most {MAX_TERMS} names and operators")));
        }
    }
    Ok((terms, chars.as_str()))
}
