import { afterAll, describe, expect, test } from "bun:test";
import { mkdirSync, readdirSync, readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { ROOT } from "../../scripts/compile.ts";
import { BINARY, cleanUp, run, tempFolder } from "../support/binary.ts";
import { CAN_ISOLATE, MinimalRoot } from "../support/minimal-root.ts";
import { outputOf, smallRelease } from "../support/release.ts";

afterAll(cleanUp);

const UNITS = join(ROOT, "packaging", "systemd");

test("the service's lines are exempt from journald's rate limit", () => {
  const [, service] = readFileSync(join(UNITS, "aac-sidecar.service"), "utf8").split(/^\[(?:Service|Install)\]$/m);
  expect(service).toMatch(/^LogRateLimitIntervalSec=0$/m);
});

describe.skipIf(!Bun.which("systemd-analyze"))("the units", () => {
  test("systemd finds no fault in them", async () => {
    const folder = tempFolder();
    const copies = readdirSync(UNITS).map((unit) => {
      const text = readFileSync(join(UNITS, unit), "utf8").replace("/usr/local/bin/aac-sidecar", BINARY);
      writeFileSync(join(folder, unit), text);
      return join(folder, unit);
    });
    const { code, stderr } = await run(["systemd-analyze", "verify", ...copies]);
    expect([code, stderr.split("\n").filter((line) => line.includes("aac-sidecar"))]).toEqual([0, []]);
  });

  test.each([
    ["aac-sidecar.service", 2],
    ["aac-sidecar-renew.service", 1],
  ])("systemd rates the exposure of %s under %d in 10", async (unit, most) => {
    const report = await outputOf(run(["systemd-analyze", "security", "--offline=true", join(UNITS, unit)]));
    expect(Number(/Overall exposure level.*: ([\d.]+)/.exec(report)?.[1])).toBeLessThan(most);
  });
});

/** Stand-ins that log each call. The service stays up unless /crashes names the version that is linked. */
const STAND_INS = {
  getent: "exit 2",
  groupadd: "",
  useradd: "",
  sleep: "",
  runuser: 'shift 3; exec "$@"',
  systemctl: `case $1 in
    restart) if aac-sidecar -version | grep -qFf /crashes; then echo failed; else echo active; fi >/service ;;
    is-active) grep -x active /service ;;
  esac`,
};

async function systemdHost(): Promise<MinimalRoot> {
  const root = await MinimalRoot.make();
  for (const [name, body] of Object.entries(STAND_INS)) {
    root.write(`/bin/${name}`, `#!/bin/sh\necho "${name} $*" >>/calls\n${body}`);
  }
  for (const folder of ["/run/systemd/system", "/etc/systemd/system"])
    mkdirSync(root.path(folder), { recursive: true });
  for (const file of ["/crashes", "/service", "/etc/aac/sidecar-config.yaml"]) root.write(file, "");
  for (const version of ["1.0.0", "1.1.0"]) root.copy(smallRelease(version), `/${version}`);
  return root;
}

describe.skipIf(!CAN_ISOLATE)("install.sh --systemd", () => {
  test("adds the user, checks as that user, and starts the service and the timer", async () => {
    const root = await systemdHost();
    const calls = await outputOf(root.run("sh /1.0.0/install.sh --systemd; cat /calls"));
    expect(calls).toMatch(/^useradd --system .*nologin aac-sidecar$/m);
    expect(calls).toMatch(/^runuser -u aac-sidecar -- \S+ check -config \/etc\/aac\/sidecar-config.yaml$/m);
    expect(calls).toContain("systemctl enable --quiet aac-sidecar.service aac-sidecar-renew.timer");
    expect(calls).toContain("systemctl start aac-sidecar-renew.timer\nsystemctl restart aac-sidecar.service");
    expect(await outputOf(root.run("readlink /usr/local/bin/aac-sidecar"))).toBe(
      "/opt/aac/sidecar/releases/1.0.0/aac-sidecar",
    );
  });

  test("a later upgrade restarts the service, and is undone if that does not stay up", async () => {
    const root = await systemdHost();
    await outputOf(root.run("sh /1.0.0/install.sh --systemd; echo 1.1.0 >/crashes"));
    const status = (): Promise<string> => outputOf(root.run("aac-sidecar -version; cat /service"));
    expect(await root.run("sh /1.1.0/install.sh")).toMatchObject({
      code: 1,
      stderr: expect.stringContaining("did not stay up"),
    });
    expect(await status()).toBe("aac-sidecar 1.0.0\nactive");
    expect(await outputOf(root.run(": >/crashes; : >/calls; sh /1.1.0/install.sh; cat /calls"))).toContain(
      "systemctl restart",
    );
    expect(await status()).toBe("aac-sidecar 1.1.0\nactive");
  });

  test("an upgrade leaves a stopped service stopped", async () => {
    const root = await systemdHost();
    await outputOf(root.run("sh /1.0.0/install.sh --systemd; : >/service; sh /1.1.0/install.sh --systemd"));
    expect(await outputOf(root.run("aac-sidecar -version; cat /service"))).toBe("aac-sidecar 1.1.0");
  });

  test("the units follow --prefix, belong to that installation alone, and go with it", async () => {
    const root = await systemdHost();
    const install = "PATH=/srv/bin:$PATH sh /1.0.0/install.sh --systemd";
    expect((await root.run(`${install} --prefix /home/me`)).stderr).toContain("could not run from /home/me/bin");
    const starts = await outputOf(
      root.run(`${install} --prefix /srv >/dev/null; grep -h ^ExecStart /etc/systemd/system/*.service`),
    );
    expect<unknown>(starts.match(/^ExecStart=\S+/gm)).toEqual(Array(2).fill("ExecStart=/srv/bin/aac-sidecar"));
    expect((await root.run(install)).stderr).toContain("runs another installation");
    const calls = await outputOf(root.run("sh /srv/lib/aac-sidecar/install.sh --prefix /srv --uninstall; cat /calls"));
    expect(calls).toContain("systemctl stop aac-sidecar-renew.timer aac-sidecar.service");
    expect(["/etc/systemd/system", "/etc/aac"].map((path) => readdirSync(root.path(path)))).toEqual([
      [],
      ["sidecar-config.yaml"],
    ]);
  });
});
