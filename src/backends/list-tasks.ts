import { ownReply, type Reply, taskSummary } from "../a2a/reply.ts";
import type { ListRequest } from "../a2a/request.ts";
import { RpcError } from "../a2a/rpc.ts";
import { tolerant } from "../a2a/tolerant-objects.ts";
import { decodeSegment, encodeSegment } from "../identity/jws.ts";
import { sha256 } from "../identity/keys.ts";
import type { JsonObject } from "../lib/json/admit.ts";
import { JsonBudget, type JsonLimits } from "../lib/json/counter.ts";
import type { OwnershipStore, Position, TaskRecord } from "../store/ownership.ts";

const DEFAULT_PAGE_SIZE = 50;

/** Where the content of listed tasks comes from. */
export interface TaskSource {
  /** Gives nothing for a task that is gone. */
  read(record: TaskRecord): Promise<JsonObject | undefined>;
  atOnce: number;
  /** For this page so far, with whatever was read and then left out. */
  bytesRead(): number;
}

/** A token holds only the caller's own position, so it tells nothing about anyone else's tasks. */
function pageToken(owner: string, { updatedAt, id }: Position): string {
  return encodeSegment({ owner: sha256(owner).slice(0, 16), updatedAt, id });
}

function readPageToken(owner: string, token: string): Position {
  const { updatedAt, id } = decodeSegment(token) ?? {};
  if (typeof updatedAt === "number" && typeof id === "string" && token === pageToken(owner, { updatedAt, id })) {
    return { updatedAt, id };
  }
  throw new RpcError("INVALID_PARAMS", "params.pageToken: is not one that you were given");
}

/**
 * Answers ListTasks from our own records, so that no page, count or token depends on another caller. A page ends
 * early rather than pass the body limits, and once a body's worth has been read for it.
 */
export async function listTasks(
  records: Pick<OwnershipStore, "page">,
  owner: string,
  { id, params }: ListRequest,
  limits: JsonLimits,
  { read, atOnce, bytesRead }: TaskSource,
): Promise<Reply> {
  const pageSize = params.pageSize ?? DEFAULT_PAGE_SIZE;
  const page = await records.page(owner, {
    contextId: params.contextId || undefined,
    state: params.status === "TASK_STATE_UNSPECIFIED" ? undefined : params.status,
    updatedSince: params.statusTimestampAfter ? Date.parse(params.statusTimestampAfter) : undefined,
    after: params.pageToken ? readPageToken(owner, params.pageToken) : undefined,
    limit: pageSize + 1,
  });
  const candidates = page.records.slice(0, pageSize);
  const budget = new JsonBudget(limits);
  const tasks: JsonObject[] = [];
  let [passed, gone] = [0, 0];
  for (let full = false; passed < candidates.length && !full; ) {
    for (const found of await Promise.all(candidates.slice(passed, passed + atOnce).map(read))) {
      let task = found && (params.includeArtifacts ? found : { ...found, artifacts: undefined });
      // A task that only just fits a reply of its own does not fit inside a page.
      if (task && tasks.length === 0 && !new JsonBudget(limits).take(JSON.stringify(task), 3))
        task = taskSummary(tolerant.task.parse(task));
      full = task !== undefined && !budget.take(JSON.stringify(task), 3) && tasks.length > 0;
      if (full) break;
      passed++;
      if (task) tasks.push(task);
      else gone++;
    }
    full ||= bytesRead() > limits.maxBytes;
  }
  const last = passed < page.records.length ? candidates[passed - 1] : undefined;
  return ownReply(
    id,
    { tasks: [] },
    { tasks, nextPageToken: last ? pageToken(owner, last) : "", pageSize, totalSize: page.total - gone },
  );
}
