import { closeSync, existsSync, openSync, readSync, statSync } from "node:fs";
import { join } from "node:path";
import type { Config } from "./load.ts";

const FORGET_FLAG = "--forget-vendor-retries";
const BBOLT_MAGIC = 0xed0cdaed;
const BBOLT_MAGIC_OFFSET = 16;

/** Where state is kept. Finding this out opens the state file, so a running sidecar must not do it again. */
export interface StatePaths {
  /** The folder of the working state, or undefined where that lives in memory. */
  folder: string | undefined;
  working: string | undefined;
  outcomes: string | undefined;
  /** A warning, if starting now could resend a dispatch that only the vendor's state file remembers. */
  vendorRetries: string | undefined;
}

function isBbolt(path: string): boolean {
  let fd: number | undefined;
  try {
    fd = openSync(path, "r");
    const head = Buffer.alloc(BBOLT_MAGIC_OFFSET + 4);
    readSync(fd, head, 0, head.length, 0);
    return head.readUInt32LE(BBOLT_MAGIC_OFFSET) === BBOLT_MAGIC;
  } catch {
    return false;
  } finally {
    if (fd !== undefined) closeSync(fd);
  }
}

function modifiedAt(path: string): number {
  return statSync(path, { throwIfNoEntry: false })?.mtimeMs ?? 0;
}

function vendorRetries(theirs: string, ours: string, retentionMs: number, nowMs: number): string | undefined {
  const written = modifiedAt(theirs);
  const isAccepted = Math.max(modifiedAt(ours), modifiedAt(`${ours}-wal`)) >= written;
  if (isAccepted || nowMs >= written + retentionMs) return undefined;
  return `${theirs} is the vendor's state file, which cannot be read here, so a dispatch id that it remembers would be sent again if retried. Start after ${new Date(written + retentionMs).toISOString()}, or pass ${FORGET_FLAG} once no agent will retry an earlier dispatch.`;
}

export function agentStateFolder(stateDir: string, name: string): string {
  return join(stateDir, "agents", name);
}

export function statePathsOf({ sidecar, a2a, added }: Config, nowMs: number): StatePaths {
  const egress = a2a?.egress_idempotency;
  if (added && sidecar.state_dir) {
    // The files are not opened here, because the agent may be open already and would lose its locks.
    const folder = agentStateFolder(sidecar.state_dir, added.name);
    return { folder, working: join(folder, "working.sqlite"), outcomes: egress?.state_file, vendorRetries: undefined };
  }
  const folder = sidecar.state_dir ?? (egress && `${egress.state_file}.d`);
  const paths = { folder, working: folder && join(folder, "working.sqlite") };
  if (!egress) return { ...paths, outcomes: undefined, vendorRetries: undefined };
  const [named, beside] = [egress.state_file, `${egress.state_file}.sqlite`];
  const isVendors = isBbolt(named);
  return {
    ...paths,
    // Our SQLite file stays in use after the vendor's bbolt file is deleted.
    outcomes: isVendors || existsSync(beside) ? beside : named,
    vendorRetries: isVendors ? vendorRetries(named, beside, egress.retention_seconds * 1000, nowMs) : undefined,
  };
}
