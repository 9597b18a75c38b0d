//! Tells whether a reply's working goes on after a number, or whether the rest only explains that number.

use super::re;

/// Where the last clause starts, and the last explanation.
pub struct Working {
    clause_start: usize,
    explanation_start: Option<usize>,
}

impl Working {
    /// `text` is the reply up to its last number.
    pub fn before_last_number(text: &str) -> Self {
        let clause = re!(r"(?x) [.,;:!?]\s | [\n=。]
            | \ (?: so | and | but | then | is | are | makes | gives | leaves | total\ of | to\ (?: earn | make | get ) ) \x20");
        let explanation =
            re!(r"(?x) (?i-u: \b (?: explanation | reasoning | verification | here's\ (?: how | why ) ) ) \ ? [:\n]
            | (?i-u: \b (?: note | check ) ) : .* $
            | (?: (?-u:\b) (?: because | since | based\ on ) | ,\ (?: from | after | given ) ) \ [^.,;=\n]* $");
        Self {
            clause_start: clause.find_iter(text).last().map_or(0, |start| start.end()),
            explanation_start: explanation.find_iter(text).last().map(|words| words.start()),
        }
    }

    /// Whether the last number is in a later clause, and not in an explanation of what came before.
    pub fn goes_on_after(&self, end: usize) -> bool {
        self.clause_start > end && self.explanation_start.is_none_or(|start| start < end)
    }
}
