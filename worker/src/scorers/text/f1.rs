//! F1 over the words of the output and of a target, whatever their case, order, punctuation and articles.

use std::collections::HashMap;

use evalq_shared::reading::number::{Number, last_number};

use super::fold_case;

#[derive(PartialEq, Eq, Hash)]
enum Token {
    Word(String),
    Number(Number),
}

/// How often each token occurs.
type Bag = HashMap<Token, usize>;

pub fn best(output: &str, targets: &[&str]) -> f64 {
    let output = fold_case(output);
    let [with_articles, without] = [true, false].map(|articles| bag(&output, articles));
    let against = |target: &&str| {
        let target = fold_case(target);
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
    for word in text.split_whitespace() {
        let tokens = match number(word) {
            Some(number) => vec![Token::Number(number)],
            None => word.split(['-', '–', '—']).filter_map(|part| token(part, articles)).collect(),
        };
        tokens.into_iter().for_each(|token| *bag.entry(token).or_default() += 1);
    }
    bag
}

fn token(part: &str, articles: bool) -> Option<Token> {
    number(part).map(Token::Number).or_else(|| {
        let word: String = part.chars().filter(|character| character.is_alphanumeric()).collect();
        let is_noise = word.is_empty() || (!articles && ["A", "AN", "THE"].contains(&word.as_str()));
        (!is_noise).then_some(Token::Word(word))
    })
}

/// A word that is one number, with any punctuation around it.
fn number(word: &str) -> Option<Number> {
    let core = word.trim_matches(|character: char| !character.is_alphanumeric());
    let is_numeral = core.bytes().all(|byte| byte.is_ascii_digit() || b",.".contains(&byte));
    (is_numeral && core.matches('.').count() < 2).then(|| last_number(word))?
}
