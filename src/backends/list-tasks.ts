import { type Reply, taskSummary } from "../a2a/reply.ts";
import type { ListRequest } from "../a2a/request.ts";
import { RpcError } from "../a2a/rpc.ts";
import { tolerant } from "../a2a/tolerant-objects.ts";
import { decodeSegment, encodeSegment } from "../identity/jws.ts";
import { sha256 } from "../identity/keys.ts";
import type { JsonObject } from "../lib/json/admit.ts";
import { JsonBudget, type JsonLimits, MeasuredJson } from "../lib/json/counter.ts";
import { parseExact } from "../lib/json/exact.ts";
import type { OwnershipStore, Position, TaskRecord } from "../store/ownership.ts";

const DEFAULT_PAGE_SIZE = 50;

/** A task lies inside the response, its result and the list. */
const TASK_DEPTH = 3;
const COMMA = Buffer.from(",");

/** Where the content of listed tasks comes from. */
export interface TaskSource {
  /**
   * Reads the first few of these tasks, and at least one. It gives nothing in place of a task that is gone. `MeasuredJson`
   * goes into the page as it is, artifacts included.
   */
  read(records: readonly TaskRecord[]): Promise<(JsonObject | MeasuredJson | undefined)[]>;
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

/** A task as it stands in a page. */
export function listedTask(task: JsonObject, { includeArtifacts }: ListRequest["params"]): MeasuredJson {
  return new MeasuredJson(JSON.stringify(includeArtifacts ? task : { ...task, artifacts: undefined }));
}

function summaryOf({ bytes }: MeasuredJson): MeasuredJson {
  const task = tolerant.task.parse(parseExact(Buffer.from(bytes).toString()));
  return new MeasuredJson(JSON.stringify(taskSummary(task)));
}

/** Joins the tasks as they are, so that none is written twice. */
function pageReply(
  id: ListRequest["id"],
  tasks: readonly MeasuredJson[],
  paging: { nextPageToken: string; pageSize: number; totalSize: number },
): Reply {
  const bytes = Buffer.concat([
    Buffer.from(`{"jsonrpc":"2.0","id":${JSON.stringify(id)},"result":{"tasks":[`),
    ...tasks.flatMap((task) => [COMMA, task.bytes]).slice(1),
    Buffer.from(`],${JSON.stringify(paging).slice(1)}}`),
  ]);
  return {
    bytes,
    result: { tasks: [] },
    get written(): unknown {
      return (parseExact(bytes.toString()) as { result: unknown }).result;
    },
  };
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
  { read, bytesRead }: TaskSource,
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
  const tasks: MeasuredJson[] = [];
  let [passed, gone] = [0, 0];
  for (let full = false; passed < candidates.length && !full; ) {
    for (const found of await read(candidates.slice(passed))) {
      let task = found instanceof MeasuredJson ? found : found && listedTask(found, params);
      // A task that only just fits a reply of its own does not fit inside a page.
      if (task && tasks.length === 0 && !new JsonBudget(limits).take(task, TASK_DEPTH)) task = summaryOf(task);
      full = task !== undefined && !budget.take(task, TASK_DEPTH) && tasks.length > 0;
      if (full) break;
      passed++;
      if (task) tasks.push(task);
      else gone++;
    }
    full ||= bytesRead() > limits.maxBytes;
  }
  const last = passed < page.records.length ? candidates[passed - 1] : undefined;
  const nextPageToken = last ? pageToken(owner, last) : "";
  return pageReply(id, tasks, { nextPageToken, pageSize, totalSize: page.total - gone });
}
