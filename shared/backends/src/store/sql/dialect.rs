//! The SQL that differs between Postgres and SQLite.

pub struct Dialect {
    /// Milliseconds since 1970.
    pub now: &'static str,
    /// Makes other transactions that run this script wait until this one ends.
    pub exclude_others: &'static str,
    pub blob: &'static str,
    /// Makes a column fit for `LIKE` with a pattern in lower case, so that ASCII letters match in either case.
    pub caseless: fn(&str) -> String,
    /// Selects a batch with this many columns. The text is the same for any number of rows, so it is prepared once.
    pub(super) rows: fn(usize) -> String,
}

pub static POSTGRES: Dialect = Dialect {
    now: "CAST(extract(epoch FROM clock_timestamp()) * 1000 AS BIGINT)",
    exclude_others: "SET LOCAL client_min_messages = error; DO 'BEGIN PERFORM pg_advisory_xact_lock(435644099697); END'",
    blob: "BYTEA",
    caseless: |column| format!(r#"lower({column} COLLATE "C")"#),
    rows: |width| format!("SELECT * FROM unnest({})", numbered("$", width)),
};

pub static SQLITE: Dialect = Dialect {
    now: "CAST(unixepoch('subsec') * 1000 AS BIGINT)",
    // Every transaction does.
    exclude_others: "",
    blob: "BLOB",
    caseless: |column| column.into(),
    // Without a `WHERE`, SQLite takes the `ON` of `ON CONFLICT` for that of a join.
    rows: |width| format!("SELECT {} FROM batch WHERE true", numbered("column", width)),
};

/// `prefix1, prefix2` and so on.
pub(super) fn numbered(prefix: &str, count: usize) -> String {
    Vec::from_iter((1..=count).map(|n| format!("{prefix}{n}"))).join(", ")
}
