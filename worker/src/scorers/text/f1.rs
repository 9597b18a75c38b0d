//! F1 over the words of the output and of a target, whatever their case, order, punctuation and articles.

use std::collections::HashMap;

use evalq_core::reading::number::Number;
use evalq_core::reading::typography::fold;
use evalq_core::reading::words::{characters_and_runs, is_word_character};

#[derive(PartialEq, Eq, Hash)]
enum Token {
    Word(String),
    Number(Number),
}

/// How often each token occurs.
type Bag = HashMap<Token, usize>;

pub fn best(output: &str, targets: &[&str]) -> f64 {
    let output = fold(output);
    let [with_articles, without] = [true, false].map(|articles| bag(&output, articles));
    let against = |target: &&str| {
        let target = fold(target);
        match bag(&target, false) {
            // A target such as "A" is nothing but an article.
            empty if empty.is_empty() => f1(&with_articles, &bag(&target, true)),
            expected => f1(&without, &expected),
        }
    };
    targets.iter().map(against).fold(0.0, f64::max)
}

fn f1(output: &Bag, target: &Bag) -> f64 {
    let shared: usize = target.iter().filter_map(|(token, count)| Some(output.get(token)?.min(count))).sum();
    let total: usize = output.values().chain(target.values()).sum();
    2.0 * shared as f64 / total.max(1) as f64
}

fn bag(text: &str, articles: bool) -> Bag {
    let mut bag = Bag::new();
    for word in text.split_whitespace().flat_map(characters_and_runs) {
        let tokens = match number(word) {
            Some(number) => vec![Token::Number(number)],
            None => word.split('-').filter_map(|part| token(part, articles)).collect(),
        };
        tokens.into_iter().for_each(|token| *bag.entry(token).or_default() += 1);
    }
    bag
}

fn token(part: &str, articles: bool) -> Option<Token> {
    number(part).map(Token::Number).or_else(|| {
        let word: String = part.chars().filter(|character| is_word_character(*character)).collect();
        let is_noise = word.is_empty() || (!articles && ["A", "AN", "THE"].contains(&word.as_str()));
        (!is_noise).then_some(Token::Word(word))
    })
}

/// A word that is one number, with any punctuation around it.
fn number(word: &str) -> Option<Number> {
    let is_punctuation = |character: char| !character.is_alphanumeric();
    let unsigned = word.trim_start_matches(is_punctuation);
    let before = &word[..word.len() - unsigned.len()];
    let has_point = before.ends_with('.') && !before.ends_with("..");
    let digits = word[before.len() - usize::from(has_point)..].trim_end_matches(is_punctuation);
    let is_numeral = digits.bytes().all(|byte| byte.is_ascii_digit() || b",.".contains(&byte));
    Some(is_numeral.then(|| Number::from_digits(digits))??.negated_if(before.matches('-').count() == 1))
}
