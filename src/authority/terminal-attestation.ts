import * as z from "zod";
import { type Credential, decodeSegment, JwsSigner, JwsVerifier, splitJws } from "../identity/jws.ts";
import { keyFingerprint } from "../identity/keys.ts";
import { isTenantId, type SpiffeId } from "../identity/spiffe.ts";
import type { Trust } from "../identity/trust.ts";

export const RECEIPT_TYPE = "aac-terminal-attestation+jwt";
const MAX_RECEIPT_BYTES = 65_536;

const claimsSchema = z.object({
  action_summary: z.string().optional(),
  iat: z.number().refine(Number.isInteger),
  iss: z.string().refine(isTenantId),
  root_token_id: z.string(),
  settlement_id: z.string().min(1),
  task_ref: z.string().nullish(),
  terminal_agent_svid: z.string(),
});

export type ReceiptClaims = z.output<typeof claimsSchema>;

/** The sender's verdict on the receipt in a peer's acknowledgement. No verdict fails the delivery. */
export type ReceiptVerdict =
  | "verified"
  | "signature_invalid"
  | "identity_mismatch"
  | "chain_mismatch"
  | "workload_unresolved"
  | "envelope_unparseable"
  | "absent";

/** Signs the statement that this agent settled a task. */
export class ReceiptSigner {
  readonly #signer: JwsSigner;

  constructor(
    private readonly credential: Credential,
    private readonly tenantId: string,
  ) {
    this.#signer = new JwsSigner(credential, RECEIPT_TYPE, keyFingerprint(credential.key.object, "base64url"));
  }

  sign(
    { settlementId, summary }: NativeSettlement,
    rootTokenId: string,
    taskRef: string | undefined,
    nowSeconds: number,
  ): string {
    return this.#signer.sign({
      action_summary: summary,
      iat: nowSeconds,
      iss: this.tenantId,
      root_token_id: rootTokenId,
      settlement_id: settlementId,
      task_ref: taskRef ?? "",
      terminal_agent_svid: this.credential.id,
    } satisfies ReceiptClaims);
  }
}

export class ReceiptVerifier {
  readonly #verifier: JwsVerifier;

  constructor(
    trust: Trust,
    /** The tenant that owns a workload, where that is known. */
    private readonly tenantOf: (id: SpiffeId) => string | undefined,
  ) {
    this.#verifier = new JwsVerifier(trust, RECEIPT_TYPE);
  }

  /** Returns the claims of a receipt that a trusted workload signed, or throws an error that says what is wrong. */
  async open(receipt: string, nowMs: number): Promise<{ signer: SpiffeId; claims: ReceiptClaims }> {
    if (receipt.length > MAX_RECEIPT_BYTES) throw new Error(`it is over ${MAX_RECEIPT_BYTES} bytes`);
    const jws = splitJws(receipt);
    const { signer, claims } = await this.#verifier.verify(jws, { from: nowMs, until: nowMs });
    if (!signer.key.isCanonical(jws.signature)) throw new Error("its signature has a high s");
    if (decodeSegment(jws.header)?.kid !== keyFingerprint(signer.key.object, "base64url")) {
      throw new Error("its kid is not its certificate's key");
    }
    const parsed = claimsSchema.safeParse(claims);
    if (parsed.data?.terminal_agent_svid !== signer.id)
      throw new Error("its claims are malformed, or name another workload");
    return { signer: signer.id, claims: parsed.data };
  }

  /** `expected.tenantId` is what the destination's peer file says, for a workload that is not known otherwise. */
  async verdict(
    receipt: unknown,
    expected: { audience: string; rootTokenId: string; tenantId?: string },
    nowMs: number,
  ): Promise<ReceiptVerdict> {
    if (receipt == null || receipt === "") return "absent";
    const opened = typeof receipt === "string" ? await this.open(receipt, nowMs).catch(() => undefined) : undefined;
    if (!opened) return "signature_invalid";
    const { signer, claims } = opened;
    const tenant = this.tenantOf(signer) ?? expected.tenantId;
    if (signer !== expected.audience || (tenant !== undefined && claims.iss !== tenant)) return "identity_mismatch";
    if (claims.root_token_id !== expected.rootTokenId) return "chain_mismatch";
    return tenant === undefined ? "workload_unresolved" : "verified";
  }
}

export interface NativeSettlement {
  settlementId: string;
  summary: string | undefined;
}
