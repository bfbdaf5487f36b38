import { verifyPairing } from "./pairing.ts";

/** What the sidecar verified about a call. */
export interface CallContext {
  /** The caller's SPIFFE ID, `key:NAME` or `idp:NAME/SUB`. */
  caller: string;
  /** What the originator allowed, with the enforced limits at their narrowest. For a key, its class's predicates. */
  predicates: Record<string, string>;
  /** What relays added. These are not the originator's word. */
  relayPredicates: Record<string, string>;
  /** Absent for an API key. Pass it to `send` as `continue` to send onward under the same authority. */
  chain?: ChainContext;
  /** For a caller that has limits but no chain: the id under which the agent can spend and send for it. */
  callId?: string;
  /** The issuer that verified the person behind the call. For a chain, this is the originator's word. */
  humanIssuer?: string;
  /** The id of a hosted task. */
  taskId?: string;
}

export interface ChainContext {
  taskRef?: string;
  presenterTokenId: string;
  rootTokenId: string;
  originatorTenantId: string;
  hopIndex: number;
  /** `vouched` means that a trusted relay presented it without every seal. */
  provenance: "direct" | "sealed" | "vouched";
}

export interface IncomingCall {
  method: string;
  /** The path that the sidecar called, or the whole URL. */
  url: string;
  /** A fetch `Headers`, or Node's `request.headers`. */
  headers: Iterable<readonly [string, string]> | Record<string, string | string[] | undefined>;
  /** The exact bytes, before any JSON parsing. */
  body: Uint8Array | string;
}

/** The call is not from the paired sidecar. Answer it with 401. */
export class PairingError extends Error {
  override readonly name = "PairingError";
}

/** Reads `x-aac-` headers that have been verified. */
export function readContext(headers: Record<string, string>): CallContext {
  const presenterTokenId = headers["x-aac-presenter-token-id"];
  return {
    caller: headers["x-aac-caller"] ?? headers["x-aac-presenter-spiffe-id"] ?? "",
    predicates: JSON.parse(headers["x-aac-predicates"] ?? "{}") as Record<string, string>,
    relayPredicates: JSON.parse(headers["x-aac-relay-predicates"] ?? "{}") as Record<string, string>,
    chain:
      presenterTokenId === undefined
        ? undefined
        : {
            taskRef: headers["x-aac-task-ref"],
            presenterTokenId,
            rootTokenId: headers["x-aac-root-token-id"] ?? "",
            originatorTenantId: headers["x-aac-originator-tenant-id"] ?? "",
            hopIndex: Number(headers["x-aac-hop-index"]),
            provenance: (headers["x-aac-chain"] ?? "vouched") as ChainContext["provenance"],
          },
    callId: headers["x-aac-call-id"],
    humanIssuer: headers["x-aac-human-issuer"],
    taskId: headers["x-aac-task-id"],
  };
}

function entriesOf(headers: IncomingCall["headers"]): Iterable<readonly [string, string]> {
  if (Symbol.iterator in headers) return headers as Iterable<readonly [string, string]>;
  return Object.entries(headers).flatMap(([name, value]) => [value ?? []].flat().map((one) => [name, one] as const));
}

/** Checks the pairing signature of a call to the agent's handler, and returns its context. Throws `PairingError`. */
export function verifyCall(secret: Uint8Array, { method, url, headers, body }: IncomingCall): CallContext {
  const path = url.replace(/^https?:\/\/[^/]*/, "").replace(/\?.*$/s, "");
  const bytes = typeof body === "string" ? Buffer.from(body) : body;
  const signed = verifyPairing(secret, { method, path, headers: entriesOf(headers), body: bytes }, Date.now());
  if (!signed) throw new PairingError("The call is not signed with the pairing secret, or is over 30 seconds old.");
  return readContext(signed);
}
