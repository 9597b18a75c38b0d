//! The largest row and sample that are accepted.

pub const MAX_ROW_BYTES: usize = 32 << 20;
/// A parsed value takes far more memory than its text, so bytes alone bound too little.
pub const MAX_ROW_VALUES: usize = 1_000_000;
pub const MAX_ROW_DEPTH: usize = 64;
/// As JSON, with its row, examples and images.
pub const MAX_SAMPLE_BYTES: usize = 96 << 20;
