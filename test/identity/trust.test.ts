import { afterAll, describe, expect, test } from "bun:test";
import { rmSync, symlinkSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { CA_LIFETIME_MS, createAuthority, privatePem, startingAt } from "../../src/identity/issue.ts";
import { publicPem } from "../../src/identity/keys.ts";
import { TrustFolder, type TrustKind } from "../../src/identity/trust-folder.ts";
import { trustOf } from "../../src/peers/peer-file.ts";
import { cleanUp, tempFolder } from "../support/binary.ts";
import { NOW_MS } from "../support/clock.ts";
import { peerOf } from "../support/peers.ts";
import { KEY_ID, newAgent, trusting } from "../support/pki.ts";

afterAll(cleanUp);
const [a, impostor] = await Promise.all([newAgent("a.example"), newAgent("a.example", "ES256")]);
const { tenantId, rootKey, ca } = a.organization;
const [caPem, otherPem] = [ca.certificate.pem, impostor.organization.ca.certificate.pem];

describe("trust", () => {
  const claimed = trustOf(peerOf(impostor, { tenant_id: tenantId }));

  test("a peer adds nothing to a name that the configuration has, or has reserved", () => {
    const trust = trusting([a]);
    trust.setPeers(claimed);
    expect(trust.rootKeys(tenantId).map(({ key }) => key.algorithm)).toEqual(["EdDSA"]);
    expect(trust.authorities("a.example").map(({ pem }) => pem)).toEqual([caPem]);
    trust.set("test", { rootKeys: [], authorities: [], reserved: [tenantId, "a.example"] });
    expect([trust.rootKey(tenantId, KEY_ID), trust.authorities("a.example")]).toEqual([undefined, []]);
  });

  test("a trust domain has a tenant only while its sources agree on one", () => {
    expect([[a], [a, impostor]].map((all) => trusting(all).tenantOf("a.example"))).toEqual([tenantId, undefined]);
  });

  test("a CA is known by its key, within its own trust domain", async () => {
    const renewed = await createAuthority(ca.key, startingAt(NOW_MS + 1000, CA_LIFETIME_MS));
    expect(trusting([a]).hasAuthority("a.example", renewed.certificate)).toBe(true);
    expect(trusting([a]).hasAuthority("b.example", ca.certificate)).toBe(false);
    expect(trusting([impostor]).hasAuthority("a.example", ca.certificate)).toBe(false);
  });
});

describe("a trust folder", () => {
  function folderOf(kind: TrustKind, files: Record<string, string | Buffer>): TrustFolder {
    const folder = new TrustFolder(kind, tempFolder());
    for (const [name, content] of Object.entries(files)) writeFileSync(join(folder.directory, name), content);
    return folder;
  }

  const listed = ({ material }: TrustFolder): string[][] =>
    material.authorities.map(({ trustDomain, certificate }) => [trustDomain, certificate.pem]);

  test.each<[string, (pem: string) => string]>([
    ["as written", (pem) => pem],
    ["as Windows saves it", (pem) => `\ufeff${pem.replaceAll("\n", "\r\n")}\r\n\r\n`],
    ["with a heading and no last newline", (pem) => `Partner, 2027\n${pem.trim()}`],
  ])("reads PEM %s", (_, save) => {
    const keys = folderOf("trust_anchors", { [`${tenantId}.root.v2.pub.pem`]: save(publicPem(rootKey.object)) });
    const cas = folderOf("spiffe_bundles", {
      "a.example@2.ca.pem": save(caPem + otherPem),
      ".a.ca.pem": "",
      notes: "",
    });
    for (const folder of [keys, cas]) expect(folder.scan()).toEqual({ changed: true, problems: [] });
    expect(keys.material.rootKeys).toMatchObject([{ tenantId, keyId: "root.v2" }]);
    expect(listed(cas)).toEqual([caPem, otherPem].map((pem) => ["a.example", pem]));
  });

  test.each<[string, TrustKind, string, string | Buffer]>([
    ["name it <tenant_id>", "trust_anchors", "partner.pub.pem", publicPem(rootKey.object)],
    ["not a PEM public key", "trust_anchors", `${tenantId}.k.pub.pem`, privatePem(rootKey.object)],
    ["damaged public key", "trust_anchors", `${tenantId}.k.pub.pem`, publicPem(rootKey.object).slice(0, 50)],
    ["in lower case", "spiffe_bundles", "A.example.ca.pem", caPem],
    ["is not a CA", "spiffe_bundles", "a.example.ca.pem", caPem + a.chain[0].pem],
    ["damaged certificate", "spiffe_bundles", "a.example.ca.pem", caPem + otherPem.slice(0, 200)],
    ["no PEM certificate", "spiffe_bundles", "a.example.ca.pem", ""],
    ["save it as UTF-8", "spiffe_bundles", "a.example.ca.pem", Buffer.from(`\ufeff${caPem}`, "utf16le")],
  ])("trusts nothing from a bad file, and says once: %s", (problem, kind, name, content) => {
    const folder = folderOf(kind, { [name]: content });
    expect(folder.scan().problems).toEqual([expect.stringMatching(`${name}: .*${problem}`)]);
    expect(folder.scan()).toEqual({ changed: false, problems: [] });
    expect(folder.material).toEqual({ rootKeys: [], authorities: [], unreadable: [] });
  });

  test("keeps a file's last good content, follows a replacement, and drops what is removed", () => {
    const folder = folderOf("spiffe_bundles", {});
    const path = join(folder.directory, "a.example.ca.pem");
    const after = (change: () => void): string[][] => {
      change();
      folder.scan();
      return listed(folder);
    };
    expect(after(() => writeFileSync(path, caPem))).toEqual([["a.example", caPem]]);
    expect(after(() => writeFileSync(path, "half"))).toEqual([["a.example", caPem]]);
    expect(after(() => writeFileSync(path, otherPem))).toEqual([["a.example", otherPem]]);
    expect(after(() => rmSync(path))).toEqual([]);
  });

  test("drops a link whose target is gone, and everything when the folder is", () => {
    const folder = folderOf("spiffe_bundles", { target: caPem, "b.example.ca.pem": otherPem });
    symlinkSync("target", join(folder.directory, "a.example.ca.pem"));
    folder.scan();
    expect(listed(folder)).toHaveLength(2);
    rmSync(join(folder.directory, "target"));
    folder.scan();
    expect(listed(folder)).toEqual([["b.example", otherPem]]);
    rmSync(folder.directory, { recursive: true });
    expect(folder.scan()).toEqual({ changed: true, problems: [expect.stringContaining("cannot be listed")] });
    expect(listed(folder)).toEqual([]);
  });
});
