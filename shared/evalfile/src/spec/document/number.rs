//! Numbers in every spelling that one of the three formats has.

#[derive(Clone, Copy, Debug, PartialEq)]
pub(in crate::spec) enum Number {
    Whole(i128),
    /// NaN and the infinities too, so that they can be refused by name.
    Real(f64),
}

impl Number {
    pub fn read(typed: &str) -> Option<Self> {
        let unsigned = typed.strip_prefix(['-', '+']).unwrap_or(typed);
        let sign: i8 = if typed.starts_with('-') { -1 } else { 1 };
        if !unsigned.starts_with(|c: char| c.is_ascii_digit() || ".iInN".contains(c)) {
            return None;
        }
        let digits = match unsigned {
            ".inf" | ".Inf" | ".INF" | ".nan" | ".NaN" | ".NAN" => unsigned[1..].to_owned(),
            _ if unsigned.starts_with(|c: char| c.is_ascii_digit()) => unsigned.replace('_', ""),
            _ => unsigned.to_owned(),
        };
        let (radix, whole) = match digits.split_at_checked(2) {
            Some(("0x", rest)) => (16, rest),
            Some(("0o", rest)) => (8, rest),
            Some(("0b", rest)) => (2, rest),
            _ => (10, digits.as_str()),
        };
        match i128::from_str_radix(whole, radix) {
            Ok(number) if !whole.starts_with(['-', '+']) => Some(Self::Whole(i128::from(sign) * number)),
            _ => digits.parse().ok().map(|number: f64| Self::Real(f64::from(sign) * number)),
        }
    }

    pub fn as_f64(self) -> f64 {
        match self {
            Self::Whole(number) => number as f64,
            Self::Real(number) => number,
        }
    }

    /// `None` unless it is finite.
    pub fn to_json(self) -> Option<serde_json::Number> {
        let exact = if let Self::Whole(number) = self { serde_json::Number::from_i128(number) } else { None };
        exact.or_else(|| serde_json::Number::from_f64(self.as_f64()))
    }
}
