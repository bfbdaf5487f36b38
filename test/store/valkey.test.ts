import { afterEach, beforeEach, describe, expect, test } from "bun:test";
import { join } from "node:path";
import { systemRoots } from "../../src/http/client.ts";
import { createAuthority, generateKey, startingAt } from "../../src/identity/issue.ts";
import {
  PENDING_PER_CONNECTION,
  Script,
  type Valkey,
  ValkeyError,
  valkeyUrlProblem,
} from "../../src/store/valkey/client.ts";
import { eventually } from "../support/binary.ts";
import { PASSWORD, startValkey, type ValkeyServer } from "../support/valkey.ts";

const COUNT = new Script("refuse when full", "return redis.call('INCR', prefix .. 'count')");

function outcome(valkey: Valkey): Promise<string> {
  return valkey.run(COUNT, []).then(
    () => "ok",
    (error: unknown) => (error instanceof ValkeyError ? error.trouble : String(error)),
  );
}

describe("valkeyUrlProblem", () => {
  test.each([
    "valkeys://u:p@host:6379/0",
    "valkeys://u:p%40%2F@host",
    "rediss://u:p@host",
    "valkeys://u:p@[::1]:6380/12",
  ])("accepts %s", (url) => expect(valkeyUrlProblem(url)).toBeUndefined());

  test.each([
    ["valkey://u:hunter2@host/0", "TLS"],
    ["redis://u:hunter2@host/0", "TLS"],
    ["valkeys://host/0", "a user and a password"],
    ["valkeys://:hunter2@host/0", "a user and a password"],
    ["valkeys://u:hunter2%zz@host/0", "percent-encoded"],
    ["valkeys://u:hunter2/x@host/0", "percent-encoded"],
    ["valkeys://u:hunter2@host/0?insecure=1", "not a valid URL"],
    ["valkeys://u:hunter2@host/0\n", "not a valid URL"],
    ["valkeys://u:hunter2@host/zero", "database number"],
    ["hunter2", "not a valid URL"],
  ])("refuses %j without quoting it", (url, reason) => {
    expect(valkeyUrlProblem(url)).toContain(reason);
    expect(valkeyUrlProblem(url)).not.toContain("hunter2");
  });
});

