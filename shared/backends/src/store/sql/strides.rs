//! Splits work that grows with a run, since each statement has a deadline.

/// How many trials one statement may cover and stay far from its deadline: their rows alone, or their transcripts too.
pub const ROW_STRIDE: i64 = 10_000;
pub const TRANSCRIPT_STRIDE: i64 = 500;

/// The start and end of each stretch of `0..total`.
pub fn strides(total: i64, stride: i64) -> impl Iterator<Item = (i64, i64)> {
    (0..total).step_by(stride as usize).map(move |start| (start, total.min(start + stride)))
}
