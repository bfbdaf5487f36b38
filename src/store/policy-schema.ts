import * as z from "zod";
import { skillSchema } from "../a2a/external-card.ts";
import { isBaseUrl } from "../http/agent-path.ts";
import { parseCertificates } from "../identity/certificate.ts";
import { parsePublicKey } from "../identity/keys.ts";
import { providerOf } from "../identity/provider-names.ts";
import { isSpiffeId, isSpiffePattern, isTenantId } from "../identity/spiffe.ts";
import { withdrawalSchema } from "../identity/withdrawal.ts";
import { parseRate } from "./rate-counts.ts";

export const DESTINATION_NAME = /^[a-z][a-z0-9_.-]{0,127}$/;
export const DESTINATION_NAME_RULE = "1 to 128 of a-z, 0-9, _, . and -, starting with a letter";

export type Direction = "inbound" | "outbound";
export type RuleAction = "allow" | "block";

/** The calls that adding a peer allows. With `none`, it is trusted only as the originator of relayed chains. */
export const PEER_DIRECTIONS = ["outbound", "inbound", "both", "none"] as const;
export type PeerDirection = (typeof PEER_DIRECTIONS)[number];

export const KEY_NAME = /^[A-Za-z0-9][A-Za-z0-9_.-]{0,63}$/;
export const SUBJECT_RULE =
  "a SPIFFE ID, a SPIFFE pattern ending in /*, key:NAME, idp:NAME/SUB, idp:NAME/*, tenant:ID or destination:NAME";

export function isSubject(text: string): boolean {
  const [, kind, name = ""] = /^(key|tenant|destination):(.*)$/.exec(text) ?? [];
  if (providerOf(text) !== undefined) return true;
  if (kind === "key") return KEY_NAME.test(name);
  if (kind === "tenant") return isTenantId(name);
  return kind === "destination" ? DESTINATION_NAME.test(name) : isSpiffePattern(text);
}

export const AGENT_NAME = /^[a-z][a-z0-9_-]{0,62}$/;
export const AGENT_NAME_RULE = "1 to 63 of a-z, 0-9, _ and -, starting with a letter";

/** Ids of the site's agents. `policy-agents.ts` says what an absent list means. */
const agents = z.array(z.string()).optional();

const agentsByDirection = z.strictObject({ inbound: agents, outbound: agents }).optional();

export const SCOPES = ["send", "read", "approve"] as const;
export type Scope = (typeof SCOPES)[number];

export const apiKeySchema = z.strictObject({
  /** Random, and kept through rotation. Tasks belong to it, so a new key under an old name inherits nothing. */
  id: z.string().regex(/^[0-9a-f]{16}$/),
  name: z.string().regex(KEY_NAME),
  sha256: z.string().length(64),
  /** The secret that a rotation replaced, and when it stops working. */
  previous: z.strictObject({ sha256: z.string().length(64), expires_at: z.iso.datetime() }).optional(),
  scopes: z.array(z.enum(SCOPES)),
  agents,
  /** Such as `60/m`. It takes the place of `access.rate_limits.per_caller`. */
  rate: z
    .string()
    .refine((text) => parseRate(text) !== undefined)
    .optional(),
  class_of_action: z.string().optional(),
  /** Another organization, and the person who answers for the key there. */
  organization: z.strictObject({ name: z.string(), owner: z.string() }).optional(),
  created_at: z.iso.datetime(),
  expires_at: z.iso.datetime().optional(),
  revoked_at: z.iso.datetime().optional(),
});

export type ApiKey = z.output<typeof apiKeySchema>;

function pem(parse: (text: string) => unknown, length: number): z.ZodString {
  const parses = (text: string): boolean => {
    try {
      return Boolean(parse(text));
    } catch {
      return false;
    }
  };
  return z.string().max(length).refine(parses, "is not valid PEM");
}

export const peerSchema = z.strictObject({
  name: z.string().regex(DESTINATION_NAME),
  spiffe_id: z.string().refine(isSpiffeId, "is not a SPIFFE ID"),
  tenant_id: z.string().refine(isTenantId, "is not a tenant id"),
  url: z.string().max(2048).refine(isBaseUrl, "must be an https URL with no trailing slash, query or credentials"),
  root_keys: z
    .array(z.strictObject({ key_id: z.string().min(1).max(256), public_key: pem(parsePublicKey, 1024) }))
    .max(16),
  identity_cas: pem(parseCertificates, 32_768),
  /** Absent where the peer's TLS certificate comes from a public CA. */
  tls_cas: pem(parseCertificates, 32_768).optional(),
  streaming: z.boolean(),
  card: z.strictObject({
    name: z.string().optional(),
    description: z.string().optional(),
    skills: z.array(skillSchema).max(32).optional(),
  }),
});

