//! The tool library. A version, once stored, never changes.

use evalq_core::plan::LibraryTool;
use indexmap::IndexMap;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::sql::Row;
use super::{Result, Store};

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct LibraryEntry {
    pub key: String,
    pub version: u32,
    #[serde(flatten)]
    #[schema(value_type = Object)]
    pub tool: LibraryTool,
}

const FIND: &str = "SELECT name, version, definition FROM library WHERE name = $1 AND $2 IN (0, version) ORDER BY version DESC LIMIT 1";

fn entry(row: &Row) -> Result<LibraryEntry> {
    Ok(LibraryEntry { key: row.text(0)?, version: row.number(1)? as u32, tool: row.json(2)? })
}

impl Store {
    /// Stores each tool that differs from its latest version as the next one, and returns the latest of each.
    pub async fn push_tools(&self, tools: &IndexMap<String, LibraryTool>) -> Result<Vec<LibraryEntry>> {
        let mut transaction = self.begin("library").await?;
        self.lock_out_others(&mut transaction).await?;
        let mut pushed = Vec::new();
        for (key, tool) in tools {
            let found = self.query(FIND).bind(key).bind(0_i64).fetch_optional(&mut transaction).await?;
            let latest = found.as_ref().map(entry).transpose()?;
            let mut version = latest.as_ref().map_or(0, |latest| latest.version);
            if latest.is_none_or(|latest| latest.tool != *tool) {
                version += 1;
                let insert = self.query("INSERT INTO library VALUES ($1, $2, $3)").bind(key).bind(i64::from(version));
                insert.bind(serde_json::to_string(tool)?).execute(&mut transaction).await?;
            }
            pushed.push(LibraryEntry { key: key.clone(), version, tool: tool.clone() });
        }
        transaction.commit().await?;
        Ok(pushed)
    }

    /// Without a `version`, the latest.
    pub async fn library_tool(&self, key: &str, version: Option<u32>) -> Result<Option<LibraryEntry>> {
        let find = self.query(FIND).bind(key).bind(i64::from(version.unwrap_or(0)));
        find.fetch_optional(&self.reader).await?.as_ref().map(entry).transpose()
    }

    /// The latest version of every tool.
    pub async fn library(&self) -> Result<Vec<LibraryEntry>> {
        let all = self.query(
            "SELECT name, version, definition FROM library
             WHERE version = (SELECT max(version) FROM library other WHERE other.name = library.name) ORDER BY name",
        );
        all.fetch_all(&self.reader).await?.iter().map(entry).collect()
    }
}
