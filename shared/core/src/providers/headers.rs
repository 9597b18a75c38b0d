//! Extra HTTP headers for a provider. Their values may be secrets, so no error and no `Debug` output shows one.

use http::header::{CONTENT_LENGTH, HeaderMap, HeaderName, HeaderValue, TRANSFER_ENCODING};
use serde::de::Error;
use serde::{Deserialize, Deserializer};
use serde_json::Value;

/// How the names of headers end whose values are public, and may well be part of an answer, such as a date.
const PUBLIC: [&str; 7] = ["version", "beta", "referer", "title", "user-agent", "accept", "content-type"];

#[derive(Clone, Debug, Default)]
pub struct Headers(pub(super) HeaderMap);

impl<'de> Deserialize<'de> for Headers {
    /// By way of `Value`, since serde's own error for a wrong type quotes what it found.
    fn deserialize<D: Deserializer<'de>>(source: D) -> Result<Self, D::Error> {
        let Value::Object(table) = Value::deserialize(source)? else {
            return Err(D::Error::custom("`headers` is a table of names and values"));
        };
        let header = |(name, value): (String, Value)| {
            let name = HeaderName::try_from(name).map_err(|_| "a key of `headers` is not the name of a header")?;
            if [CONTENT_LENGTH, TRANSFER_ENCODING].contains(&name) {
                return Err(format!("evalq sets the header `{name}` itself"));
            }
            let value = value.as_str().filter(|text| text.is_ascii()).and_then(|text| text.trim().parse().ok());
            let mut value: HeaderValue =
                value.ok_or(format!("the header `{name}` must be one line of ASCII text, in quotes"))?;
            value.set_sensitive(true);
            Ok((name, value))
        };
        table.into_iter().map(header).collect::<Result<_, String>>().map(Self).map_err(D::Error::custom)
    }
}

/// The values that may be secrets. A server may echo one without its scheme, as in `Bearer TOKEN`.
pub(super) fn secrets(headers: &HeaderMap) -> impl Iterator<Item = &str> {
    let private = headers.iter().filter(|(name, _)| !PUBLIC.iter().any(|ending| name.as_str().ends_with(ending)));
    let values = private.filter_map(|(_, value)| value.to_str().ok());
    values.flat_map(|value| [Some(value), value.split_once(' ').map(|(_, token)| token)]).flatten()
}
