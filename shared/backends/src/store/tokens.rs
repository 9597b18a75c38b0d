//! People's tokens: their digests, their spending limits, and what they have spent.

use evalq_core::plan::Budget;
use evalq_core::transcript::Usage;
use serde_json::to_string;

use super::sql::Row;
use super::{Result, Store};

#[derive(Clone, Debug)]
pub struct TokenRow {
    pub name: String,
    /// `None` once it is revoked.
    pub digest: Option<String>,
    /// Milliseconds since 1970.
    pub created_at: i64,
    /// Over all its runs, deleted ones included.
    pub limit: Budget,
    pub spent_tokens: u64,
    pub spent_cost: f64,
}

impl TokenRow {
    /// Why its runs may not go on, if it has reached its limit.
    pub fn exhausted(&self) -> Option<String> {
        let (name, limit) = (&self.name, self.limit.reached(self.spent_tokens, self.spent_cost)?);
        Some(format!(
            "`{name}` has reached its spending limit of {limit}; the operator can raise it with `evalq tokens limit`"
        ))
    }
}

const SELECT: &str = "SELECT name, digest, created_at, spending_limit, spent_tokens, spent_cost FROM tokens";

fn token_row(row: &Row) -> Result<TokenRow> {
    Ok(TokenRow {
        name: row.text(0)?,
        digest: row.maybe_str(1)?.map(String::from),
        created_at: row.number(2)?,
        limit: row.json(3)?,
        spent_tokens: row.number(4)? as u64,
        spent_cost: row.maybe_real(5)?.unwrap_or_default(),
    })
}

impl Store {
    /// Returns false, and does nothing, if the name has another token that is not revoked. A revoked name keeps its
    /// spend, and its limit unless one is given.
    pub async fn create_token(&self, name: &str, digest: &str, limit: Option<&Budget>) -> Result<bool> {
        let create = self.query(
            "INSERT INTO tokens (name, digest, created_at, spending_limit) VALUES ($1, $2, {now}, coalesce($3, '{}'))
             ON CONFLICT (name) DO UPDATE
             SET digest = $2, created_at = excluded.created_at, spending_limit = coalesce($3, tokens.spending_limit)
             WHERE tokens.digest IS NULL OR tokens.digest = $2",
        );
        let limit = limit.map(to_string).transpose()?;
        Ok(self.write("token", create.bind(name).bind(digest).bind(limit)).await? == 1)
    }

    pub async fn revoke_token(&self, name: &str) -> Result<()> {
        self.write("token", self.query("UPDATE tokens SET digest = NULL WHERE name = $1").bind(name)).await.map(drop)
    }

    pub async fn set_spending_limit(&self, name: &str, limit: &Budget) -> Result<()> {
        let set = self.query("UPDATE tokens SET spending_limit = $2 WHERE name = $1");
        self.write("token", set.bind(name).bind(to_string(limit)?)).await.map(drop)
    }

    /// By name, revoked ones included.
    pub async fn tokens(&self) -> Result<Vec<TokenRow>> {
        self.query(&format!("{SELECT} ORDER BY name")).fetch_all(&self.reader).await?.iter().map(token_row).collect()
    }

    pub async fn token(&self, name: &str) -> Result<Option<TokenRow>> {
        self.token_by("name", name).await
    }

    pub async fn token_with_digest(&self, digest: &str) -> Result<Option<TokenRow>> {
        self.token_by("digest", digest).await
    }

    async fn token_by(&self, column: &str, value: &str) -> Result<Option<TokenRow>> {
        let find = self.query(&format!("{SELECT} WHERE {column} = $1")).bind(value);
        find.fetch_optional(&self.reader).await?.as_ref().map(token_row).transpose()
    }

    /// Records all that a worker has spent so far on an owner's runs.
    pub async fn charge(&self, owner: &str, worker: &str, total: &Usage) -> Result<()> {
        let mut transaction = self.begin("charge").await?;
        // Locks the row, so that a repeat which overtakes its original cannot add the same difference.
        let lock = self.query(
            "INSERT INTO charges VALUES ($1, $2, 0, 0) ON CONFLICT (owner, worker) DO UPDATE SET tokens = charges.tokens",
        );
        lock.bind(owner).bind(worker).execute(&mut transaction).await?;
        for update in [
            "UPDATE tokens SET spent_tokens = spent_tokens + ($3 - old.tokens), spent_cost = spent_cost + ($4 - old.cost)
             FROM charges old WHERE name = $1 AND old.owner = $1 AND old.worker = $2",
            "UPDATE charges SET tokens = $3, cost = $4 WHERE owner = $1 AND worker = $2",
        ] {
            let update = self.query(update).bind(owner).bind(worker);
            update.bind(total.tokens() as i64).bind(total.cost.unwrap_or(0.0)).execute(&mut transaction).await?;
        }
        transaction.commit().await
    }

    /// Pauses the token's runs if it has reached its limit. A run with no trial left spends no more, and may complete.
    pub async fn enforce_spending_limit(&self, token: &TokenRow) -> Result<()> {
        let Some(reason) = token.exhausted() else { return Ok(()) };
        let pause = self.query(
            "UPDATE runs SET state = 'paused', reason = $2, changed_at = {now}
             WHERE state = 'running' AND owner = $1 AND completed + errored < total",
        );
        self.write("steer", pause.bind(&token.name).bind(to_string(&reason)?)).await.map(drop)
    }
}
