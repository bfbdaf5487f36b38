import type { Outcome } from "../../a2a/duplicate.ts";
import { isRead } from "../../a2a/operation.ts";
import type { Reply } from "../../a2a/reply.ts";
import { RETAINED_HEADER } from "../../client/loopback.ts";
import type { PeerAnswer } from "../../egress/delivery.ts";
import { readPairedBody, slowBody } from "../../http/body.ts";
import type { HttpCall } from "../../http/call.ts";
import type { PairingSecret } from "../../http/pairing-secret.ts";
import { jsonResponse } from "../../http/responses.ts";
import { Refusal } from "../../lib/errors.ts";
import { readWhenRoom } from "../../limits/metered-bodies.ts";
import { humanTokenMisplaced } from "../../pipeline/authority.ts";
import type { AgentContext } from "../../pipeline/context.ts";
import { Outbound } from "../../pipeline/outbound.ts";
import { a2aBodyPolicy } from "../jsonrpc/decode.ts";
import { ENVELOPE_SCHEMA, readEnvelope } from "./envelope.ts";

export const DISPATCH_PATH = "/v1/agent/a2a/dispatch";

/** What an acknowledgement adds to the peer's reply. */
export const ACKNOWLEDGEMENT_BYTES = 92;
const SPENT_BYTES = 32;
const OPENING = Buffer.from('{"a2a_response":');

function unpaired(): Refusal {
  const detail = `the pairing signature, or the X-AAC-Envelope-Schema: ${ENVELOPE_SCHEMA} header, is missing or wrong`;
  return new Refusal("ERR_INVALID_REQUEST", detail, { status: 401 });
}

/** Sends the request in an agent's envelope. It goes on if the agent hangs up, so that a retry finds the outcome. */
export async function dispatch(agent: AgentContext, secret: PairingSecret, call: HttpCall): Promise<Response> {
  const { rules, clock } = agent;
  const outbound = new Outbound(agent, call);
  call.lifetime.endAfter(agent.timeouts.deadlineMs, slowBody);
  const body = await readWhenRoom(call, agent, () =>
    readPairedBody(call, a2aBodyPolicy(rules), { secret, clock }, unpaired),
  );
  if (call.request.headers.get("x-aac-envelope-schema") !== ENVELOPE_SCHEMA) throw unpaired();
  const envelope = readEnvelope(body, rules);
  const humanToken = call.request.headers.get("x-aac-human-token");
  if (humanToken !== null) {
    if (envelope.authority.mode !== "originate") throw humanTokenMisplaced();
    // It is verified after the claim, so that a retry finds its outcome even if the token has expired meanwhile.
    envelope.authority.humanToken = humanToken;
  }

  const outcomeOf = ({ bytes }: Reply, answer?: PeerAnswer): Outcome => {
    // An outcome has room for only the vendor's members beside a reply of the largest size.
    const hasRoom = bytes.length + SPENT_BYTES <= rules.limits.maxBytes;
    const spent = answer?.spent !== undefined && hasRoom ? `,"spent":"${answer.spent}"` : "";
    const closing = Buffer.from(`,"dispatch_id":"${envelope.dispatchId}"${spent},"status":"dispatched"}`);
    return { status: 200, body: Buffer.concat([OPENING, bytes, closing]) };
  };
  if (!isRead(envelope.operation)) {
    const key = Buffer.from(envelope.dispatchId.replaceAll("-", ""), "hex");
    envelope.once = { key, fingerprint: Bun.CryptoHasher.hash("sha256", body), outcomeOf };
  }
  const { answer, outcome = outcomeOf(answer?.reply as Reply, answer) } = await outbound.send(envelope);
  return jsonResponse(outcome.body, outcome.status, answer ? undefined : retainedHeaders(outcome));
}

/** Marks the outcome of an earlier attempt, and repeats its `Retry-After`. */
function retainedHeaders({ status, body }: Outcome): Record<string, string> {
  const seconds = status >= 400 && JSON.parse(Buffer.from(body).toString()).error.retry_after_seconds;
  return { [RETAINED_HEADER]: "true", ...(seconds && { "retry-after": String(seconds) }) };
}
