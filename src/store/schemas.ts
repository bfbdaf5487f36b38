import { CALLERS_SCHEMA } from "./callers.ts";
import type { Schema } from "./database.ts";
import { DECIDERS_SCHEMA } from "./deciders.ts";
import { EVENTS_SCHEMA } from "./events.ts";
import { EVIDENCE_SCHEMA } from "./evidence.ts";
import { FORWARDS_SCHEMA } from "./forwards.ts";
import { HOSTED_TASKS_SCHEMA } from "./hosted-tasks.ts";
import { IDEMPOTENCY_SCHEMA } from "./idempotency.ts";
import { LEDGER_SCHEMA } from "./ledger-rows.ts";
import { OWNERSHIP_SCHEMA } from "./ownership-schema.ts";
import { PUSH_SCHEMA } from "./push-schema.ts";
import { RECEIVED_MESSAGES_SCHEMA } from "./received-messages.ts";
import { SENT_TASKS_SCHEMA } from "./sent-tasks.ts";
import { STORED_BYTES_SCHEMA } from "./stored-bytes.ts";

/**
 * Every store that an agent's SQLite files may hold, apart from the journal of used proofs, in an order in which they
 * can be created. `state import` copies these, and a test checks that none is missing.
 */
export const SCHEMAS: readonly Schema[] = [
  OWNERSHIP_SCHEMA,
  LEDGER_SCHEMA,
  CALLERS_SCHEMA,
  FORWARDS_SCHEMA,
  RECEIVED_MESSAGES_SCHEMA,
  EVENTS_SCHEMA,
  PUSH_SCHEMA,
  EVIDENCE_SCHEMA,
  STORED_BYTES_SCHEMA,
  HOSTED_TASKS_SCHEMA,
  DECIDERS_SCHEMA,
  SENT_TASKS_SCHEMA,
  IDEMPOTENCY_SCHEMA,
];
