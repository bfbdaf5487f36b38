import { afterAll, beforeAll, expect, test } from "bun:test";
import { generateKeyPairSync } from "node:crypto";
import { readdirSync, readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { devDependencies, optionalDependencies } from "../../package.json";
import { ROOT } from "../../scripts/compile.ts";
import { PLATFORMS } from "../../scripts/release/platforms.ts";
import { BINARY, cleanUp, tempFolder } from "../support/binary.ts";
import { example, page, runShell } from "../support/docs.ts";
import { CAN_ISOLATE, MinimalRoot } from "../support/minimal-root.ts";
import {
  archiveName,
  copyOfSource,
  manualIn,
  outputOf,
  runRelease,
  withInstalledPackages,
} from "../support/release.ts";

afterAll(cleanUp);

const [older, newer] = ["1.0.0", "1.1.0"].map((version) => withInstalledPackages(copyOfSource(version))) as [
  string,
  string,
];
const dist = join(older, "dist");

beforeAll(async () => {
  await outputOf(runShell(example("docs/start/install.md", "release-key"), older));
  await Bun.write(join(dist, "aac-sidecar"), "from `build`");
  await Bun.write(join(dist, archiveName("0.9.0")), "from an earlier release");
  await Promise.all([
    outputOf(runRelease(older, "--platform", "host", "--key", "release.key")),
    outputOf(runRelease(newer, "--platform", "host")),
  ]);
}, 300_000);

test("a release replaces the last one, and the manual's commands verify all of it", async () => {
  const listed = [
    "Containerfile",
    "THIRD-PARTY-NOTICES.txt",
    "aac-sidecar_1.0.0.cdx.json",
    archiveName("1.0.0"),
    "install.sh",
  ];
  expect(readdirSync(dist).sort()).toEqual([...listed, "aac-sidecar", "checksums.txt", "checksums.txt.sig"].sort());
  const verified = await outputOf(runShell(example("docs/start/install.md", "verify"), older));
  expect(verified.split("\n")).toEqual(["Verified OK", ...listed.map((file) => `${file}: OK`)]);
});

test("the SBOM and the notices name what is in the executable, and nothing that only tests use", () => {
  const { components } = JSON.parse(readFileSync(join(dist, "aac-sidecar_1.0.0.cdx.json"), "utf8"));
  const named: string[] = components.map(({ name, version }: Record<string, string>) => `${name} ${version}`);
  const direct = (["bun", "hono", "jose", "@peculiar/x509"] as const).map((name) => `${name} ${devDependencies[name]}`);
  expect(named).toEqual(expect.arrayContaining([...direct, expect.stringMatching(/^tsyringe /)]));
  expect(named.join()).not.toMatch(/express|typescript|fast-check/);
  const notices = readFileSync(join(dist, "THIRD-PARTY-NOTICES.txt"), "utf8").toLowerCase();
  expect(named.filter((name) => !notices.includes(`\n${name} (`))).toEqual([]);
});

test("an installed release has the whole manual and the licence texts, Bun's included", async () => {
  const prefix = tempFolder();
  const { code, stderr } = await runShell(`sh ${dist}/install.sh --prefix ${prefix}`);
  const installed = join(prefix, "lib", "aac-sidecar", "releases", "1.0.0");
  expect({ code, stderr }).toEqual({ code: 0, stderr: expect.stringContaining(join(installed, "README.md")) });
  expect(manualIn(installed)).toEqual(manualIn(ROOT));
  const notices = readFileSync(join(installed, "THIRD-PARTY-NOTICES.txt"), "utf8");
  for (const file of ["node_modules/jose/LICENSE.md", "packaging/licenses/bun/LGPL-2.txt"]) {
    expect(notices).toContain(page(file).trim());
  }
});

test("a wrong key or platform is refused, and the last release stays", async () => {
  const [key, before] = [join(tempFolder(), "key"), readdirSync(dist)];
  writeFileSync(key, generateKeyPairSync("ed25519").privateKey.export({ type: "pkcs8", format: "pem" }));
  for (const [args, message] of [
    [["--key", key], "not an unencrypted P-256 private key"],
    [["--platform", "windows"], "Choose from linux_amd64"],
  ] as const) {
    expect(await runRelease(older, ...args)).toMatchObject({ code: 1, stderr: expect.stringContaining(message) });
  }
  expect(readdirSync(dist)).toEqual(before);
});

test("every platform's Bun is the pinned one, and the lock file names no registry", () => {
  expect<object>(optionalDependencies).toEqual(
    Object.fromEntries(PLATFORMS.map(({ runtime }) => [runtime, devDependencies.bun])),
  );
  expect(page("bun.lock")).not.toContain("://");
});

/** `converse N` starts both sidecars and the agent, sends message N under its own dispatch id, and stops them. */
const CONVERSE = `
converse() {
  : >/tmp/a.log; : >/tmp/b.log; : >/tmp/agent.log
  aac-sidecar 2>/tmp/a.log & a=$!
  aac-sidecar -config /b/sidecar-config.yaml 2>/tmp/b.log & b=$!
  aac-sidecar echo -config /b/sidecar-config.yaml >/tmp/agent.log 2>&1 & agent=$!
  until grep -q ready /tmp/a.log && grep -q ready /tmp/b.log && [ -s /tmp/agent.log ]; do kill -0 $a $b $agent; sleep 0.05; done
  aac-sidecar send b "message $1" --dispatch-id 00000000-0000-4000-8000-00000000000$1 --json
  kill $a $b $agent; wait
}
`;

test.skipIf(!CAN_ISOLATE)(
  "a root with no Node, Bun or network goes from install.sh to a verified message, and keeps its state through upgrade, rollback and uninstall",
  async () => {
    const root = await MinimalRoot.make(BINARY);
    root.copy(dist, "/1.0.0");
    root.copy(join(newer, "dist"), "/1.1.0");
    const inRoot = (script: string): Promise<string> => outputOf(root.run(`${CONVERSE}${script}`));
    const install = "sh /opt/aac/sidecar/install.sh";
    const version = (): Promise<string> => inRoot("aac-sidecar -version");
    // Its port is its own, since the root has a network to itself.
    await inRoot(`sh /1.0.0/install.sh
      aac-sidecar init /etc/aac --name a --url https://127.0.0.1:443
      aac-sidecar init /b --name b
      aac-sidecar peer export >/tmp/a.json; aac-sidecar peer add /tmp/a.json --direction both -config /b/sidecar-config.yaml
      aac-sidecar peer export -config /b/sidecar-config.yaml >/tmp/b.json; aac-sidecar peer add /tmp/b.json --direction both`);
    // Each delivery gets a reply with a new id, so an equal reply is the stored one.
    const firstReply = await inRoot("converse 1");
    expect(firstReply).toMatch(/Echo for spiffe:\S+\/agents\/a: message 1/);

    const config = "/etc/aac/sidecar-config.yaml";
    const refused = await root.run(
      `cp ${config} /tmp/good; echo 'no_such_setting: 1' >>${config}; sh /1.1.0/install.sh`,
    );
    expect(refused).toMatchObject({ code: 1, stderr: expect.stringContaining("no_such_setting") });
    expect(await version()).toBe("aac-sidecar 1.0.0");

    await inRoot(`cp /tmp/good ${config}; ${install} --from /1.1.0`);
    expect([await version(), await inRoot("converse 1")]).toEqual(["aac-sidecar 1.1.0", firstReply]);
    const secondReply = await inRoot("converse 2");
    expect(secondReply).toContain("message 2");

    const fingerprint = (): Promise<string> => inRoot("tar -cC /etc aac | sha256sum");
    const before = await fingerprint();
    await inRoot(`${install} --rollback`);
    expect([await version(), await fingerprint()]).toEqual(["aac-sidecar 1.0.0", before]);
    expect(await inRoot("converse 2")).toBe(secondReply);

    const last = await fingerprint();
    await inRoot(`${install} --uninstall`);
    expect([await inRoot("ls -A /usr/local/bin /opt/aac"), await fingerprint()]).toEqual([
      "/opt/aac:\n\n/usr/local/bin:",
      last,
    ]);
  },
  300_000,
);
