//! Gives one form to texts that differ only in how they are typeset or encoded. Accents stay.

use std::borrow::Cow;

use icu_normalizer::ComposingNormalizerBorrowed as Normalizer;
use icu_properties::props::{Dash, DefaultIgnorableCodePoint, GeneralCategory, QuotationMark};
use icu_properties::{CodePointMapData, CodePointSetData};

/// NFKC, with ASCII for quotes, dashes and digits, and no invisible characters.
pub fn plain(text: &str) -> Cow<'_, str> {
    if text.is_ascii() {
        return text.into();
    }
    Normalizer::new_nfkc().normalize(&spell_out_layout(text)).chars().map(ascii_form).collect()
}

/// [`plain`], and in upper case, which has one form where lower case has two, as with σ and ς, or ss and ß.
pub fn fold(text: &str) -> String {
    plain(text).to_uppercase()
}

pub(super) fn composed(text: &str) -> Cow<'_, str> {
    Normalizer::new_nfc().normalize(text)
}

pub(super) fn category(character: char) -> GeneralCategory {
    CodePointMapData::<GeneralCategory>::new().get(character)
}

/// NFKC alone would turn `10²` into `102`, and `2½` into `21/2`.
fn spell_out_layout(text: &str) -> String {
    let is_raised = |character| matches!(character, '¹' | '²' | '³' | '⁰'..='⁾' | '™');
    let is_digit = |character| category(character) == GeneralCategory::DecimalNumber;
    let invisible = CodePointSetData::new::<DefaultIgnorableCodePoint>();
    let (mut spelt, mut previous) = (String::with_capacity(text.len()), ' ');
    for character in text.chars().filter(|character| character.is_ascii() || !invisible.contains(*character)) {
        match character {
            _ if character.is_ascii() => {}
            _ if is_raised(character) && !is_raised(previous) => spelt.push('^'),
            '₀'..='₉' if is_digit(previous) => spelt.push('_'),
            _ if is_digit(previous) && category(character) == GeneralCategory::OtherNumber => spelt.push(' '),
            _ => {}
        }
        spelt.push(character);
        previous = character;
    }
    spelt
}

fn ascii_form(character: char) -> char {
    match character {
        _ if character.is_ascii() => character,
        '‘'..='‛' | '‹' | '›' | 'ʼ' | '′' => '\'',
        '⁄' | '∕' => '/',
        // The Arabic decimal and thousands separators.
        '\u{66b}' => '.',
        '\u{66c}' => ',',
        _ if CodePointSetData::new::<QuotationMark>().contains(character) => '"',
        _ if CodePointSetData::new::<Dash>().contains(character) => '-',
        _ => ascii_digit(character).unwrap_or(character),
    }
}

/// Unicode puts each script's digits in a row, from 0 to 9.
fn ascii_digit(character: char) -> Option<char> {
    let digits = ('\0'..=character).rev().take_while(|other| category(*other) == GeneralCategory::DecimalNumber);
    char::from_digit((digits.count().checked_sub(1)? % 10) as u32, 10)
}
