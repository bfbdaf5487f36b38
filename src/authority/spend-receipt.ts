import * as z from "zod";
import { JwsError, type JwsSigner, type JwsVerifier, splitJws } from "../identity/jws.ts";
import type { SpiffeId } from "../identity/spiffe.ts";
import { parseAmount } from "./amounts.ts";

export const SPEND_RECEIPT_TYPE = "aac-receipt+jwt";
export const RECEIPT_HEADER = "aac-receipt";

const amount = z.string().refine((text) => parseAmount(text) !== undefined);

const claimsSchema = z.object({
  v: z.literal(1),
  iat: z.int(),
  /** The final state of the task, or `message`, `error` or a native decision for work that opened none. */
  state: z.string(),
  task_id: z.string().optional(),
  /** The SHA-256 of the reply that carries the receipt, in base64url. */
  result_sha256: z.string(),
  /** One entry for each message that brought money to the work. `spent` includes what was passed on. */
  hops: z
    .array(z.object({ root_token_id: z.string(), token_id: z.string(), request_sha256: z.string(), spent: amount }))
    .max(64),
});

/** What a receiver states about work under a chain with an amount, once that work has ended. */
export type SpendReceipt = z.output<typeof claimsSchema>;

export function signSpendReceipt(signer: JwsSigner, claims: Omit<SpendReceipt, "v">): string {
  return signer.sign({ v: 1, ...claims });
}

/** The claims of a receipt and the workload that signed it. Throws unless that workload is trusted. */
export async function openSpendReceipt(
  verifier: JwsVerifier,
  text: string,
  atMs: number,
): Promise<{ signer: SpiffeId; claims: SpendReceipt }> {
  const { signer, claims } = await verifier.verify(splitJws(text), { from: atMs, until: atMs });
  const parsed = claimsSchema.safeParse(claims);
  if (!parsed.success) throw new JwsError("its claims are not those of a receipt");
  return { signer: signer.id, claims: parsed.data };
}