describe("a connection", () => {
  let server: ValkeyServer;
  beforeEach(async () => {
    server = await startValkey();
  });
  afterEach(() => server.stop());

  test("shares keys within a namespace and a database only", async () => {
    const namespace = "spiffe://a.example/agent";
    const counts: unknown[] = [];
    for (const options of [{ namespace }, { namespace }, {}, { namespace, url: server.url.replace(/0$/, "3") }]) {
      counts.push(await (await server.connect(options)).run(COUNT, []));
    }
    expect(counts).toEqual([1, 2, 1, 1]);
    expect(await server.admin("GET", "aac:1:{spiffe://a.example/agent}:count")).toBe("2");
  });

  test("works under an ACL for one agent's keys, and for that agent only", async () => {
    const namespace = "spiffe://a.example/agent";
    await server.admin("ACL", "SETUSER", "sidecar", "resetkeys", `~aac:1:{${namespace}}:*`);
    const [own, other] = [await server.connect({ namespace }), await server.connect()];
    expect([await outcome(own), await outcome(other)]).toEqual(["ok", "refused"]);
  });

  test("sends a script again after the server has forgotten it", async () => {
    const valkey = await server.connect();
    await valkey.run(COUNT, []);
    await server.admin("SCRIPT", "FLUSH");
    expect(await valkey.run(COUNT, [])).toBe(2);
  });

  test("is down with a wrong password, and logs neither password", async () => {
    const lines: string[] = [];
    const valkey = await server.connect({ url: server.url.replace("s3cret", "mistaken") }, lines);
    expect(await outcome(valkey)).toBe("down");
    expect(lines.join()).toContain("connecting failed");
    for (const secret of ["mistaken", PASSWORD.slice(7), "p%40ss"]) expect(lines.join()).not.toContain(secret);
  });

  test("refuses another CA, the system's roots and another name, whatever the environment says", async () => {
    const other = await createAuthority(generateKey("ES256"), startingAt(Date.now(), 60_000));
    const misnamed = await startValkey(["elsewhere.example"]);
    const cases = [
      { url: server.url, ca: server.caPem },
      { url: server.url, ca: other.certificate.pem },
      { url: server.url, ca: await systemRoots() },
      { url: misnamed.url, ca: misnamed.caPem },
      { url: misnamed.url.replace("127.0.0.1", "localhost"), ca: misnamed.caPem },
    ];
    const program = `
      import { Script, Valkey } from ${JSON.stringify(join(import.meta.dir, "../../src/store/valkey/client.ts"))};
      const common = { connectTimeoutMs: 5000, operationTimeoutMs: 5000, maxConnections: 1, namespace: "n" };
      for (const { url, ca } of await Bun.stdin.json()) {
        const valkey = new Valkey({ ...common, url, ca: () => ca }, { info() {}, warn() {} });
        await valkey.start();
        console.log(await valkey.run(new Script("run when full", "return 'ok'"), []).catch((error) => error.trouble));
        valkey.close();
      }`;
    try {
      const child = Bun.spawn([process.execPath, "-e", program], {
        stdin: Response.json(cases),
        env: { NODE_TLS_REJECT_UNAUTHORIZED: "0" },
      });
      expect((await child.stdout.text()).trim().split("\n")).toEqual(["ok", "down", "down", "down", "down"]);
    } finally {
      await misnamed.stop();
    }
  });

  test("starts without a server, queues nothing, and connects whenever one appears", async () => {
    await server.kill();
    const lines: string[] = [];
    const valkey = await server.connect({}, lines);
    for (let round = 0; round < 2; round++) {
      expect(await outcome(valkey)).toBe("down");
      await server.restart();
      await eventually(async () => (await outcome(valkey)) === "ok");
      expect(await valkey.run(COUNT, [])).toBe(2);
      await server.kill();
    }
    expect(lines.filter((line) => line.includes("connected to"))).toHaveLength(2);
  });

  test("starts against a frozen server", async () => {
    server.freeze();
    const valkey = await server.connect({ connectTimeoutMs: 300 });
    expect(await outcome(valkey)).toBe("down");
    server.thaw();
    await eventually(async () => (await outcome(valkey)) === "ok");
  });

  test("holds a bounded number of commands for a frozen server, then lets go of them", async () => {
    const valkey = await server.connect({ operationTimeoutMs: 200, maxConnections: 1, namespace: "frozen" });
    server.freeze();
    const outcomes = await Promise.all(Array.from({ length: 2000 }, () => outcome(valkey)));
    expect(new Set(outcomes)).toEqual(new Set(["timeout"]));
    await eventually(async () => (await outcome(valkey)) === "down");
    server.thaw();
    await eventually(async () => (await outcome(valkey)) === "ok");
    expect(Number(await server.admin("GET", "aac:1:{frozen}:count"))).toBeLessThan(PENDING_PER_CONNECTION + 10);
  });

  test("fails a command in flight when the server dies, and never sends it again", async () => {
    const valkey = await server.connect();
    server.freeze();
    const inFlight = outcome(valkey);
    await server.restart();
    expect(await inFlight).toBe("down");
    await eventually(async () => (await outcome(valkey)) === "ok");
    expect(await valkey.run(COUNT, [])).toBe(2);
  });

  test("stays closed, even if closed while connecting", async () => {
    const lines: string[] = [];
    let attempts = 0;
    // Each attempt to connect begins by reading the CA. Freezing the server then keeps the second one from finishing.
    const ca = (): string => {
      if (++attempts === 2) server.freeze();
      return server.caPem;
    };
    const valkey = await server.connect({ ca }, lines);
    const killing = server.admin("CLIENT", "KILL", "USER", "sidecar");
    await eventually(() => attempts === 2);
    const logged = lines.length;
    valkey.close();
    server.thaw();
    await killing;
    // The server accepts connections in order, so once it lists only this one, the interrupted attempt has ended.
    await eventually(
      async () =>
        String(await server.admin("CLIENT", "LIST"))
          .trim()
          .split("\n").length === 1,
    );
    // A client that had connected, or had planned another attempt, would have logged it.
    expect([await outcome(valkey), attempts, lines.slice(logged)]).toEqual(["down", 2, []]);
  });
});
