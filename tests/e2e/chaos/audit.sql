-- Has Postgres itself note who claims and who writes each trial, by connection name and not by the fence under test.

CREATE TABLE holders (n BIGINT PRIMARY KEY, worker TEXT NOT NULL);
CREATE TABLE audit (n BIGINT NOT NULL, event TEXT NOT NULL);

CREATE FUNCTION audit() RETURNS trigger LANGUAGE plpgsql AS $$
DECLARE
    writer TEXT := current_setting('application_name');
BEGIN
    IF OLD.state = 'pending' AND NEW.state = 'running' AND NEW.fence > OLD.fence THEN
        INSERT INTO holders VALUES (NEW.n, writer) ON CONFLICT (n) DO UPDATE SET worker = writer;
    ELSIF writer LIKE 'worker%' AND (OLD.state <> 'running' OR writer <> (SELECT worker FROM holders WHERE n = NEW.n)) THEN
        INSERT INTO audit VALUES (NEW.n, 'stale');
    END IF;
    IF NEW.state = 'completed' THEN
        INSERT INTO audit VALUES (NEW.n, 'completed');
    ELSIF NEW.deaths > OLD.deaths THEN
        INSERT INTO audit VALUES (NEW.n, 'reaped');
    END IF;
    RETURN NULL;
END $$;

CREATE TRIGGER audit AFTER UPDATE ON trials FOR EACH ROW EXECUTE FUNCTION audit();
