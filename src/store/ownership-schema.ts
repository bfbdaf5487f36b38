import type { Schema } from "./database.ts";

/**
 * States are stored as their numbers in the protocol. Contexts are counted as state -1. `signing_keys` and `parties`
 * hold the lists of `TaskSenders`, with spaces between.
 */
export const OWNERSHIP_SCHEMA: Schema = {
  name: "ownership",
  steps: [
    `CREATE TABLE owners (id INTEGER PRIMARY KEY, name TEXT NOT NULL UNIQUE);
   CREATE TABLE owner_counts (owner INTEGER, state INTEGER, count INTEGER NOT NULL, PRIMARY KEY (owner, state)) WITHOUT ROWID;
   CREATE TABLE contexts (id TEXT PRIMARY KEY, owner INTEGER NOT NULL, used_at INTEGER NOT NULL) WITHOUT ROWID;
   CREATE INDEX contexts_by_use ON contexts (owner, used_at);
   CREATE TABLE tasks (id TEXT PRIMARY KEY, owner INTEGER NOT NULL, context_id TEXT NOT NULL, state INTEGER NOT NULL,
     updated_at INTEGER NOT NULL, used_at INTEGER NOT NULL) WITHOUT ROWID;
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
     INSERT INTO owner_counts VALUES (new.owner, new.state, 1) ON CONFLICT DO UPDATE SET count = count + 1; END`,
    "ALTER TABLE tasks ADD COLUMN signing_keys TEXT NOT NULL DEFAULT ''",
    "ALTER TABLE tasks ADD COLUMN parties TEXT NOT NULL DEFAULT ''",
    "ALTER TABLE contexts ADD COLUMN chosen_id TEXT",
  ],
  postgres: {
    1: `CREATE TABLE owners (id INTEGER PRIMARY KEY, name TEXT NOT NULL UNIQUE);
     CREATE TABLE owner_counts (owner INTEGER, state INTEGER, count INTEGER NOT NULL, PRIMARY KEY (owner, state));
     CREATE TABLE contexts (id TEXT PRIMARY KEY, owner INTEGER NOT NULL, used_at INTEGER NOT NULL);
     CREATE INDEX contexts_by_use ON contexts (owner, used_at);
     CREATE TABLE tasks (id TEXT PRIMARY KEY, owner INTEGER NOT NULL, context_id TEXT NOT NULL, state INTEGER NOT NULL,
       updated_at INTEGER NOT NULL, used_at INTEGER NOT NULL);
     CREATE INDEX tasks_by_state ON tasks (owner, state, updated_at, id);
     CREATE INDEX tasks_by_context ON tasks (context_id, owner, state, updated_at, id);
     CREATE FUNCTION count_contexts() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
       INSERT INTO owner_counts SELECT owner, -1, count(*) * TG_ARGV[0]::int FROM changed GROUP BY owner
         ON CONFLICT (owner, state) DO UPDATE SET count = owner_counts.count + excluded.count;
       RETURN NULL; END $$;
     CREATE TRIGGER contexts_added AFTER INSERT ON contexts REFERENCING NEW TABLE AS changed
       EXECUTE FUNCTION count_contexts(1);
     CREATE TRIGGER contexts_removed AFTER DELETE ON contexts REFERENCING OLD TABLE AS changed
       EXECUTE FUNCTION count_contexts('-1');
     CREATE FUNCTION count_task() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
       IF old.state = new.state THEN RETURN NULL; END IF;
       IF TG_OP <> 'INSERT' THEN
         UPDATE owner_counts SET count = count - 1 WHERE owner = old.owner AND state = old.state;
       END IF;
       IF TG_OP <> 'DELETE' THEN
         INSERT INTO owner_counts VALUES (new.owner, new.state, 1)
           ON CONFLICT (owner, state) DO UPDATE SET count = owner_counts.count + 1;
       END IF;
       RETURN NULL; END $$;
     CREATE TRIGGER task_counted AFTER INSERT OR UPDATE OF state OR DELETE ON tasks
       FOR EACH ROW EXECUTE FUNCTION count_task()`,
  },
};
