//! Reads a user's file as text.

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
