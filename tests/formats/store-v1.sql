-- A store as format 1 wrote it. Never edit this file.
PRAGMA user_version = 1;
CREATE TABLE events (
    time DOUBLE PRECISION NOT NULL, position BIGINT NOT NULL, tenant TEXT NOT NULL,
    room TEXT NOT NULL, type TEXT NOT NULL, detail TEXT NOT NULL);
CREATE INDEX events_by_room ON events (room, time);
CREATE INDEX events_by_time ON events (time);
CREATE TABLE actions (
    id TEXT PRIMARY KEY, time DOUBLE PRECISION NOT NULL, tenant TEXT NOT NULL,
    room TEXT NOT NULL, kind TEXT NOT NULL, target TEXT NOT NULL, outcome TEXT NOT NULL,
    reconciled INTEGER NOT NULL DEFAULT 0, note TEXT NOT NULL DEFAULT '', run TEXT NOT NULL);
CREATE INDEX actions_by_outcome ON actions (outcome);
CREATE INDEX actions_by_time ON actions (time);
CREATE TABLE open_rooms (room TEXT PRIMARY KEY, tenant TEXT NOT NULL, run TEXT NOT NULL);
CREATE TABLE journal_offsets (journal TEXT PRIMARY KEY, position BIGINT NOT NULL);
INSERT INTO events VALUES (1798000000.5, 90, 'local', 'rm-1', 'exec', '{"command":"true"}');
INSERT INTO actions VALUES
    ('rm-1-1', 1798000001.5, 'local', 'rm-1', 'request', 'POST https://example.com/', 'unknown', 1, 'refunded', 'b');
