-- The clock that `trials.lease_until` runs on, and when the reaper last wound it. It starts one lease before the
-- latest of the leases that were given by the database's own clock.
ALTER TABLE deployment ADD COLUMN lease_clock BIGINT NOT NULL DEFAULT 0;
ALTER TABLE deployment ADD COLUMN wound_at BIGINT NOT NULL DEFAULT 0;
UPDATE deployment SET lease_clock = coalesce((SELECT max(lease_until) - 20000 FROM trials WHERE state = 'running'), 0);

-- When a run last became 'running', and when a trial last went back to 'pending'.
ALTER TABLE runs ADD COLUMN ready_at BIGINT NOT NULL DEFAULT 0;
ALTER TABLE trials ADD COLUMN ready_at BIGINT NOT NULL DEFAULT 0;
UPDATE runs SET ready_at = created_at;
