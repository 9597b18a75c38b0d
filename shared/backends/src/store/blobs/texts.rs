//! Keeps the images and long texts of samples and logs as blobs, so that each is stored once.
//!
//! In the stored JSON such a string, quotes and all, is replaced by [`MARK`] and the hash of its blob.
//!
//! The store does this itself so that it covers samples, messages and judges' requests, and no caller has to know.

use std::borrow::Cow;
use std::collections::HashMap;
use std::io::Cursor;
use std::ops::Range;
use std::sync::Arc;

use evalq_core::trial::RunId;
use futures::{StreamExt, TryStreamExt, stream};
use indexmap::IndexSet;
use serde::de::DeserializeOwned;

use super::Owner;
use super::get::gone;
use super::put::REQUESTS_AT_ONCE;
use super::tree::Tree;
use crate::retry::Outage;
use crate::store::sql::Row;
use crate::store::{Result, Store, StoreError};

/// JSON can hold it only as an escape, so no text can pass for a reference.
const MARK: char = '\u{1}';
const HASH_LENGTH: usize = 64;
const LONG_TEXT: usize = 64 << 10;
const LONG_IMAGE: usize = 2 << 10;
/// PNG, JPEG, GIF and WebP in base64, and any of them as a URL.
const IMAGE_STARTS: [&str; 5] = ["\"iVBORw0KGg", "\"/9j/", "\"R0lGOD", "\"UklGR", "\"data:image/"];

/// The long texts that some rows refer to, by hash. One that is lost or damaged fails only the rows that have it.
pub struct LongTexts(HashMap<String, Result<String, String>>);

impl LongTexts {
    /// Reads a column of those rows.
    pub fn json<T: DeserializeOwned>(&self, row: &Row, column: usize) -> Result<T> {
        Ok(serde_json::from_str(&self.restored(row.str(column)?)?)?)
    }

    /// Of a stored document, with its long texts.
    pub fn length(&self, stored: &str) -> usize {
        let texts = references(stored).filter_map(|(hash, _)| self.0.get(hash)?.as_ref().ok());
        stored.len() + texts.map(String::len).sum::<usize>()
    }

    fn restored<'a>(&self, stored: &'a str) -> Result<Cow<'a, str>> {
        let Some(first) = first_reference(stored) else { return Ok(stored.into()) };
        let mut parts = vec![&stored[..first]];
        for (hash, rest) in references(stored) {
            match self.0.get(hash).ok_or_else(gone)? {
                Ok(text) => parts.extend([text.as_str(), rest]),
                Err(why) => return Err(StoreError::Failed(format!("an image or a long text cannot be read: {why}"))),
            }
        }
        Ok(parts.concat().into())
    }
}

/// Reads a stored document with an empty text for each image and long text, which takes no further query.
pub fn parse_skipping_long_texts<T: DeserializeOwned>(stored: &str) -> Result<T> {
    parse_replacing(stored, |_| "\"\"".into())
}

/// Reads a stored document with a placeholder for each image and long text. [`hash_in_placeholder`] reads those.
pub fn parse_with_placeholders<T: DeserializeOwned>(stored: &str) -> Result<T> {
    parse_replacing(stored, |hash| format!("\"\\u0001{hash}\""))
}

/// `json` gives what stands for the blob with a hash.
fn parse_replacing<T: DeserializeOwned>(stored: &str, json: fn(&str) -> String) -> Result<T> {
    let first = stored.split(MARK).next().unwrap_or_default().to_owned();
    let whole = references(stored).fold(first, |whole, (hash, rest)| whole + &json(hash) + rest);
    Ok(serde_json::from_str(&whole)?)
}

/// A text of the user's may look like a placeholder, so the hash must be one that the `stored` documents refer to.
pub fn hash_in_placeholder<'a>(text: &'a str, stored: &[&str]) -> Option<&'a str> {
    let hash = text.strip_prefix(MARK)?;
    stored.iter().flat_map(|stored| references(stored)).any(|(known, _)| known == hash).then_some(hash)
}

/// An SQL condition: the JSON in `column` has a long text under one of these keys.
pub fn has_long_text(column: &str, keys: &[&str]) -> String {
    let under = Vec::from_iter(keys.iter().map(|key| format!("{column} LIKE '%\"{key}\":{MARK}%'")));
    format!("({column} LIKE '%{MARK}%' AND ({}))", under.join(" OR "))
}

/// Most documents have none, and the standard library's search is slow over all their bytes.
fn first_reference(stored: &str) -> Option<usize> {
    memchr::memchr(MARK as u8, stored.as_bytes())
}

/// Each hash, and what follows it up to the next.
fn references(stored: &str) -> impl Iterator<Item = (&str, &str)> {
    let rest = &stored[first_reference(stored).unwrap_or(stored.len())..];
    rest.split(MARK).skip(1).map(|part| part.split_at_checked(HASH_LENGTH).unwrap_or((part, "")))
}

/// Where the strings are that are worth a blob.
fn long_strings(json: &str) -> Vec<Range<usize>> {
    let (mut found, mut opened, mut escaped) = (Vec::new(), None, usize::MAX);
    if json.len() < LONG_IMAGE {
        return found;
    }
    for at in memchr::memchr2_iter(b'"', b'\\', json.as_bytes()) {
        match (json.as_bytes()[at], opened) {
            _ if at == escaped => {}
            (b'\\', _) => escaped = at + 1,
            (_, None) => opened = Some(at),
            (_, Some(start)) => {
                let (string, is_image) = (start..at + 1, |magic: &&str| json[start..].starts_with(magic));
                if string.len() >= LONG_TEXT || (string.len() >= LONG_IMAGE && IMAGE_STARTS.iter().any(is_image)) {
                    found.push(string);
                }
                opened = None;
            }
        }
    }
    found
}

