import { afterAll, beforeAll, expect, test } from "bun:test";
import { writeFileSync } from "node:fs";
import { agentAsHuman } from "../../../src/authority/human.ts";
import type { Terms } from "../../../src/authority/issuer.ts";
import { ReceiptSigner } from "../../../src/authority/terminal-attestation.ts";
import { appendCaveat, encodeToken } from "../../../src/authority/token.ts";
import { attestationOf } from "../../../src/config/derive.ts";
import { readConfig } from "../../../src/config/load.ts";
import { type Credential, encodeSegment } from "../../../src/identity/jws.ts";
import { cleanUp, cli, tempFolder } from "../../support/binary.ts";
import { HOSTILE } from "../../support/delegation.ts";
import { example, runShell } from "../../support/docs.ts";
import type { Json } from "../../support/messages.ts";
import { Site } from "../../support/site.ts";

let planner: Site;
let booking: Site;
let payments: Site;
let made: ReturnType<typeof credentials>;
/** Proofs last a minute, so every check is made as of this second. */
let at: number;

function terms(to: Site, predicates: Record<string, string>): Terms {
  return { audience: to.id, predicates: new Map(Object.entries(predicates)), validForMs: 600_000 };
}

/** What booking would send to payments under planner's authority, and some things that it should not. */
function credentials() {
  const root = planner.issuer.mint(terms(planner, { amount_max: "10000" }), agentAsHuman(planner.id));
  const first = planner.issuer.delegate(
    root,
    terms(booking, { amount_max: "8000", task_ref: "trip", purpose: HOSTILE }),
    new Map(),
  );
  const grant = booking.issuer.delegate(first, terms(payments, { amount_max: "5000" }), new Map());
  const present = (text: string): string =>
    booking.issuer.present({ text, seals: "" }, `${payments.made.url}/a2a/v1`).dpop ?? "";
  const rewritten = grant.token.caveats.reduce(
    (token, caveat) =>
      appendCaveat(token, { ...caveat, predicates: caveat.predicates.replace(/amount_max:\d+/, "amount_max:99999") }),
    { ...grant.token, caveats: grant.token.caveats.slice(0, 0) as typeof grant.token.caveats },
  );
  const sign = (tenant: string, rootTokenId: string): string =>
    new ReceiptSigner(attestationOf(readConfig(payments.made.config)) as Credential, tenant).sign(
      { settlementId: "pay-77", summary: HOSTILE },
      rootTokenId,
      "trip",
      at,
    );
  const receipt = sign(payments.made.tenant_id, grant.rootTokenId);
  return {
    token: grant.text,
    proof: present(grant.text),
    seals: grant.seals,
    receipt,
    cut: grant.text.slice(0, 200),
    altered: Buffer.from(
      Buffer.from(grant.text, "base64url").toString("latin1").replace("5000", "7000"),
      "latin1",
    ).toString("base64url"),
    rewritten: encodeToken(rewritten),
    rewrittenProof: present(encodeToken(rewritten)),
    alteredReceipt: receipt.replace(/\..*\./, `.${encodeSegment({ settlement_id: "other", iat: 1 })}.`),
    otherTenantsReceipt: sign(planner.made.tenant_id, grant.rootTokenId),
    otherChainsReceipt: sign(payments.made.tenant_id, "0".repeat(64)),
  };
}

beforeAll(async () => {
  [planner, booking, payments] = await Promise.all([Site.init("planner"), Site.init("booking"), Site.init("payments")]);
  await payments.add(planner);
  await payments.add(booking);
  at = Math.floor(Date.now() / 1000);
  made = credentials();
});
afterAll(cleanUp);

async function verdicts(names: string, ...flags: string[]): Promise<string> {
  const stdin = names
    .split(" ")
    .map((name) => made[name as keyof typeof made])
    .join("\n");
  const { code, stdout } = await cli(
    ["inspect", "--json", ...(flags.includes("--at") ? [] : ["--at", String(at)]), ...flags],
    { stdin, cwd: tempFolder() },
  );
  const { ok, items } = JSON.parse(stdout);
  expect([code, ok]).toEqual(items.every(({ verdict }: Json) => verdict === "verified") ? [0, true] : [1, false]);
  return items.map((item: Json) => [item.verdict, item.code].filter(Boolean).join(" ")).join(", ");
}

test.each([
  ["token proof seals receipt", "verified, verified, verified"],
  ["token", "partial"],
  ["proof", "partial"],
  ["seals", "partial, partial"],
  ["token proof", "invalid ERR_CHAIN_UNSEALED, verified"],
  ["cut", "invalid ERR_TOKEN_FORMAT"],
  ["altered", "invalid ERR_HMAC_CHAIN_MISMATCH"],
  ["rewritten rewrittenProof seals", "invalid ERR_CHAIN_INVALID, verified"],
  ["token rewrittenProof seals", "invalid ERR_DPOP_ATH_MISMATCH, invalid ERR_DPOP_ATH_MISMATCH"],
  ["alteredReceipt", "invalid"],
  ["otherTenantsReceipt", "invalid identity_mismatch"],
  ["token otherChainsReceipt", "partial, invalid chain_mismatch"],
])("%s: %s", async (names, expected) => {
  expect(await verdicts(names, "-config", payments.made.config)).toBe(expected);
});

