// What is trusted goes no further than the configuration and the standards say.
import { afterAll, beforeAll, describe, expect, test } from "bun:test";
import { randomUUID } from "node:crypto";
import { readFileSync, writeFileSync } from "node:fs";
import { PROOF_TYPE, signProof } from "../../../src/authority/proof.ts";
import { encodeToken, type Token } from "../../../src/authority/token.ts";
import { parseCertificates } from "../../../src/identity/certificate.ts";
import { JwsSigner } from "../../../src/identity/jws.ts";
import { Key, parsePrivateKey } from "../../../src/identity/keys.ts";
import type { SpiffeId } from "../../../src/identity/spiffe.ts";
import { systemClock, unixSeconds } from "../../../src/lib/clock.ts";
import { cleanUp, eventually } from "../../support/binary.ts";
import { rootBy, withHops } from "../../support/chains.ts";
import { answered, type Json, sendMessage, verdict } from "../../support/messages.ts";
import { CA, type Issued, issue } from "../../support/openssl.ts";
import type { Workload } from "../../support/pki.ts";
import type { MockAgent } from "../../support/site.ts";
import { VendorSite } from "../../support/vendor-site.ts";

afterAll(cleanUp);

const now = (): number => unixSeconds(systemClock);
let receiver: VendorSite;
let buyer: VendorSite;
let relay: VendorSite;
let other: VendorSite;
let agent: MockAgent;

async function present(token: Token, by: Workload, url = receiver.made.url, host?: string): Promise<string> {
  const tokenText = encodeToken(token);
  const dpop = signProof(new JwsSigner(by, PROOF_TYPE), tokenText, `${url}/a2a/v1`, now());
  const headers = { authorization: `AAC-Macaroon ${tokenText}`, dpop, ...(host && { host }) };
  const before = agent.calls.length;
  const answer = await answered(receiver.a2a(sendMessage(), headers));
  expect(agent.calls.length - before).toBe(answer.status === 200 ? 1 : 0);
  return verdict(answer);
}

function chainTo(audience: string, by: Workload): Token {
  const root = rootBy(by, { issuedAt: now() });
  return withHops(root, [by, by, `valid_until:${now() + 600}`], [by, audience, "task_ref:t"]);
}

const direct = (by: Workload, url?: string, host?: string): Promise<string> =>
  present(chainTo(receiver.id, by), by, url, host);
const relayed = ({ workload }: VendorSite): Promise<string> =>
  present(withHops(chainTo(relay.id, workload), [relay.workload, receiver.id]), relay.workload);

/** Restarts the receiver under a change to its original configuration. */
let restart: (change: (config: Json) => unknown, ...args: string[]) => Promise<unknown>;

beforeAll(async () => {
  const create = (name: string): Promise<VendorSite> => VendorSite.create(name);
  [receiver, buyer, relay, other] = await Promise.all([
    create("seller"),
    create("buyer"),
    create("relay"),
    create("other"),
  ]);
  agent = receiver.trust(buyer, relay, other).agent();
  const original = readFileSync(receiver.made.config);
  restart = async (change, ...args) => {
    await receiver.stop();
    writeFileSync(receiver.made.config, original);
    return receiver.edit(change).start({ args });
  };
});

describe("a trusted relay", () => {
  const listing = (entry: string) => (config: Json) =>
    Object.assign(config, { authority: { trusted_relays: [entry] } });

  test.each(["the flag", "the setting"])("that %s names vouches only for its listed originators", async (form) => {
    const entry = `${relay.id}=tnt-${randomUUID()},${buyer.tenant.id}`;
    await (form === "the flag" ? restart(() => {}, "--trusted-relay", entry) : restart(listing(entry)));
    const refused = "403 ERR_CHAIN_UNSEALED";
    expect([await relayed(buyer), await relayed(other), await relayed(receiver)]).toEqual(["200", refused, refused]);
  });

  test("with no tenants stops the start, and the error gives the new form", async () => {
    for (const entry of [relay.id, `${relay.id}=`, `${relay.id}=*`]) {
      const { code, stderr } = await receiver.cli("--trusted-relay", entry);
      expect([code, stderr]).toEqual([2, expect.stringContaining("ID=TENANT[,TENANT]")]);
    }
    await expect(restart(listing(relay.id))).rejects.toThrow(/trusted_relays.*ID=TENANT\[,TENANT\]/);
  });
});