/// `hash` names a string's blob.
fn shortened<'a, 'h>(json: &'a str, strings: &[Range<usize>], hash: impl Fn(&str) -> &'h str) -> Cow<'a, str> {
    let (mut short, mut done) = (String::new(), 0);
    for string in strings {
        short += &format!("{}{MARK}{}", &json[done..string.start], hash(&json[string.clone()]));
        done = string.end;
    }
    if done == 0 { json.into() } else { (short + &json[done..]).into() }
}

impl Store {
    /// Stores the long texts of these JSON documents for as long as the run lasts, and gives what is left of each. It
    /// waits through any outage, and with no long text it does not wait at all.
    pub(in crate::store) async fn store_long_texts<'a>(
        &self,
        run: &RunId,
        documents: &[&'a str],
    ) -> Result<Vec<Cow<'a, str>>> {
        let strings = Vec::from_iter(documents.iter().map(|json| long_strings(json)));
        let mut texts = IndexSet::new();
        for (json, strings) in documents.iter().zip(&strings) {
            texts.extend(strings.iter().map(|string| &json[string.clone()]));
        }
        let mut hashes = HashMap::new();
        if !texts.is_empty() {
            let copies = Vec::from_iter(texts.iter().map(|text| Arc::<[u8]>::from(text.as_bytes())));
            let trees = move || {
                let trees = copies.clone().into_iter().flat_map(|text| Tree::of(Cursor::new(text)));
                Ok(Box::new(trees) as Box<dyn Iterator<Item = _> + Send>)
            };
            hashes.extend(texts.into_iter().zip(Box::pin(self.put_trees(run, Owner::Eval, trees)).await?));
        }
        let hash = |text: &str| hashes[text].as_str();
        Ok(documents.iter().zip(&strings).map(|(json, strings)| shortened(json, strings, hash)).collect())
    }

    /// Those that a column of these rows refers to. It does not wait for an outage to end.
    pub(in crate::store) async fn long_texts(&self, rows: &[Row], column: usize) -> Result<LongTexts> {
        let mut hashes = IndexSet::new();
        for row in rows {
            let stored = row.maybe_str(column)?.unwrap_or_default();
            hashes.extend(references(stored).map(|(hash, _)| hash.to_owned()));
        }
        let reads = Vec::from_iter(hashes.into_iter().map(|hash| self.long_text(hash)));
        Ok(LongTexts(stream::iter(reads).buffer_unordered(REQUESTS_AT_ONCE).try_collect().await?))
    }

    /// False only if the run has no long text.
    pub(in crate::store) async fn may_have_long_texts(&self, run: &RunId) -> Result<bool> {
        let find = self.query("SELECT owner FROM blobs WHERE run = $1 AND owner = $2 LIMIT 1");
        Ok(!find.bind(&run.0).bind(Owner::Eval.column()).fetch_all(&self.reader).await?.is_empty())
    }

    /// `None` if it is lost or damaged.
    pub(in crate::store) async fn decoded_long_text(&self, hash: &str) -> Result<Option<String>> {
        Ok(self.long_text(hash.into()).await?.1.ok().and_then(|json| serde_json::from_str(&json).ok()))
    }

    async fn long_text(&self, hash: String) -> Result<(String, Result<String, String>)> {
        let read = async { self.contents(self.leaves(&hash).await?, false).try_concat().await };
        match read.await {
            Ok(bytes) => Ok((hash, String::from_utf8(bytes).map_err(|error| error.to_string()))),
            Err(error) if error.is_outage() || matches!(error, StoreError::Objects(_)) => Err(error),
            Err(error) => Ok((hash, Err(error.to_string()))),
        }
    }
}

#[cfg(test)]
mod tests {
    use rand::rngs::StdRng;
    use rand::seq::IndexedRandom;
    use rand::{RngExt, SeedableRng};
    use serde_json::json;

    use super::*;

    #[test]
    fn any_json_comes_back_and_keeps_no_long_string() {
        let mut random = StdRng::seed_from_u64(1);
        let (long, image) = ("é".repeat(LONG_TEXT), format!("/9j/{}", "A".repeat(LONG_IMAGE)));
        let pieces = ["\"", "\\", "\\\"", "\u{1}", "a", "\n", "{", &long, &image];
        for _ in 0..100 {
            let mut text = || {
                let count = random.random_range(0..4);
                String::from_iter((0..count).map(|_| *pieces.choose(&mut random).unwrap()))
            };
            let json = json!([text(), {text(): text(), "n": 1}, text(), image]).to_string();
            let strings = long_strings(&json);
            let texts = strings.iter().enumerate().map(|(n, at)| (format!("{n:064}"), Ok(json[at.clone()].to_owned())));
            let texts = LongTexts(texts.collect());
            let hash = |text: &str| texts.0.iter().find(|(_, it)| it.as_deref() == Ok(text)).unwrap().0.as_str();
            let short = shortened(&json, &strings, hash);
            assert!(!short.contains('é') && !short.contains(",\"/9j/"));
            assert!(texts.restored(&short).unwrap() == json);
        }
    }
}
