-- What a running trial has logged since the checkpoint that it began from, in pieces, for readers alone. Only the rows
-- of the trial's present fence count.
CREATE TABLE progress (
    run TEXT NOT NULL,
    trial BIGINT NOT NULL,
    fence BIGINT NOT NULL,
    start BIGINT NOT NULL,
    events TEXT NOT NULL,
    PRIMARY KEY (run, trial, fence, start)
);
