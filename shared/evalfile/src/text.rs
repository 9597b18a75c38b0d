//! Decoding a user's file, and the rules for words and quotes that several readers share.

use std::io::Read;

use encoding_rs_io::DecodeReaderBytesBuilder;

/// UTF-8 with no byte-order mark. Invalid bytes pass through, so that the reader can name their line.
pub(crate) fn decoded(bytes: impl Read) -> impl Read {
    DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(bytes)
}

/// As is left around text that was copied from a chat or a README.
pub(crate) fn refuse_code_fence(start: &[u8]) -> Result<(), &'static str> {
    if start.starts_with(b"```") {
        Err("the file is inside a Markdown code fence; remove the lines with ```")
    } else {
        Ok(())
    }
}

/// The bytes of the quoted string that `text` starts with, quotes included. `None` if it is not closed.
pub(crate) fn quoted_length(text: &str) -> Option<usize> {
    let ((quote, rest), mut escaped) = (text.as_bytes().split_first()?, false);
    let closes = |byte: &u8| {
        let closes = !escaped && byte == quote;
        escaped = !escaped && *byte == b'\\';
        closes
    };
    rest.iter().position(closes).map(|length| length + 2)
}

/// Whether it can be part of a name in a template.
pub(crate) fn is_in_word(letter: char) -> bool {
    letter.is_alphanumeric() || letter == '_'
}

/// The text as one word for a shell.
pub(crate) fn shell_word(text: &str) -> String {
    shlex::Quoter::new().allow_nul(true).quote(text).unwrap_or_default().into_owned()
}

pub(crate) fn shell_words(words: &[String]) -> String {
    Vec::from_iter(words.iter().map(|word| shell_word(word))).join(" ")
}
