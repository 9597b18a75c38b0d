-- One row for each score of a completed trial. `name` is JSON text. `pending` is the key of the fact that would turn
-- this unscored trial into the model's failure.
CREATE TABLE scores (
    run TEXT NOT NULL,
    trial BIGINT NOT NULL,
    position BIGINT NOT NULL,
    name TEXT NOT NULL,
    value DOUBLE PRECISION,
    cause TEXT,
    pending TEXT,
    PRIMARY KEY (run, trial, position)
);
CREATE INDEX scores_pending ON scores (run, pending) WHERE pending IS NOT NULL;

-- The step that follows this file moves the scores out of the column, and leaves only how the trial ended.
ALTER TABLE trials RENAME COLUMN marks TO ended_by;

-- Equal for errored trials that failed for one cause.
ALTER TABLE trials ADD COLUMN error_key TEXT;
-- Why each failed attempt failed: one JSON string on each line.
ALTER TABLE trials ADD COLUMN failed_attempts TEXT NOT NULL DEFAULT '';

-- A message is one kind of event, so the stored pieces stay as they are.
ALTER TABLE history RENAME COLUMN messages TO events;

-- What an unfinished trial's model calls gave, in pieces, for a solver that can only start again.
CREATE TABLE replies (
    run TEXT NOT NULL,
    trial BIGINT NOT NULL,
    start BIGINT NOT NULL,
    replies TEXT NOT NULL,
    PRIMARY KEY (run, trial, start)
);
