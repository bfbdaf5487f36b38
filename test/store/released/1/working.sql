PRAGMA application_id = 1094796115;
BEGIN TRANSACTION;
CREATE TABLE contexts (id TEXT PRIMARY KEY, owner INTEGER NOT NULL, used_at INTEGER NOT NULL) WITHOUT ROWID;
INSERT INTO "contexts" VALUES('01a2e0a3-22eb-7363-bf59-adc0e457dd16',1,1799065117419);
CREATE TABLE event_log (one INTEGER PRIMARY KEY CHECK (one = 1), name TEXT NOT NULL, dropped_through INTEGER NOT NULL);
INSERT INTO "event_log" VALUES(1,'40f381369aef',0);
CREATE TABLE events (id INTEGER PRIMARY KEY AUTOINCREMENT, type TEXT NOT NULL, created_at INTEGER NOT NULL,
     earlier TEXT, payload TEXT NOT NULL);
INSERT INTO "events" VALUES(1,'a2a.task.created',1799065117420,'[]','{"taskId":"01a2e0a3-22eb-7362-9cba-cb62e396412c","contextId":"01a2e0a3-22eb-7363-bf59-adc0e457dd16","state":"TASK_STATE_WORKING","caller":"key:customer","messageId":"eb9cc818-d6b0-43fc-9784-d256043f55f8","parts":[{"text":"Two seats to Lisbon"}],"context":{"caller":"key:customer","predicates":{},"relayPredicates":{}}}');
CREATE TABLE followed_tasks (destination TEXT NOT NULL, taskId TEXT NOT NULL, contextId TEXT NOT NULL,
     state TEXT NOT NULL, seen TEXT NOT NULL, expiresAt INTEGER NOT NULL, cancelAt INTEGER, dueAt INTEGER NOT NULL,
     delayMs INTEGER NOT NULL, token TEXT, seals TEXT NOT NULL, bytes INTEGER NOT NULL,
     PRIMARY KEY (destination, taskId));
CREATE TABLE formats (name TEXT PRIMARY KEY, version INTEGER NOT NULL) WITHOUT ROWID;
INSERT INTO "formats" VALUES('events',1);
INSERT INTO "formats" VALUES('followed_tasks',1);
INSERT INTO "formats" VALUES('hosted_tasks',1);
INSERT INTO "formats" VALUES('ownership',1);
INSERT INTO "formats" VALUES('replay',1);
CREATE TABLE hosted_messages (id INTEGER PRIMARY KEY, task_id TEXT NOT NULL, repeat_key BLOB, body TEXT NOT NULL);
INSERT INTO "hosted_messages" VALUES(1,'01a2e0a3-22eb-7362-9cba-cb62e396412c',X'1098078C58FC79A2B4F69D8D8721AE55FC5FBD4DEC29BC4618753A423A7C0F2B','{"messageId":"eb9cc818-d6b0-43fc-9784-d256043f55f8","role":"ROLE_USER","parts":[{"text":"Two seats to Lisbon"}],"taskId":"01a2e0a3-22eb-7362-9cba-cb62e396412c","contextId":"01a2e0a3-22eb-7363-bf59-adc0e457dd16"}');
CREATE TABLE hosted_tasks (id TEXT PRIMARY KEY, owner TEXT NOT NULL, context_id TEXT NOT NULL, received INTEGER NOT NULL,
     in_handler INTEGER NOT NULL, deadline INTEGER, had_approval INTEGER NOT NULL, open INTEGER NOT NULL,
     waiting TEXT NOT NULL, status TEXT NOT NULL, artifacts TEXT NOT NULL);