test("without the signer's keys nothing is verified, but what was altered is still found", async () => {
  expect(await verdicts("token proof seals receipt")).toBe("untrusted ERR_UNKNOWN_TENANT_KEY, untrusted, untrusted");
  expect(await verdicts("altered alteredReceipt")).toBe("invalid ERR_HMAC_CHAIN_MISMATCH, invalid");
  expect(await verdicts("token receipt", "--trust", planner.path("trust"))).toBe("partial, untrusted");
  expect(await verdicts("receipt", "--trust", payments.path("trust"))).toBe("partial workload_unresolved");
  expect(
    await verdicts(
      "token proof",
      "-config",
      payments.made.config,
      "--trusted-relay",
      `${booking.id}=${planner.made.tenant_id}`,
    ),
  ).toBe("verified, verified");
});

test("what has only expired is told from what never held", async () => {
  const later = ["-config", payments.made.config, "--at", String(at + 2 * 365 * 86_400)];
  expect(await verdicts("token proof seals receipt", ...later)).toBe(
    "expired ERR_TOKEN_EXPIRED, expired ERR_DPOP_CHAIN, expired",
  );
  expect(await verdicts("rewritten rewrittenProof seals", ...later)).toStartWith("invalid ERR_CHAIN_INVALID");
});

test("the manual's commands read a dump of headers and an answer, and explain them without repeating them", async () => {
  const headers = `\ufeffPOST /a2a/v1 HTTP/1.1\r\nAuthorization: AAC-Macaroon ${made.token}\r\nDPoP: ${made.proof}\r\nAAC-Seals: ${made.seals}\r\n\r\n`;
  writeFileSync(payments.path("headers.txt"), headers);
  writeFileSync(payments.path("answer.json"), JSON.stringify({ terminal_attestation: made.receipt }));
  const { code, stdout } = await runShell(example("docs/guides/troubleshooting.md", "inspect"), payments.folder, {
    WHEN: String(at),
  });
  expect(code).toBe(0);
  expect(stdout).toContain(`Token: ${planner.id} started this authority, and it is addressed to ${payments.id}.`);
  expect(stdout).toMatch(new RegExp(`Hop 3 +${booking.id} to ${payments.id}\n +amount_max=5000`));
  expect((await payments.cli("inspect", made.token)).stdout).toContain("any holder can rewrite the caveats");
  expect(stdout).toContain(`Proof: ${booking.id} presents`);
  expect(stdout).toMatch(/Settlement +pay-77/);
  expect(stdout).not.toMatch(/[^\P{Cc}\n]|\u202e|^FAKE LINE/mu);
  for (const secret of [made.token, made.proof]) expect(stdout).not.toContain(secret.slice(-40));
});

test.each([
  [["aac_some-secret"], "", "neither a file nor a token"],
  [[], "aac_some-secret", "There is no token"],
  [["/dev/zero"], "", "over 1 MiB"],
  [["."], "", "it is a folder"],
  [["--trust", "missing"], "AQA".repeat(10), "cannot be listed"],
])("%j with %j on stdin is refused with its cause, and is not repeated", async (args, stdin, words) => {
  const { code, stdout, stderr } = await cli(["inspect", ...args], { stdin, cwd: tempFolder() });
  expect([code, stdout]).toEqual([1, ""]);
  expect(stderr).toContain(words);
  expect(stderr).not.toContain("some-secret");
});

test("a configuration that lies beside the evidence is not trusted unasked", async () => {
  const { code, stdout } = await cli(["inspect", made.receipt], { cwd: payments.folder });
  expect([code, stdout]).toEqual([1, expect.stringContaining("NOT VERIFIED")]);
  expect((await payments.cli("inspect", made.receipt)).code).toBe(0);
});

test("what cannot be verified is not passed over beside a good receipt", async () => {
  const forged = `${encodeSegment({ alg: "none" })}.${made.receipt.split(".")[1]}.`;
  for (const [text, words] of [
    [forged, "no token, proof or receipt in argument 2"],
    ["", "no token, proof or receipt in argument 2"],
    [`${made.receipt}\n${forged}`, "a JWS in argument 2"],
  ] as const) {
    writeFileSync(payments.path("other"), text);
    const ran = await payments.cli("inspect", made.receipt, payments.path("other"));
    expect(ran).toEqual({ code: 1, stdout: "", stderr: expect.stringContaining(words) });
  }
});
