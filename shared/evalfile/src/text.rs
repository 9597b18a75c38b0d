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
