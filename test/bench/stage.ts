import { randomBytes, randomUUID } from "node:crypto";
import { join } from "node:path";
import { signPairing } from "../../src/client/pairing.ts";
import { eventually, onCleanUp } from "../support/binary.ts";
import type { Shot } from "../support/load.ts";
import { asBytes, envelope, type Json, sendMessage } from "../support/messages.ts";
import { Site } from "../support/site.ts";
import type { Contender } from "./measure.ts";

/** What is measured runs on one core. This process, which makes the load, and the agents run on another. */
export const MEASURED_CORE = ["taskset", "-c", "0"];
export const LOAD_CORE = "1";

export const TEXT =
  "Please quote for forty pallets of oak flooring, delivered to our Rotterdam depot in March. ".repeat(4);

function accepts(port: number): Promise<boolean> {
  return Bun.connect({ hostname: "127.0.0.1", port, socket: { data: () => {} } }).then(
    (socket) => {
      socket.end();
      return true;
    },
    () => false,
  );
}

/** Starts a server that runs until `cleanUp`, and gives its process id once it listens. */
export async function launch(command: string[], port: number): Promise<number> {
  const child = Bun.spawn(command, { stdout: "ignore", stderr: "inherit" });
  onCleanUp(() => {
    child.kill("SIGKILL");
    return child.exited;
  });
  await eventually(() => accepts(port));
  return child.pid;
}

export function serverScript(name: string): string {
  return join(import.meta.dir, "servers", `${name}.ts`);
}

/** An agent that answers at once, at `url`. With `tls`, it stands in for a peer. */
export function launchAgent(url: string, tls: string[] = []): Promise<number> {
  const { port } = new URL(url);
  return launch([process.execPath, serverScript("agent"), port, ...tls], Number(port));
}

/** A site as `init` writes it, audit included, with an agent that also takes native deliveries. */
export async function siteWithAgent(name: string, ...flags: string[]): Promise<Site> {
  const site = await Site.init(name, ...flags);
  const handler = site.made.handler_url ?? "";
  await launchAgent(handler);
  return site.edit((config) => {
    config.sidecar.agent_invoke_url = new URL("/invoke", handler).href;
  });
}

export async function startPinned(site: Site, under: string[] = []): Promise<number> {
  await site.start({ under: [...under, ...MEASURED_CORE] });
  return site.process?.pid ?? 0;
}

export function a2aShot(headers: Record<string, string>, request: Json = sendMessage(TEXT)): Shot {
  return { headers: { ...headers, "content-type": "application/json", "a2a-version": "1.0" }, body: asBytes(request) };
}

/** A message that asks for one of the behaviours in `servers/behaviours.ts`. */
export function asking(behaviour: "task" | "paced" | "slow", parts: Json[] = [{ text: TEXT }]): Json {
  const request = sendMessage("", { messageId: `${behaviour}:${randomUUID()}`, parts });
  return { ...request, id: behaviour, method: behaviour === "paced" ? "SendStreamingMessage" : request.method };
}

/** Makes copies of a request that differ in their message id, so that none is answered as a repeat. */
export function distinctCopies(request: Json): () => Buffer {
  const body = asBytes(request);
  const at = body.indexOf(request.params.message.messageId.slice(-12));
  return () =>
    Buffer.concat([body.subarray(0, at), Buffer.from(randomBytes(6).toString("hex")), body.subarray(at + 12)]);
}

/** The same server and credentials with other requests. */
export function withRequests(contender: Contender, request: () => Json, more: Partial<Contender> = {}): Contender {
  return { ...contender, shot: () => a2aShot(contender.shot().headers, request()), ...more };
}

/** Calls to a running sidecar's A2A route. */
export function inbound(name: string, site: Site, shot: () => Shot, calls = 8000): Contender {
  const pid = site.process?.pid ?? 0;
  return { name, pid, url: `${site.made.url}/a2a/v1`, ca: site.ca, expect: '"result"', shot, calls };
}

/** Dispatches through a running sidecar, each with a new id and so a new root, seal and proof. */
export function dispatches(name: string, site: Site, to: Site, calls = 8000, additional_predicates = {}): Contender {
  const path = "/v1/agent/a2a/dispatch";
  const shot = (): Shot => {
    const body = asBytes(
      envelope(to.name, { additional_predicates, dispatch_id: randomUUID(), a2a_request: sendMessage(TEXT) }),
    );
    const headers = { "content-type": "application/json", "x-aac-envelope-schema": "aac.a2a.egress.v1" };
    return { headers: signPairing(site.secret, { path, headers, body }, Date.now()), body };
  };
  return { name, pid: site.process?.pid ?? 0, url: site.made.loopback_url + path, expect: '"dispatched"', shot, calls };
}

export async function newKey(site: Site): Promise<Record<string, string>> {
  return { authorization: `Bearer ${await site.must("key", "create", "bench")}` };
}
