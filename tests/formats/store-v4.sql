-- A store as format 4 wrote it. Never edit this file.
PRAGMA user_version = 4;
CREATE TABLE events (
    time DOUBLE PRECISION NOT NULL, position BIGINT NOT NULL, tenant TEXT NOT NULL,
    room TEXT NOT NULL, type TEXT NOT NULL, detail TEXT NOT NULL);
CREATE INDEX events_by_room ON events (room, tenant, type, time);
CREATE INDEX events_by_tenant ON events (tenant, type, time);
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
CREATE TABLE shelves (
    id TEXT PRIMARY KEY, shelf TEXT NOT NULL, tenant TEXT NOT NULL, name TEXT NOT NULL,
    record TEXT NOT NULL, expires DOUBLE PRECISION);
CREATE INDEX shelves_by_tenant ON shelves (tenant, shelf);
CREATE TABLE holds (
    holder TEXT NOT NULL, digest TEXT NOT NULL, expires DOUBLE PRECISION,
    PRIMARY KEY (holder, digest));
CREATE INDEX holds_by_digest ON holds (digest);
CREATE TABLE objects (
    name TEXT PRIMARY KEY, digest TEXT NOT NULL, size BIGINT NOT NULL, state TEXT NOT NULL);
CREATE INDEX objects_by_digest ON objects (digest);
CREATE TABLE nodes (run TEXT PRIMARY KEY, name TEXT NOT NULL, beats BIGINT NOT NULL);
CREATE TABLE places (
    tenant TEXT NOT NULL, run TEXT NOT NULL, rooms BIGINT NOT NULL, PRIMARY KEY (tenant, run));
CREATE TABLE pins (name TEXT PRIMARY KEY, run TEXT NOT NULL, time DOUBLE PRECISION NOT NULL);
INSERT INTO shelves VALUES
    ('snapshots/07fad54f7446269afc481e30/8dc312577f567548b7f81d58', 'snapshots', 'acme', 'sn-0123456789abcdef', '{"format":1,"name":"sn-0123456789abcdef","created":1798268191.5,"expires":null,"contents":{"base":null,"layers":["1111111111111111111111111111111111111111111111111111111111111111"],"changes_usr":false,"python":"","config":{"env":{"MODE":"sample"}}},"room":"rm-0123456789abcdef","wall":"container","memory":null,"had_variables":false,"size":10240}', NULL);
INSERT INTO holds VALUES ('snapshots/07fad54f7446269afc481e30/8dc312577f567548b7f81d58', '1111111111111111111111111111111111111111111111111111111111111111', NULL);
INSERT INTO objects VALUES ('blobs/1111111111111111111111111111111111111111111111111111111111111111-0123456789abcdef', '1111111111111111111111111111111111111111111111111111111111111111', 10240, 'ready');
INSERT INTO nodes VALUES ('b', 'node-0', 12);
INSERT INTO places VALUES ('acme', 'b', 2);
INSERT INTO pins VALUES ('sample', 'b', 1798000000.5);
CREATE INDEX actions_by_room ON actions (room, time);
CREATE TABLE room_labels (
    room TEXT PRIMARY KEY, tenant TEXT NOT NULL, name TEXT NOT NULL, labels TEXT NOT NULL,
    time DOUBLE PRECISION NOT NULL);
CREATE INDEX room_labels_by_name ON room_labels (tenant, name);
INSERT INTO room_labels VALUES ('rm-1', 'local', 'nightly', '{"name":"nightly"}', 1798000000.25);
