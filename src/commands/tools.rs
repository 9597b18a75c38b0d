//! `tools push` and `tools list`.

use std::path::Path;

use evalq_evalfile::submission::library_from_path;
use serde_json::{Map, json};

use crate::app::App;
use crate::client::ApiCall;
use crate::display::lists;
use crate::exit::Outcome;

pub async fn push(app: &App, file: &Path) -> Outcome {
    let (mut tools, mut scripts) = (Map::new(), Map::new());
    for (key, tool) in library_from_path(file)? {
        scripts.extend(tool.entry.script.clone().zip(tool.script.map(Into::into)));
        tools.insert(key, json!(tool.entry));
    }
    let client = if app.has_cluster() { app.client().await? } else { app.embedded().await?.client() };
    let pushed: Vec<_> =
        client.json(ApiCall::post(&["tools"]).json(&json!({"tools": tools, "scripts": scripts}))).await?;
    app.print(&pushed, |tools| lists::tools(tools))
}

pub async fn list(app: &App) -> Outcome {
    app.print(&app.client().await?.json::<Vec<_>>(ApiCall::get(&["tools"])).await?, |tools| lists::tools(tools))
}
