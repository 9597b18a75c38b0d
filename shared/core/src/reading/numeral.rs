//! One written number in a text without markup: its value, and whether it stands alone or is part of something.

use std::ops::Range;

use icu_properties::props::GeneralCategory;

use super::number::Number;
use super::typography::category;
use super::{re, tail};

#[derive(Clone)]
pub struct Numeral<'a> {
    text: &'a str,
    /// Without the sign.
    pub range: Range<usize>,
}

pub fn all(text: &str) -> impl Iterator<Item = Numeral<'_>> {
    let numeral = re!(&r"(?x)
        (?: (?: [0-9]+ \ (?: and\ )? )? DIGITS \ ?/\ ? -? DIGITS
          | 10 POWER
          | DIGITS (?: [eE] [-+]? [0-9]+ | \ ? [×x*·⋅] \ ? 10 POWER )? )
        (?: \ ? [万萬亿億] | \ (?i-u: dozen | hundred | thousand | lakh | million | crore | billion | trillion ) (?-u:\b) )?"
        .replace("POWER", r"\^ (?: [-+]? [0-9]+ | \{ \ ? [-+]? [0-9]+ \ ? \} | \( [-+]? [0-9]+ \) )")
        .replace(
            "DIGITS",
            r"(?: [1-9][0-9]{0,2} (?: \ [0-9]{3} )+ (?-u:\b) (?: [.,][0-9]+ )? | [0-9]+ (?: [.,'][0-9]+ )* | \.[0-9]+ )"
        ));
    numeral.find_iter(text).map(move |found| {
        // In `so.5` and `...5` the dot belongs to what came before.
        let is_stop = found.as_str().starts_with('.')
            && text[..found.start()].ends_with(|c: char| c.is_alphanumeric() || c == '.');
        Numeral { text, range: found.start() + usize::from(is_stop)..found.end() }
    })
}

/// Where the sign starts, if the text ends in one. A dash that joins two things, as in `10-5` or `top-5`, is none.
pub fn sign_start(before: &str) -> Option<usize> {
    let joins = |c: char| c.is_ascii_digit() || c.is_lowercase() || c.is_uppercase() || ")]}%-".contains(c);
    let before = before.strip_suffix(|c| category(c) == GeneralCategory::CurrencySymbol).unwrap_or(before);
    let spaced = || before.strip_suffix("- ").filter(|rest| rest.ends_with('=') || rest.ends_with("= "));
    let in_words = || {
        let rest = ["negative ", "Negative ", "minus ", "Minus ", "负", "負"]
            .iter()
            .find_map(|word| before.strip_suffix(word));
        rest.filter(|rest| !rest.trim_end().ends_with(|c: char| c.is_ascii_digit()))
    };
    before.strip_suffix('-').filter(|rest| !rest.ends_with(joins)).or_else(spaced).or_else(in_words).map(str::len)
}

/// Whether a word is a unit's symbol or an ordinal's ending, which may follow a number with no space between.
pub fn is_unit(word: &str) -> bool {
    re!(r"(?xi) ^ (?: [kcmμn]? (?: [gmslvwj] | hz | pa | mol | cal ) | [acfhnp] | [kmg] (?: b | hz | wh? | ph ) | st | nd | rd | th
        | [kcm][gml]s | ft | in | mi | yd | oz | lbs? | hrs? | mins? | secs? | yrs? | am | pm | px | ev | cc | usd | eur ) $")
    .is_match(word)
}

impl<'a> Numeral<'a> {
    fn start(&self) -> usize {
        sign_start(&self.text[..self.range.start]).unwrap_or(self.range.start)
    }

