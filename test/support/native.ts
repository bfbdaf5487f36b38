import { RECEIVE_PATH } from "../../src/a2a/native.ts";
import { eventually } from "./binary.ts";
import { type Answered, answered, envelope, type Json } from "./messages.ts";
import { type Behaviour, post, type Site } from "./site.ts";
import type { VendorSite } from "./vendor-site.ts";

export const SETTLE = { action: "settle", settlement_id: "s-1", action_summary: "booked" };
export const REFUSE = { action: "refuse", reason: "sold out" };

/** An agent that makes the decision that its payload holds, so that one request scripts a whole chain. */
export const obey: Behaviour = ({ json }) => json.current_arrival.payload.decide;

/** A `forward` whose receiver is told to make the decision `next`. */
export function forward(destination: string, next: Json = SETTLE, more: Json = {}): Json {
  return { action: "forward", destination, payload: { decide: next }, ...more };
}

export function mintRequest(more: Json = {}): Json {
  return { human_originator: envelope("").authority.human_originator, class_of_action: "default", ...more };
}

export function startChain(site: Site, decide: Json, more: Json = {}): Promise<Answered> {
  return site.paired("/v1/agent/mint-root", mintRequest({ payload: { decide }, ...more }));
}

export function receive(to: Site, body: unknown, headers: Record<string, string>): Promise<Answered> {
  return answered(to.fetch(RECEIVE_PATH, post(body, headers)));
}

export function nativeCredentials(from: Site, to: Site, predicates: Json = {}): Record<string, string> {
  return from.credentials(to, { path: RECEIVE_PATH, predicates });
}

/** Gives `from` a native destination under the name of `to`. */
export function route(from: VendorSite, to: Site, more: Json = {}): void {
  from.destination(to.name, to, { url: to.made.url + RECEIVE_PATH, ...more });
}

/** Turns on native delivery in a site that `init` made. */
export function withNative(site: Site): Site {
  return site.edit((config) => {
    config.sidecar.agent_invoke_url = new URL("/invoke", site.made.handler_url).href;
  });
}

export function eventsOfChain(site: Site, started: Pick<Answered, "json">): Json[] {
  return site.audit().filter((event) => event.root_token_id === started.json.root_token_id);
}

/** Waits for the event that ends a forward of this chain. */
export function dispatchOf(site: Site, started: Pick<Answered, "json">, destination?: string): Promise<Json> {
  const isIt = (event: Json): boolean =>
    event.event_type === "dispatch" && event.destination === (destination ?? event.destination);
  return eventually(() => eventsOfChain(site, started).find(isIt));
}
