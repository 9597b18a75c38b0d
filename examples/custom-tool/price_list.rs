//! A tool that differs by sample.

use evalq::{Call, DeferredTool, TaskState, Tool, ToolKind, ToolResult, TrialError, answer, async_trait, mistake};
use serde_json::{Map, Value, json};

/// Gives each trial a price list of its own, from the row's `prices`.
pub struct PriceLists;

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

    async fn call(&self, call: Call<'_>) -> Result<ToolResult, TrialError> {
        Ok(match call.arguments["item"].as_str().and_then(|item| self.0.get(item)) {
            Some(price) => answer(price.to_string()),
            None => mistake("that item is not on the list"),
        })
    }
}

#[cfg(test)]
mod tests {
    use evalq::{Reply, TestTrial, ToolCall, Toolbox};

    use super::*;

    #[tokio::test]
    async fn it_gives_the_rows_prices_and_no_others() {
        let ask =
            |item| ToolCall { id: String::new(), name: "price".into(), arguments: json!({"item": item}).to_string() };
        let reply = Reply { tool_calls: vec![ask("pear"), ask("plum")], ..Reply::default() };
        let mut trial = TestTrial::new("What is a pear?", "4").row(json!({"prices": {"pear": 4}})).reply(reply).start();
        let tools = Toolbox::default().with("price", PriceLists.build(trial.state()).unwrap().unwrap()).unwrap();

        trial.generate(tools.definitions()).await.unwrap();
        tools.answer_calls(&mut trial).await.unwrap();

        let results = Vec::from_iter(trial.state().messages[2..].iter().map(|message| message.content()));
        assert_eq!(results, ["4", "Error: that item is not on the list"]);
    }
}