    pub fn written(&self) -> &'a str {
        &self.text[self.start()..self.range.end]
    }

    pub fn before(&self) -> &'a str {
        &self.text[..self.start()]
    }

    pub fn after(&self) -> &'a str {
        &self.text[self.range.end..]
    }

    pub fn is_fraction(&self) -> bool {
        self.written().contains('/')
    }

    /// The word of `1.8 billion`, or nothing.
    pub fn scale_word(&self) -> &'a str {
        let written = self.written();
        &written[written.trim_end_matches(char::is_alphabetic).len()..]
    }

    pub fn value(&self) -> Option<Number> {
        let power = match self.scale_word().to_ascii_lowercase().as_str() {
            "dozen" => return self.unscaled_value()?.times(12),
            "hundred" => 2,
            "thousand" => 3,
            "万" | "萬" => 4,
            "lakh" => 5,
            "million" => 6,
            "crore" => 7,
            "亿" | "億" => 8,
            "billion" => 9,
            "trillion" => 12,
            _ => 0,
        };
        self.unscaled_value()?.shifted(power)
    }

    pub fn unscaled_value(&self) -> Option<Number> {
        let digits = self.text[self.range.clone()].trim_end_matches(char::is_alphabetic).trim_end();
        let size = if let Some((top, bottom)) = digits.split_once('/') {
            fraction(top.trim_end(), bottom.trim_start())?
        } else if let Some((mantissa, power)) = digits.split_once("10^") {
            let mantissa = mantissa.trim_end_matches(|character: char| !character.is_ascii_digit());
            let power = power.trim_matches(['{', '}', '(', ')', ' ']).parse().ok()?;
            Number::from_digits(if mantissa.is_empty() { "1" } else { mantissa })?.shifted(power)?
        } else {
            Number::from_literal(digits)?
        };
        Some(size.negated_if(self.start() < self.range.start))
    }

    /// Whether it is no quantity at all: part of a name (`CO2`, `GPT-4`), a unit's power (`cm^2`) or an index (`x_1`).
    pub fn is_part_of_name(&self) -> bool {
        let name =
            re!(r"(?x) (?: [a-zA-Z] | [A-Z]{2} - | [A-Z][a-z]?[0-9]* \) | [A-Z][a-z]?[0-9]+ \^ \{? | [a-z] \ [LKms] -
              | [a-zA-Z)] _ \{?
              | (?: [a-zA-Z]{2} | [cdf-hj-mo-wA-Z] \}? ) \^ [{(]? -? ) $");
        let before = tail(&self.text[..self.range.start]);
        name.is_match(before) && !re!(r"\\[a-zA-Z]+\^?[{(]?-?$|(?:Rs|USD|EUR|GBP)$").is_match(before)
    }

    /// Whether it is only a part of an expression, a range, a ratio, a time or a tuple.
    pub fn is_part_of_expression(&self) -> bool {
        let continues = re!(r"(?x) (?:
                (?: (?: [0-9)\]}%°π] | (?: ^ | [^a-zA-Z'] ) [a-z] ) \ ? [-+*/<>≤≥·⋅] \ ? | [0-9] (?: [:_] | \ x\  )
                  | (?: [\^×÷±√∛] | \\[a-zA-Z]+ | sqrt | (?-u:\b) (?: ln | log | sin | cos | tan ) ) \ ?
                  | (?: square | cube ) \ root\ of\  ) [({]? -? \ ?
              | [a-zA-Z0-9)}] [({] | (?: [<>!] = | [≤≥≠] ) \ ? | (?: ^ | \  ) [<>]
              | [(\[{] (?: [-0-9./,\ ]+ | [a-z] ) , \ ? | \\[a-z]+ , \ ? ) $");
        let goes_on = re!(r"(?x) ^ (?:
                \)? \ ? (?: [\^×÷±√∛π] | \\[a-zA-Z] | (?: pi | sqrt | squared | cubed ) (?-u:\b) )
              | \.\\ | _[{0-9] | :[0-9] | \( [-0-9\\] | \( [a-z] [-+\ ] | \ x\ [0-9]
              | (?: [eikn] | [abxyz]{1,3} ) (?-u:\b) | (?: \ [ixyz] | \ -\ a ) (?: [\^.] | $ ) | [a-z] \ ? \+
              | [%°)]? \ ? [-+*/<>≤≥·⋅] \ ? -? [0-9(\\√π]
              | (?: \ ?\+\ ?[a-z] | \ \*\ [a-z] | [-*][a-z] | \ -\ [b-z] | \ ?/\ ?[enxyz] ) (?-u:\b) )");
        let (before, after) = (tail(self.before()), self.after());
        let is_pair =
            before.ends_with(['(', '[', '{']) && (re!(r"^ ?, ?-?[0-9]").is_match(after) || self.has_decimal_comma());
        // In `10 -5` the dash is no sign.
        is_pair
            || continues.is_match(before)
            || continues.is_match(tail(&self.text[..self.range.start]))
            || goes_on.is_match(after)
            || self.is_changed_by_words()
    }

    /// As in "more than 3", "10 minus 3", "3 and a half", `3M` and "3 hours 20 minutes".
    fn is_changed_by_words(&self) -> bool {
        const LARGER: &str = r"\ ? (?: years? | weeks? | days? | hours? | hrs? | h | minutes? | min | feet | foot | ft | pounds? | lbs?
            | dollars? | kg | km | 小时 ) (?: \ and )? \ ?";
        const SMALLER: &str = r"\ ? (?: (?: months? | days? | hours? | minutes? | mins? | m | seconds? | s | inch (?: es )? | ounces | oz
            | cents | g ) (?-u:\b) | 分 )";
        let leads = re!(
            r"(?x) (?: (?i-u: more | less | fewer | greater | larger | smaller | higher | lower ) \ than (?: \ or\ equal\ to )?
            | [bB]etween (?: \ -?[0-9.,]+ %? \ and )? | [0-9] \ (?: plus | minus | divided\ by ) | 大于 | 小于 ) \ ? $"
        );
        let follows = re!(&format!(
            r"(?x) ^ (?: [KMB] (?-u:\b) | \ ? (?: bn | mn ) (?-u:\b) | {LARGER} [0-9]+ {SMALLER} | h[0-9]
              | [百千] (?: $ | [^克米瓦卡焦分帕] )
              | \ (?i: (?: hundred | thousands? ) (?-u:\b) | lakhs | crores | mill?ion | milliard | millones | milh[õã] | billion | тысяч | миллион | млн )
              | (?: \ [a-z]+ )? \ and\ (?: a | one ) [\ -] (?: half | third | quarter ) | %? \ or\ (?: more | less | fewer ) \.? $ )"
        ));
        let (before, after) = (tail(self.before()), self.after());
        let is_smaller_unit = re!(&format!("(?x) [0-9] {LARGER} $")).is_match(before)
            && re!(&format!("(?x) ^ {SMALLER}")).is_match(after);
        leads.is_match(before) || follows.is_match(after) || is_smaller_unit
    }

    /// Whether only what may stand around an answer touches it. Before it, that is a word, `=` or a bullet. After it, that
    /// is a unit, a word or punctuation. Quotes, brackets and currency signs may come between.
    pub fn stands_alone(&self) -> bool {
        // Most targets are only a number, and then a run need not compile these patterns.
        if self.written() == self.text {
            return true;
        }
        let opening = re!(
            r#"(?x) (?: ^ (?: [-•]\  )? | (?: ^ | [^<>!] ) = | [≈→] | [-=]> | [0-9] [,;]\  | [a-z]{4} \ -\  | 's | \ a\x20
              | (?: ^ | [^\\a-zA-Z] ) (?: [a-zA-Z]{2,} | [A-Z] ) | [^\x00-\x7f\p{Greek}\p{Sm}] )
            [\ "'*_|\#:;,.()\[{]* \+? $"#
        );
        let closing = re!(r#"(?x) ^ (?: \ ? \|\ * (?m:$) | [\ "'*_%)\]}]*
            (?: \\* $ | [\r\n.;:!?\[=≈→\#] | , (?: $ | [^\ a-z] | \ ? (?: [^b-z\ ] | [a-z][a-z] ) ) | \( (?: [^a-z] | [a-z][a-z] )
              | [^\x00-\x7f\p{Sm}\p{Greek}] | [a-zA-ZμΩ] | / \ ? (?: [a-zA-Z]{2} | [dghmsL] ) | - \ ? [a-zA-Z] | < [/|] ) )"#);
        let (before, after) = (tail(self.before()), self.after());
        let attached = &after[..after.find(|c: char| !c.is_ascii_alphabetic()).unwrap_or(after.len())];
        let is_first_of_several =
            before.trim_end().ends_with(['(', '[', '{']) && after.trim_start().starts_with([',', ';']);
        opening.is_match(before)
            && closing.is_match(after)
            && (attached.is_empty() || attached.len() > 3 || is_unit(attached))
            && !is_first_of_several
            && !self.is_part_of_expression()
    }

    /// As in `3,5`, which could also be a list.
    pub fn has_decimal_comma(&self) -> bool {
        re!(r"^(?:[0-9]+,(?:[0-9]{1,2}|[0-9]{4,})|(?:0|[0-9]{4,}),[0-9]{3})$").is_match(&self.text[self.range.clone()])
    }
}

/// `3/4`, or the mixed number `2 3/4`.
fn fraction(top: &str, bottom: &str) -> Option<Number> {
    if let Some(top) = Number::from_digits(top) {
        return top.divided_by(&Number::from_literal(bottom)?);
    }
    let (whole, top) = (top.split(' ').next()?, top.rsplit(' ').next()?);
    let [whole, top, bottom] = [whole, top, bottom].map(|part| part.parse::<u64>().ok().map(u128::from));
    let (whole, top, bottom) = (whole?, top?, bottom?);
    (top < bottom).then(|| fraction(&(whole * bottom + top).to_string(), &bottom.to_string()))?
}
