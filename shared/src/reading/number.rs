//! Finds the last number in a text, exactly: no float ever stands in for its digits.

use std::sync::LazyLock;

use regex::{Match, Regex};

/// `digits × 10^exponent / denominator`, in the one form that makes equal numbers equal field by field.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Number {
    negative: bool,
    /// No zero at either end, so zero itself has none.
    digits: String,
    exponent: i64,
    /// Shares no factor with `digits` or with 10.
    denominator: u128,
}

/// An unsigned number, or the power on a unit (`cm^2`), which is matched only to be passed over.
#[expect(clippy::expect_used, reason = "the pattern is a constant")]
static TOKEN: LazyLock<Regex> = LazyLock::new(|| {
    let pattern = r"(?x)
        [A-Za-z}] \^ \{? -? [0-9]+
        | (?: [0-9]+ (?: (?: , | \{,\} | ,\\! | \\, | \u2009 | \u202f ) [0-9]+ )* (?: \.[0-9]+ )? | \.[0-9]+ )
          (?: (?: [eE] | \ ? (?: × | \\times ) \ ? 10\^\{? ) [-+−]? [0-9]+ )?";
    Regex::new(pattern).expect("a valid pattern")
});

const MINUS: [char; 3] = ['-', '−', '–'];

pub fn last_number(text: &str) -> Option<Number> {
    let numbers = TOKEN.find_iter(text).filter(|token| token.as_str().get(1..2) != Some("^"));
    let (previous, last) = numbers.fold((None, None), |(_, last), token| (last, Some(token)));
    let last = last?;
    previous.and_then(|top| fraction(text, top, last)).or_else(|| decimal(&text[..last.start()], last.as_str()))
}

/// `3/4` or `\frac{3}{4}`, but not the end of a date.
fn fraction(text: &str, top: Match, bottom: Match) -> Option<Number> {
    let before = &text[..top.start()];
    let before = match &text[top.end()..bottom.start()] {
        "/" if !before.ends_with('/') => before,
        "}{" => {
            let inside = before.trim_end_matches(MINUS);
            let outside = inside.strip_suffix("frac{")?.trim_end_matches(['d', 't']).strip_suffix('\\')?;
            if inside.len() < before.len() { before } else { outside }
        }
        _ => return None,
    };
    let [top, bottom] = [top, bottom].map(|token| token.as_str().parse::<u64>().ok().map(u128::from));
    let (top, bottom) = (top?, bottom.filter(|bottom| *bottom > 0)?);
    let common = greatest_common_divisor(top, bottom);
    let (mut top, mut bottom, mut exponent) = (top / common, bottom / common, 0);
    for (factor, complement) in [(10, 1), (2, 5), (5, 2)] {
        while bottom.is_multiple_of(factor) {
            (top, bottom, exponent) = (top.checked_mul(complement)?, bottom / factor, exponent - 1);
        }
    }
    Some(Number::new(ends_with_sign(before), &top.to_string(), exponent, bottom))
}

fn greatest_common_divisor(a: u128, b: u128) -> u128 {
    if b == 0 { a } else { greatest_common_divisor(b, a % b) }
}

fn decimal(before: &str, token: &str) -> Option<Number> {
    let is_digit = |character: char| character.is_ascii_digit();
    let mantissa_end = token.find(['e', 'E', '×', 't']).unwrap_or(token.len());
    let mantissa = token[..mantissa_end].trim_end_matches(|character| !is_digit(character));
    let exponent: i64 = match token[mantissa_end..].rsplit(['e', 'E', '^', '{']).next() {
        None | Some("") => 0,
        Some(power) => power.replace('−', "-").parse().ok()?,
    };
    let (mut whole, mut decimals) = mantissa.split_once('.').unwrap_or((mantissa, ""));
    let mut negative = ends_with_sign(before);
    // In `so.5`, `...5` and `1.2.5` the dot belongs to what came before.
    if whole.is_empty() && before.ends_with(|character: char| character.is_ascii_alphanumeric() || character == '.') {
        (whole, decimals) = (decimals, "");
    }
    let mut groups: Vec<&str> = whole.split(|character| !is_digit(character)).filter(|run| !run.is_empty()).collect();
    // Groups that are not thousands are a list, such as `1,2,3`.
    if let [first, rest @ .., last] = groups.as_slice()
        && (first.len() > 3 || first.starts_with('0') || rest.iter().chain([last]).any(|group| group.len() != 3))
    {
        (groups, negative) = (vec![*last], false);
    }
    let exponent = exponent.checked_sub(i64::try_from(decimals.len()).ok()?)?;
    Some(Number::new(negative, &(groups.concat() + decimals), exponent, 1))
}

/// A dash is a sign unless it joins two things, as in `10-5`, `(a)-5`, `5%-10%` or `COVID-19`, or is doubled.
fn ends_with_sign(before: &str) -> bool {
    let joins = |character: char| character.is_ascii_alphanumeric() || ")]}%-".contains(character);
    before.trim_end_matches(['$', '€', '£', '¥', '\\']).strip_suffix(MINUS).is_some_and(|rest| !rest.ends_with(joins))
}

impl Number {
    fn new(negative: bool, digits: &str, exponent: i64, denominator: u128) -> Self {
        let padded = digits.trim_start_matches('0');
        let digits = padded.trim_end_matches('0');
        if digits.is_empty() {
            return Self { negative: false, digits: String::new(), exponent: 0, denominator: 1 };
        }
        let exponent = exponent.saturating_add_unsigned((padded.len() - digits.len()) as u64);
        Self { negative, digits: digits.into(), exponent, denominator }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn reads_numbers_as_people_write_them() {
        for (plain, texts) in [
            ("1000", &["1,000", "$1,000.00.", "1e3", "1E+3", r"1{,}000", r"1,\!000", "1\u{202f}000"][..]),
            ("1500", &[r"1.5 \times 10^{3}", "1.5×10^3"]),
            ("42", &["42!", "(42).", "**42**", "42%", "42.0", "042", r"\boxed{42}", "7, then 42,", r"42 \text{cm}^2"]),
            ("-3", &["−3", "x=-3", "(-3)", "-$3", "$-3", r"-\$3", "is -3.", "**-3**", "–3", "答案是-3"]),
            ("5", &["10-5", "10 - 5", "3–5", "- 5", "(a)-5", "2%-5%", "so--5", "so—5", "so.5", "...5", "1.2.5", "+5"]),
            ("3", &["1,2,3", "-1,2,3", "1, 2, 3", "1/2/3", "3 m^2"]),
            ("0.5", &[".5", "$.50", "5e-1", "1/2", "2/4", r"\frac{1}{2}", r"\dfrac{5}{10}"]),
            ("-0.75", &["-3/4", r"-\frac{3}{4}", r"\frac{-3}{4}", "-.75"]),
            ("1/3", &["2/6", "10/30"]),
            ("0", &["-0", "0.00", "0/7"]),
        ] {
            assert!(last_number(plain).is_some());
            for text in texts {
                assert_eq!(last_number(text), last_number(plain), "{text}");
            }
        }
    }

    #[test]
    fn tells_near_numbers_apart() {
        let pairs = [
            ("711", "11"),
            ("5", "-5"),
            ("100000.4", "100000"),
            ("9007199254740993", "9007199254740992"),
            ("1/3", "0.3333333333333333"),
            ("3/4", "4"),
            ("10", "1"),
        ];
        for (one, other) in pairs {
            assert_ne!(last_number(one), last_number(other), "{one}");
        }
        assert_eq!(last_number("no digits, - or . here"), None);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn equal_exactly_when_the_values_are(a in -30..30_i64, b in 1..30_i64, c in -30..30_i64, d in 1..30_i64) {
            prop_assert_eq!(last_number(&format!("{a}/{b}")) == last_number(&format!("{c}/{d}")), a * d == c * b);
            prop_assert_eq!(last_number(&format!("{}/{b}", a * b)), last_number(&format!("{a}.0")));
        }

        #[test]
        fn earlier_text_changes_nothing(noise in r"[-0-9.,e/^{}×−\\a ]{0,30}", value: i64) {
            let _ = last_number(&noise);
            prop_assert_eq!(last_number(&format!("{noise} is {value}.")), last_number(&value.to_string()));
        }
    }
}
