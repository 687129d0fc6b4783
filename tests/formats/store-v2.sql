-- A store as format 2 wrote it. Never edit this file.
PRAGMA user_version = 2;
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
CREATE TABLE tenants (name TEXT PRIMARY KEY, terms TEXT NOT NULL);
CREATE TABLE tokens (
    id TEXT PRIMARY KEY, hash TEXT NOT NULL UNIQUE, tenant TEXT NOT NULL, scopes TEXT NOT NULL,
    created DOUBLE PRECISION NOT NULL, expires DOUBLE PRECISION,
    revoked INTEGER NOT NULL DEFAULT 0, note TEXT NOT NULL);
CREATE TABLE usage (
    tenant TEXT NOT NULL, minute BIGINT NOT NULL, wall TEXT NOT NULL, rooms BIGINT NOT NULL,
    awake_seconds DOUBLE PRECISION NOT NULL, cpu_seconds DOUBLE PRECISION NOT NULL,
    memory_seconds DOUBLE PRECISION NOT NULL, network_sent BIGINT NOT NULL,
    network_received BIGINT NOT NULL, PRIMARY KEY (tenant, minute, wall));
INSERT INTO tenants VALUES ('acme', '{"rate":7}');
INSERT INTO tokens VALUES
    ('tk-5830ff2e85b8', '5830ff2e85b8e7d5435296dde0d267fa68952127e4d1511b4d9696a08c3a8013', 'acme', 'rooms files', 1798000000.5, NULL, 0, 'sample');
INSERT INTO usage VALUES ('acme', 29966666, 'container', 2, 1.5, 0.5, 1024, 5000000000, 7);
