import { mkdtempSync, rmSync } from "node:fs";
import { writeFile } from "node:fs/promises";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { OperatorError } from "../../lib/errors.ts";
import { tell } from "../command.ts";
import type { RecordedEvent } from "./event.ts";
import { AuditFile, type Filter, merged } from "./read.ts";
import { buildChain, type Chain } from "./tree.ts";

const MAX_HELD_CHARS = 128 * 1024 * 1024;
const MAX_KINDS_OF_REFUSAL = 200;

/** Calls that a sidecar refused without learning of any chain or task, counted by kind. */
export interface RefusalCount {
  at?: string;
  caller?: string;
  code?: string;
  count: number;
  last_unix_seconds: number;
}

export interface Gathered {
  chains: Chain[];
  /** Whether older chains matched too, and were left out. */
  truncated: boolean;
  unverified_refusals: RefusalCount[];
}

/** Calls under an API key, and sends that were refused before anything was minted, have a task but no root. */
export function chainKeyOf(event: RecordedEvent): string | undefined {
  // A verdict names its task but is no call, so it would be drawn as a hop to nobody.
  if (event.isRetained || event.type === "approval") return undefined;
  const task = event.text("task_ref") ?? event.text("task_id");
  return event.text("root_token_id") ?? (task && `task ${task}`);
}

function countRefusal(refusals: Map<string, RefusalCount>, event: RecordedEvent): void {
  if (!event.isFailure || !event.isInbound) return;
  const kind = { at: event.actor, caller: event.sender, code: event.code };
  const key = JSON.stringify([event.type, kind]);
  const refusal = refusals.get(key) ?? { ...kind, count: 0, last_unix_seconds: 0 };
  if (refusals.size < MAX_KINDS_OF_REFUSAL) refusals.set(key, refusal);
  refusal.count += event.count;
  refusal.last_unix_seconds = event.timeMs / 1000;
}

/** Reads the files twice: first to find the newest chains with a matching event, then to collect all their events. */
async function readTwice(files: readonly AuditFile[], filter: Filter, limit: number): Promise<Gathered> {
  const chosen = new Map<string, RecordedEvent[]>();
  const refusals = new Map<string, RefusalCount>();
  let truncated = false;
  for await (const batch of merged(files, filter)) {
    for (const event of batch) {
      const key = chainKeyOf(event);
      if (key === undefined) countRefusal(refusals, event);
      else if (!chosen.has(key)) chosen.set(key, []);
      if (chosen.size > limit) truncated = chosen.delete(chosen.keys().next().value ?? "");
    }
  }
  for (const { warning } of files) if (warning) tell(`warning: ${warning}`);

  const isChosen: Filter = (event) => chosen.has(chainKeyOf(event) ?? "");
  isChosen.texts = [...chosen.keys()].map((key) => key.replace(/^task /, ""));
  let held = 0;
  for await (const batch of merged(chosen.size > 0 ? files : [], isChosen)) {
    for (const event of batch) {
      chosen.get(chainKeyOf(event) ?? "")?.push(event);
      held += event.line.length;
    }
    if (held > MAX_HELD_CHARS) {
      throw new OperatorError("These chains have over 128 MiB of events. Lower --limit, or use --list.");
    }
  }
  // Refused credentials give an A2A call both a `receive` and an `a2a_ingress` event, which must not count twice.
  const kinds = Map.groupBy(refusals.values(), ({ at, caller, code }) => JSON.stringify([at, caller, code]));
  const unverified_refusals = [...kinds.values()].map((same) => same.reduce((a, b) => (b.count > a.count ? b : a)));
  return { chains: [...chosen.values()].map(buildChain), truncated, unverified_refusals };
}

/** The whole of each chain in which an event passes the filter. Memory grows with `limit`, not with the files. */
export async function gather(files: readonly AuditFile[], filter: Filter, limit: number): Promise<Gathered> {
  let spool: string | undefined;
  try {
    const readable: AuditFile[] = [];
    for (const [index, file] of files.entries()) {
      if (file.canBeReadTwice) readable.push(file);
      else {
        spool ??= mkdtempSync(join(tmpdir(), "aac-audit-"));
        await writeFile(join(spool, String(index)), file.bytes());
        readable.push(new AuditFile(file.name, join(spool, String(index))));
      }
    }
    return await readTwice(readable, filter, limit);
  } finally {
    if (spool) rmSync(spool, { recursive: true, force: true });
  }
}
