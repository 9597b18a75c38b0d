//! What a model's tokens cost. Prices come only from the operator's settings.

use serde::{Deserialize, Deserializer, Serialize};

use crate::transcript::Usage;

/// What a million tokens cost. Cached tokens with no price of their own cost as much as other input.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Price {
    #[serde(deserialize_with = "amount")]
    pub input: f64,
    #[serde(deserialize_with = "amount")]
    pub output: f64,
    #[serde(default, deserialize_with = "some_amount", skip_serializing_if = "Option::is_none")]
    pub cache_read: Option<f64>,
    #[serde(default, deserialize_with = "some_amount", skip_serializing_if = "Option::is_none")]
    pub cache_write: Option<f64>,
}

/// A negative or NaN price would keep a cost limit from ever being reached.
fn amount<'de, D: Deserializer<'de>>(source: D) -> Result<f64, D::Error> {
    Some(f64::deserialize(source)?)
        .filter(|amount| amount.is_finite() && *amount >= 0.0)
        .ok_or_else(|| serde::de::Error::custom("a price is a finite number, 0 or more"))
}

fn some_amount<'de, D: Deserializer<'de>>(source: D) -> Result<Option<f64>, D::Error> {
    amount(source).map(Some)
}

impl Price {
    pub fn cost(&self, usage: &Usage) -> f64 {
        let lines = [
            (usage.uncached_tokens(), self.input),
            (usage.cache_read_tokens, self.cache_read.unwrap_or(self.input)),
            (usage.cache_write_tokens, self.cache_write.unwrap_or(self.input)),
            (usage.output_tokens, self.output),
        ];
        lines.iter().map(|&(tokens, price)| tokens as f64 * price).sum::<f64>() / 1e6
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cached_tokens_are_priced_once() {
        let price: Price = toml::from_str("input = 2\noutput = 10\ncache_read = 0.5").unwrap();
        let usage = Usage {
            input_tokens: 4_000_000,
            cache_read_tokens: 2_000_000,
            cache_write_tokens: 1_000_000,
            output_tokens: 500_000,
            ..Usage::default()
        };
        assert_eq!(price.cost(&usage), 2.0 + 1.0 + 2.0 + 5.0);
        assert!(toml::from_str::<Price>("input = -1\noutput = 1").is_err());
        assert!(toml::from_str::<Price>("input = 1\noutput = nan").is_err());
    }
}
