-- A run with metrics completes when a worker has stored them. They are NULL until then, and again after `retry`.
ALTER TABLE runs ADD COLUMN has_metrics BIGINT NOT NULL DEFAULT 0;
ALTER TABLE runs ADD COLUMN metrics TEXT;

-- The job of computing them is held as a trial is. Its lease is 0 while nobody has it.
ALTER TABLE runs ADD COLUMN metrics_fence BIGINT NOT NULL DEFAULT 0;
ALTER TABLE runs ADD COLUMN metrics_attempts BIGINT NOT NULL DEFAULT 0;
ALTER TABLE runs ADD COLUMN metrics_lease_until BIGINT NOT NULL DEFAULT 0;
