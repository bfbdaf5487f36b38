import { createHash } from "node:crypto";
import canonicalize from "canonicalize";
import type { WorkerReply } from "../../src/client/types.ts";
import { eventually } from "./binary.ts";
import { type Answered, type Json, rpc, sendMessage } from "./messages.ts";
import { Site } from "./site.ts";
import { type Caller, callerBy, keyPrincipal } from "./task-agent.ts";

export const AT_ONCE = { configuration: { returnImmediately: true } };

/** A hosted site without a handler, whose agent is the test itself. */
export function workerSite(name: string, ...flags: string[]): Promise<Site> {
  return Site.init(name, "--profile", "hosted", "--handler", "none", ...flags);
}

/** Someone who calls a site's external listener, with an API key or as another site. */
export class Requester {
  constructor(readonly call: Caller) {}

  static async withKey(site: Site, name: string, ...flags: string[]): Promise<Requester> {
    return new Requester(keyPrincipal(site, await site.must("key", "create", name, ...flags)));
  }

  static as(from: Site, site: Site): Requester {
    return new Requester(callerBy((body, init) => site.a2a(body, from.credentials(site), init)));
  }

  /** Sends a message that must be taken, and gives its task. */
  async send(...given: Parameters<typeof sendMessage>): Promise<Json> {
    const { json, text } = await this.call(sendMessage(...given));
    if (!json?.result) throw new Error(text);
    return json.result.task;
  }

  open(text = "hello", message: Json = {}): Promise<Json> {
    return this.send(text, message, AT_ONCE);
  }

  /** Adds a message to a task without waiting for the worker. */
  answer(taskId: string, ...parts: Json[]): Promise<Answered> {
    return this.call(sendMessage("", { taskId, parts }, AT_ONCE));
  }

  async task(id: string, params: Json = {}): Promise<Json> {
    return (await this.call(rpc("GetTask", { id, ...params }))).json.result;
  }

  /** The task, once it is in `TASK_STATE_` + `state`. */
  reaches(id: string, state: string): Promise<Json> {
    return eventually(async () => {
      const task = await this.task(id);
      return task?.status.state === `TASK_STATE_${state}` && task;
    });
  }
}

/** The worker's reply with one text part. Gives the id of what it asked, if it did. */
export async function reply(
  site: Site,
  taskId: string,
  intent: WorkerReply["intent"],
  text = "done",
  more: Json = {},
): Promise<string | undefined> {
  return (await site.client.replyToTask(taskId, { intent, parts: [{ text }], ...more })).waiting_id;
}

/** Every event that a site holds now. */
export async function eventsAt(site: Site): Promise<Json[]> {
  const all: Json[] = [];
  for (let after: string | undefined; ; ) {
    const { events, cursor } = (await site.paired("/v1/agent/events", { after })).json;
    if (events.length === 0) return all;
    all.push(...events);
    after = cursor;
  }
}

export async function eventsAbout(site: Site, taskId: string): Promise<Json[]> {
  return (await eventsAt(site)).filter((event) => event.payload.taskId === taskId);
}

/** The payload of the first event that `matches`, once there is one. */
export async function heard(site: Site, type: string, matches: (payload: Json) => unknown): Promise<Json> {
  const find = async (): Promise<Json> =>
    (await eventsAt(site)).find((one) => one.type === type && matches(one.payload));
  return (await eventually(find)).payload;
}

/** What a caller computes to check `aac/sha256`. */
export function hashOf(parts: Json): string {
  return `sha256:${createHash("sha256")
    .update(canonicalize(parts) ?? "")
    .digest("hex")}`;
}

export function textsOf(messages: Json[]): string[] {
  return messages.map((message) => message.parts[0].text);
}