test("a list of tenants or of trust domains limits its folder, also for a file that comes later", async () => {
  await restart(({ trust_anchors, spiffe_bundles }) => {
    trust_anchors.tenant_ids = [buyer.tenant.id, relay.tenant.id];
    spiffe_bundles.trust_domains = [buyer.tenant.trustDomain, other.tenant.trustDomain];
  });
  expect([await direct(buyer.workload), await direct(other.workload), await direct(relay.workload)]).toEqual([
    "200",
    "403 ERR_UNKNOWN_TENANT_KEY",
    "403 ERR_DPOP_CHAIN",
  ]);
  expect(receiver.log).toContain(`${other.tenant.id} is not in trust_anchors.tenant_ids`);
  const late = await VendorSite.create("late");
  receiver.trust(late);
  await eventually(() => receiver.log.includes(`${late.tenant.id} is not in trust_anchors.tenant_ids`));
  expect(await direct(late.workload)).toBe("403 ERR_UNKNOWN_TENANT_KEY");
});

describe("a caller's certificate", () => {
  let ca: Issued;

  beforeAll(async () => {
    ca = await issue("p256", CA);
    for (const name of ["openssl.example", "cluster.1"])
      writeFileSync(receiver.path(`spiffe-bundles/${name}.ca.pem`), readFileSync(ca.cert));
    await restart(() => {});
  });

  async function callAs(domain: string, moreNames = "", moreUsage = ""): Promise<string> {
    const id = `spiffe://${domain}/agent` as SpiffeId;
    const extensions = [`subjectAltName=URI:${id}${moreNames}`, `keyUsage=critical,digitalSignature${moreUsage}`];
    const { cert, key } = await issue("p256", [...extensions, "basicConstraints=critical,CA:FALSE"], ca);
    const credential = {
      key: new Key(parsePrivateKey(readFileSync(key, "utf8"))),
      chain: parseCertificates(readFileSync(cert, "utf8")),
    };
    return direct({ ...buyer.workload, id, ...credential });
  }

  test.each([
    ["a DNS name beside its SPIFFE ID", ",DNS:agent.example", "", "200"],
    ["a second URI", ",URI:https://agent.example/", "", "403 ERR_DPOP_CHAIN"],
    ["keyCertSign", "", ",keyCertSign", "403 ERR_DPOP_CHAIN"],
    ["cRLSign", "", ",cRLSign", "403 ERR_DPOP_CHAIN"],
  ])("with %s", async (_, names, usage, expected) => {
    expect(await callAs("openssl.example", names, usage)).toBe(expected);
  });

  test("counts for exactly the trust domain that its CA's file names", async () => {
    expect([await callAs("cluster.1"), await callAs("cluster")]).toEqual(["200", "403 ERR_DPOP_CHAIN"]);
    expect(receiver.log).toContain("append it to cluster.ca.pem");
  });
});

describe("a proof's port", () => {
  const at = (port: number): string => `https://127.0.0.1:${port}`;

  test("must be ours, whatever Host says", async () => {
    await restart(() => {});
    const port = Number(new URL(receiver.made.url).port) + 1;
    const verdicts = [
      await direct(buyer.workload, at(port)),
      await direct(buyer.workload, at(port), `127.0.0.1:${port}`),
    ];
    expect(verdicts).toEqual(["403 ERR_DPOP_HTU", "403 ERR_DPOP_HTU"]);
    expect(await direct(buyer.workload, "https://127.0.0.1")).toBe("403 ERR_DPOP_HTU");
  });

  test("may be the public URL's, behind a port mapping, and the listener's for a call that comes directly", async () => {
    await restart(({ a2a }) => Object.assign(a2a, { public_base_url: at(443) }));
    const { workload } = buyer;
    expect([
      await direct(workload, at(443)),
      await direct(workload, "https://127.0.0.1"),
      await direct(workload),
    ]).toEqual(["200", "200", "200"]);
    expect(await direct(workload, at(8443))).toBe("403 ERR_DPOP_HTU");
    expect(await direct(workload, receiver.made.url, "127.0.0.1")).toBe("403 ERR_DPOP_HTU");
  });
});
