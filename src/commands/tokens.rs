//! `tokens create`, `list`, `limit` and `revoke`.

use axum::http::Method;
use evalq_coordinator::api::TokenStatus;

use crate::app::App;
use crate::cli::TokensCommand;
use crate::client::ApiCall;
use crate::display::{self, lists};
use crate::exit::Outcome;

pub async fn tokens(app: &App, command: TokensCommand) -> Outcome {
    app.require_cluster("tokens")?;
    let client = app.client().await?;
    match command {
        TokensCommand::Create { name, limit } => {
            let made: TokenStatus =
                client.json(ApiCall::post(&["tokens", &name]).query(limit.unwrap_or_default())).await?;
            display::inform(&format!("This is EVALQ_TOKEN for `{name}`. It cannot be shown again."));
            app.print(&made, |made| made.token.clone().unwrap_or_default())
        }
        TokensCommand::List => {
            app.print(&client.json::<Vec<_>>(ApiCall::get(&["tokens"])).await?, |tokens| lists::tokens(tokens))
        }
        TokensCommand::Limit { name, limit } => {
            let token = client.json(ApiCall::new(Method::PUT, &["tokens", &name, "limit"]).query(limit)).await?;
            app.print(&token, |token| lists::tokens(std::slice::from_ref(token)))
        }
        TokensCommand::Revoke { name } => {
            let token: TokenStatus = client.json(ApiCall::new(Method::DELETE, &["tokens", &name])).await?;
            app.print(&token, |_| format!("Revoked `{name}`. Its runs go on until you pause or cancel them."))
        }
    }
}
