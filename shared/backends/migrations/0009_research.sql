-- Keys the markers in judges' prompts. The step that follows this file fills it in.
ALTER TABLE deployment ADD COLUMN secret TEXT NOT NULL DEFAULT '';

-- The eval as it was submitted, for readers. Earlier runs have only their plans.
ALTER TABLE plans ADD COLUMN eval TEXT;

-- From a finished trial's outcome, for the summary: what the model under test used, and how many calls were reused.
ALTER TABLE trials ADD COLUMN tokens BIGINT;
ALTER TABLE trials ADD COLUMN cost DOUBLE PRECISION;
ALTER TABLE trials ADD COLUMN reused_calls BIGINT;

-- The trials of other runs whose replies a trial may reuse: those of the same sample and epoch.
CREATE TABLE sources (
    run TEXT NOT NULL,
    trial BIGINT NOT NULL,
    source TEXT NOT NULL,
    source_trial BIGINT NOT NULL,
    PRIMARY KEY (run, trial, source)
);