/** Everything public that another sidecar needs in order to trust and call an agent. */
export type Peer = z.output<typeof peerSchema>;

/** Version 2 only adds optional fields, so a file of version 1 is read as it is, and is written back as version 2. */
export const POLICY_VERSION = 2;
const time = z.iso.datetime();
const named = {
  name: z.string().regex(DESTINATION_NAME),
  added_at: time,
  own_authority: z.literal(true).optional(),
  agents,
};

/** Keys and certificates are slow to parse, and were checked when the peer was added. `trustOf` parses them once. */
const storedPeerSchema = peerSchema.extend({
  root_keys: z.array(z.strictObject({ key_id: z.string(), public_key: z.string() })),
  identity_cas: z.string(),
  tls_cas: z.string().optional(),
});

export const policySchema = z.strictObject({
  version: z.literal([1, POLICY_VERSION]).transform(() => POLICY_VERSION),
  suspended: z
    .strictObject({ at: time, reason: z.string().optional(), keeps_tasks: z.literal(true).optional() })
    .optional(),
  keys: z.array(apiKeySchema),
  /** The agents that `agent add` made. A removed one stays listed, so that its name is never given out again. */
  agents: z
    .array(
      z.strictObject({
        name: z.string().regex(AGENT_NAME),
        spiffe_id: z.string().refine(isSpiffeId),
        added_at: time,
        removed_at: time.optional(),
      }),
    )
    .default(() => []),
  suspended_agents: z
    .array(z.strictObject({ agent: z.string(), at: time, reason: z.string().optional() }))
    .default(() => []),
  peers: z.array(
    z.strictObject({
      ...named,
      /** For each direction, the agents that were given the peer without it. Only a rule allows such calls. */
      closed: agentsByDirection,
      peer: storedPeerSchema,
    }),
  ),
  outside_agents: z.array(
    z.strictObject({
      ...named,
      card_url: z.url(),
      interface_url: z.url().optional(),
      api_key_file: z.string().optional(),
      api_key_header: z.string().optional(),
      oauth: z
        .strictObject({
          client_id: z.string(),
          client_secret_file: z.string(),
          token_url: z.url(),
          scope: z.string().optional(),
        })
        .optional(),
      card_key: z.string().optional(),
      tls_cas: z.string().optional(),
    }),
  ),
  rules: z.array(
    z.strictObject({
      peer: z.string().refine(isSubject),
      action: z.enum(["allow", "block"]),
      direction: z.enum(["inbound", "outbound"]),
      agents,
      /** For a block without `agents`: the agents for which it was lifted. */
      except: agents,
      class: z.string().optional(),
      /** A block that only removing the peer made. Adding the peer again lifts it, unlike any other block. */
      from_removal: z.literal(true).optional(),
    }),
  ),
  /** The keys that our own CA, or a peer's, has declared leaked. */
  withdrawals: z.array(withdrawalSchema).optional(),

  invitations: z.array(
    z.strictObject({
      id: z.string(),
      sha256: z.string().length(64),
      created_at: time,
      expires_at: time,
      to: z.string().optional(),
      email: z.string().optional(),
      /** The destination name that is reserved for the invitee. */
      name: z.string().regex(DESTINATION_NAME).optional(),
      /** The calls that the acceptance allows on our side. Absent, it is `both`. */
      direction: z.enum(PEER_DIRECTIONS).optional(),
      /** The state folders of the other agents that the same token opens. */
      bundled: z.array(z.string()),
      agents,
      revoked_at: time.optional(),
      accepted: z
        .strictObject({
          at: time,
          spiffe_id: z.string(),
          peer_name: z.string(),
          /** The invitee was a peer already, so a withdrawal leaves it one. */
          was_known: z.literal(true).optional(),
          /**
           * For each of the invitee's agents: its name here, the agents of ours that the acceptance gave it to, and
           * those that had it already and got another direction.
           */
          opened: z
            .array(z.strictObject({ peer_name: z.string(), agents: z.array(z.string()), widened: agentsByDirection }))
            .optional(),
        })
        .optional(),
    }),
  ),
});

/** What commands make. It holds hashes and public material only. */
export type Policy = z.output<typeof policySchema>;
export type Invitation = Policy["invitations"][number];

export function emptyPolicy(): Policy {
  return {
    version: POLICY_VERSION,
    agents: [],
    suspended_agents: [],
    keys: [],
    peers: [],
    outside_agents: [],
    rules: [],
    invitations: [],
  };
}
