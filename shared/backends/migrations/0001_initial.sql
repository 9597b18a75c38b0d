-- One text for Postgres and SQLite; on SQLite, BYTEA is read as BLOB. Times are milliseconds by the database's clock.
-- Whatever came from a user or a model is stored as JSON text, in which NUL is a harmless escape.

CREATE TABLE deployment (
    id TEXT NOT NULL,
    -- The coordinator that dispatches and reaps, and until when.
    leader TEXT NOT NULL DEFAULT '',
    leads_until BIGINT NOT NULL DEFAULT 0
);

CREATE TABLE runs (
    id TEXT PRIMARY KEY,
    -- As in the API, or 'admitting' or 'deleting', in which no reader sees the run.
    state TEXT NOT NULL,
    reason TEXT,
    lane TEXT NOT NULL,
    traceparent TEXT,
    request_key TEXT UNIQUE,
    request_digest TEXT,
    created_at BIGINT NOT NULL,
    finished_at BIGINT,
    epochs BIGINT NOT NULL,
    total BIGINT NOT NULL,
    completed BIGINT NOT NULL DEFAULT 0,
    errored BIGINT NOT NULL DEFAULT 0,
    -- Rises whenever a trial finishes or is retried. `summary` is of revision `summarised`.
    revision BIGINT NOT NULL DEFAULT 1,
    summarised BIGINT NOT NULL DEFAULT 0,
    summarised_at BIGINT NOT NULL DEFAULT 0,
    summary TEXT,
    keeps_files BIGINT NOT NULL DEFAULT 1,
    budget TEXT NOT NULL,
    heading TEXT NOT NULL
);
CREATE INDEX runs_by_age ON runs (created_at, id);
CREATE INDEX runs_by_state ON runs (state);
CREATE INDEX runs_to_summarise ON runs (id) WHERE summarised <> revision;
CREATE INDEX runs_with_files ON runs (finished_at) WHERE keeps_files = 1;

-- Apart from `runs`, whose rows are rewritten with every batch.
CREATE TABLE plans (
    run TEXT PRIMARY KEY REFERENCES runs (id) ON DELETE CASCADE,
    body TEXT NOT NULL
);

CREATE TABLE samples (
    run TEXT NOT NULL,
    n BIGINT NOT NULL,
    id TEXT NOT NULL,
    -- [id, group, cluster, fingerprint]
    label TEXT NOT NULL,
    body TEXT NOT NULL,
    PRIMARY KEY (run, n)
);

CREATE TABLE trials (
    run TEXT NOT NULL,
    n BIGINT NOT NULL,
    sample BIGINT NOT NULL,
    state TEXT NOT NULL DEFAULT 'pending',
    fence BIGINT NOT NULL DEFAULT 0,
    attempts BIGINT NOT NULL DEFAULT 0,
    deaths BIGINT NOT NULL DEFAULT 0,
    alone BIGINT NOT NULL DEFAULT 0,
    lease_until BIGINT NOT NULL DEFAULT 0,
    -- [ended_by, {score: value}]
    marks TEXT,
    checkpoint TEXT,
    outcome TEXT,
    PRIMARY KEY (run, n)
);
CREATE INDEX trials_pending ON trials (run, n) WHERE state = 'pending';
CREATE INDEX trials_running ON trials (run, n) WHERE state = 'running';

-- A transcript in pieces. `start` is the position of a piece's first message.
CREATE TABLE history (
    run TEXT NOT NULL,
    trial BIGINT NOT NULL,
    start BIGINT NOT NULL,
    messages TEXT NOT NULL,
    PRIMARY KEY (run, trial, start)
);

-- Files by hash, in parts. The owner is a trial's number, or -1 for what came with the eval.
CREATE TABLE blobs (
    run TEXT NOT NULL REFERENCES runs (id) ON DELETE CASCADE,
    owner BIGINT NOT NULL,
    hash TEXT NOT NULL,
    part BIGINT NOT NULL,
    data BYTEA NOT NULL,
    PRIMARY KEY (run, owner, hash, part)
);

-- Small things known about a run: its assets, pinned images, notes, and each worker's spend.
CREATE TABLE facts (
    run TEXT NOT NULL REFERENCES runs (id) ON DELETE CASCADE,
    kind TEXT NOT NULL,
    name TEXT NOT NULL,
    value TEXT NOT NULL,
    PRIMARY KEY (run, kind, name)
);

CREATE TABLE library (
    name TEXT NOT NULL,
    version BIGINT NOT NULL,
    definition TEXT NOT NULL,
    PRIMARY KEY (name, version)
);
INSERT INTO library VALUES ('web_search', 1, '{"entry":{"native":"web_search"},"script":null}');

CREATE TABLE workers (
    id TEXT PRIMARY KEY,
    seen_at BIGINT NOT NULL,
    status TEXT NOT NULL
);
