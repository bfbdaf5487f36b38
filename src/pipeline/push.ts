import { inspectAnswer } from "../a2a/answer.ts";
import { snapshotNews } from "../a2a/notification.ts";
import { isTerminal } from "../a2a/objects.ts";
import type { A2aOperation, Operation } from "../a2a/operation.ts";
import { pushUnsupported, type Webhook } from "../a2a/push-config.ts";
import { ownReply, type Reply, reportedTask } from "../a2a/reply.ts";
import { inlinePushConfig, isPush, isSend, type PushRequest, type SendRequest, taskIdOf } from "../a2a/request.ts";
import { RpcError, taskNotFound } from "../a2a/rpc.ts";
import { admitWebhook } from "../authz/webhooks.ts";
import type { BackendAnswer, BackendCall } from "../backends/backend.ts";
import type { JsonObject } from "../lib/json/admit.ts";
import { parseExact } from "../lib/json/exact.ts";
import type { TaskRecord } from "../store/ownership.ts";
import type { PushStore } from "../store/push.ts";
import type { AgentContext } from "./context.ts";

// The pipelines' stages for push notifications. The sidecar keeps and calls every webhook itself.

const INLINE_CONFIG = /^(task_?)?push_?notification_?config$/i;

/** Checks the webhook that a message brings, and takes it out of the operation so that the agent never sees it. */
export async function takeWebhook<Op extends Operation>(agent: AgentContext, work: BackendCall<Op>): Promise<void> {
  const { principal, operation } = work;
  const config = operation.kind === "a2a" ? inlinePushConfig(operation.request) : undefined;
  if (!config || operation.kind !== "a2a") return;
  const { push, pushSettings } = agent;
  if (!push || !pushSettings) throw pushUnsupported();
  work.webhook = admitWebhook(pushSettings.allowedOrigins, principal, operation, config);
  const taskId = taskIdOf(operation.request);
  if (taskId) await ownTask(agent, principal.owner, taskId);
  await push.assertRoom(principal.owner, taskId, work.webhook);
  work.operation = withoutWebhook(operation) as Op;
}

/** Answers a request about webhooks. For any other, it runs the backend and keeps the task's webhooks informed. */
export async function runWithPush<Op extends Operation>(
  agent: AgentContext,
  work: BackendCall<Op>,
  runBackend: () => Promise<BackendAnswer>,
): Promise<BackendAnswer> {
  const { push, pushSettings } = agent;
  const { operation, principal, webhook } = work;
  if (!push || !pushSettings || operation.kind !== "a2a") return runBackend();
  const { request } = operation;
  const { owner } = principal;
  if (isPush(request)) {
    const given = request.method === "CreateTaskPushNotificationConfig" ? request.params : undefined;
    const created = given && admitWebhook(pushSettings.allowedOrigins, principal, operation, given);
    const task = await ownTask(agent, owner, request.params.taskId);
    return { reply: ownReply(request.id, {}, await answerPushRequest(push, task, request, created)) };
  }

  // A hosted task's webhook and notifications are stored with the task's own changes.
  const { watches } = push;
  if (!watches || (!isSend(request) && request.method !== "CancelTask")) return runBackend();
  const named = taskIdOf(request);
  if (named && webhook)
    await push.register({ owner, taskId: named, webhook }, (await ownTask(agent, owner, named)).state);
  if (named) await watches.wake(owner, named);
  let pending = named ? undefined : webhook;
  const inspect = async ({ result }: Reply): Promise<void> => {
    const reported = reportedTask(result);
    if (!reported || (!named && !webhook)) return;
    const { id, contextId, status } = reported;
    const news = snapshotNews(result.task ?? { id, contextId, status });
    if (pending) await push.register({ owner, taskId: id, webhook: pending, first: news.task }, status.state);
    // The agent has acted, and the watch reads the task in any case, so a failure here must not fail the call.
    else await watches.wake(owner, id, result.task && isTerminal(status.state) ? news : undefined).catch(() => {});
    pending = undefined;
  };
  const answer = await runBackend();
  // The inspected answer is the same object, or else only its events differ.
  return Object.assign(answer, await inspectAnswer(answer, inspect));
}

/** A peer's notifications would reach our agent without passing the sidecar, so our agent cannot ask for any. */
export function refuseOutboundPush(operation: Operation): void {
  if (operation.kind === "a2a" && (isPush(operation.request) || inlinePushConfig(operation.request)))
    throw pushUnsupported();
}

/** Others may be allowed to read a task, but only its owner may have it sent anywhere. */
async function ownTask({ ownership }: AgentContext, owner: string, id: string): Promise<TaskRecord> {
  const task = await ownership.task(id);
  if (task?.owner !== owner) throw taskNotFound();
  return task;
}

async function answerPushRequest(
  push: PushStore,
  { owner, id: taskId, state }: TaskRecord,
  request: PushRequest,
  created: Webhook | undefined,
): Promise<JsonObject> {
  const shown = ({ config }: Webhook): JsonObject => ({ ...config, taskId });
  if (created) {
    await push.register({ owner, taskId, webhook: created }, state);
    return shown(created);
  }
  if (request.method === "DeleteTaskPushNotificationConfig") {
    await push.webhooks.delete(owner, taskId, request.params.id);
    return {};
  }
  const all = await push.webhooks.list(owner, taskId);
  if (request.method === "ListTaskPushNotificationConfigs") {
    const { pageSize, pageToken = "" } = request.params;
    const rest = all.filter(({ config }) => config.id > pageToken);
    const page = rest.slice(0, pageSize || rest.length);
    return { configs: page.map(shown), nextPageToken: page.length < rest.length ? page.at(-1)?.config.id : "" };
  }
  const { id } = request.params;
  const found = all.find(({ config }) => config.id === id);
  if (!found) throw new RpcError("TASK_NOT_FOUND", "The task has no such push config");
  return shown(found);
}

function withoutWebhook(operation: A2aOperation): A2aOperation {
  const strip = <Request extends { params: { configuration?: object } }>(request: Request): Request => {
    const kept = Object.entries(request.params.configuration ?? {}).filter(([name]) => !INLINE_CONFIG.test(name));
    return { ...request, params: { ...request.params, configuration: Object.fromEntries(kept) } };
  };
  const written = parseExact(Buffer.from(operation.bytes).toString()) as SendRequest;
  const request = strip(operation.request as SendRequest);
  return { ...operation, request, bytes: Buffer.from(JSON.stringify(strip(written))) };
}