INSERT INTO "hosted_tasks" VALUES('01a2e0a3-22eb-7362-9cba-cb62e396412c','key:customer 3f3cac66e9f6d58c','01a2e0a3-22eb-7363-bf59-adc0e457dd16',1,0,NULL,0,0,'[]','{"state":"TASK_STATE_COMPLETED","timestamp":"2027-01-04T12:18:37.426Z"}','[{"artifactId":"95ea78cd-caa1-4be2-8cf2-ec340e42b6f2","name":"output","parts":[{"text":"ok"}],"metadata":{"aac/ai-label":"An AI agent wrote this.","aac/sha256":"sha256:1ea6145acc05cbb7734ac1f63bffbe7493c3119307e474eb79322f286907d4a0"}}]');
CREATE TABLE owner_counts (owner INTEGER, state INTEGER, count INTEGER NOT NULL, PRIMARY KEY (owner, state)) WITHOUT ROWID;
INSERT INTO "owner_counts" VALUES(1,-1,1);
INSERT INTO "owner_counts" VALUES(1,2,0);
INSERT INTO "owner_counts" VALUES(1,3,1);
CREATE TABLE owners (id INTEGER PRIMARY KEY, name TEXT NOT NULL UNIQUE);
INSERT INTO "owners" VALUES(1,'key:customer 3f3cac66e9f6d58c');
CREATE TABLE replay_claims (entry INTEGER PRIMARY KEY, key INTEGER NOT NULL, expires_at INTEGER NOT NULL);
CREATE TABLE replay_epoch (one INTEGER PRIMARY KEY CHECK (one = 1), boot TEXT NOT NULL, known_since INTEGER NOT NULL);
CREATE TABLE tasks (id TEXT PRIMARY KEY, owner INTEGER NOT NULL, context_id TEXT NOT NULL, state INTEGER NOT NULL,
     updated_at INTEGER NOT NULL, used_at INTEGER NOT NULL) WITHOUT ROWID;
INSERT INTO "tasks" VALUES('01a2e0a3-22eb-7362-9cba-cb62e396412c',1,'01a2e0a3-22eb-7363-bf59-adc0e457dd16',3,1799065117426,1799065117426);
CREATE INDEX contexts_by_use ON contexts (owner, used_at);
CREATE INDEX tasks_by_state ON tasks (owner, state, updated_at);
CREATE INDEX tasks_by_context ON tasks (context_id, owner, state, updated_at);
CREATE TRIGGER context_added AFTER INSERT ON contexts BEGIN
     INSERT INTO owner_counts VALUES (new.owner, -1, 1) ON CONFLICT DO UPDATE SET count = count + 1; END;
CREATE TRIGGER context_removed AFTER DELETE ON contexts BEGIN
     UPDATE owner_counts SET count = count - 1 WHERE owner = old.owner AND state = -1; END;
CREATE TRIGGER task_added AFTER INSERT ON tasks BEGIN
     INSERT INTO owner_counts VALUES (new.owner, new.state, 1) ON CONFLICT DO UPDATE SET count = count + 1; END;
CREATE TRIGGER task_removed AFTER DELETE ON tasks BEGIN
     UPDATE owner_counts SET count = count - 1 WHERE owner = old.owner AND state = old.state; END;
CREATE TRIGGER task_moved AFTER UPDATE OF state ON tasks WHEN old.state != new.state BEGIN
     UPDATE owner_counts SET count = count - 1 WHERE owner = old.owner AND state = old.state;
     INSERT INTO owner_counts VALUES (new.owner, new.state, 1) ON CONFLICT DO UPDATE SET count = count + 1; END;
CREATE INDEX hosted_deadlines ON hosted_tasks (deadline) WHERE deadline IS NOT NULL;
CREATE INDEX hosted_in_handler ON hosted_tasks (in_handler) WHERE in_handler;
CREATE INDEX hosted_history ON hosted_messages (task_id);
CREATE UNIQUE INDEX hosted_repeats ON hosted_messages (repeat_key) WHERE repeat_key IS NOT NULL;
CREATE TRIGGER hosted_task_kept BEFORE DELETE ON tasks WHEN (SELECT open FROM hosted_tasks WHERE id = old.id) BEGIN
     UPDATE hosted_tasks SET deadline = 0 WHERE id = old.id AND deadline IS NULL AND NOT in_handler;
     SELECT RAISE(IGNORE); END;
CREATE TRIGGER hosted_task_removed AFTER DELETE ON tasks BEGIN
     DELETE FROM hosted_tasks WHERE id = old.id;
     DELETE FROM hosted_messages WHERE task_id = old.id; END;
CREATE INDEX followed_by_due ON followed_tasks (destination, dueAt);
DELETE FROM "sqlite_sequence";
INSERT INTO "sqlite_sequence" VALUES('events',1);
COMMIT;
