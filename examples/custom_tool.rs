//! A whole evalq with a tool and a scorer of its own, written in Rust.
//!
//! ```sh
//! cargo run --example custom_tool -- run examples/custom-tool/eval.yaml
//! ```

use std::process::ExitCode;

use evalq::{
    Call, DeferredTool, Registry, Score, Scorer, Scores, Setback, TaskState, Tool, ToolKind, ToolResult, Trial, answer,
    async_trait, mistake, single,
};
use serde_json::{Map, Value, json};

fn main() -> ExitCode {
    evalq::main(Registry::default().tool("price_list", PriceLists).scorer("closeness", Closeness))
}

/// Gives each trial a price list of its own, from the row's `prices`.
struct PriceLists;

impl DeferredTool for PriceLists {
    fn build(&self, state: &TaskState) -> Result<Option<Box<dyn Tool>>, String> {
        match &state.row["prices"] {
            Value::Object(prices) => Ok(Some(Box::new(PriceList(prices.clone())))),
            Value::Null => Ok(None),
            _ => Err("`prices` must be a map of item to price".into()),
        }
    }
}

struct PriceList(Map<String, Value>);

#[async_trait]
impl Tool for PriceList {
    fn definition(&self) -> ToolKind {
        let items = Vec::from_iter(self.0.keys().map(String::as_str)).join(", ");
        ToolKind::Function {
            description: format!("Gives the price of one of: {items}."),
            schema: json!({"type": "object", "properties": {"item": {"type": "string"}}, "required": ["item"]}),
        }
    }

    async fn call(&self, call: Call<'_>) -> Result<ToolResult, Setback> {
        Ok(match call.arguments["item"].as_str().and_then(|item| self.0.get(item)) {
            Some(price) => answer(price.to_string()),
            None => mistake("that item is not on the list"),
        })
    }
}

/// 1 for the right number, falling to 0 for one that is off by as much as the target itself.
struct Closeness;

#[async_trait]
impl Scorer for Closeness {
    async fn score(&self, name: &str, state: &TaskState, _: &Trial) -> Result<Scores, Setback> {
        let number = |text: &str| text.trim().parse().ok().filter(|number: &f64| number.is_finite());
        let target = state.target.all().first().and_then(|target| number(target)).filter(|target| *target > 0.0);
        let score = match (number(&state.output), target) {
            // The dataset's fault, so it must not count against the model.
            (_, None) => Score::unscored("the target is not a positive number"),
            (None, _) => Score::of(0.0).because("the answer is not a number"),
            (Some(given), Some(target)) => Score::of((1.0 - (given - target).abs() / target).max(0.0)),
        };
        Ok(single(name, score))
    }
}
