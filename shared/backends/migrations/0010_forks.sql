-- The trial that each fork was made from, which may since have been deleted.
CREATE TABLE forks (
    run TEXT PRIMARY KEY REFERENCES runs (id) ON DELETE CASCADE,
    source TEXT NOT NULL,
    source_trial BIGINT NOT NULL
);
CREATE INDEX forks_by_source ON forks (source, source_trial);
