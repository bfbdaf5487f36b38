import { randomUUID } from "node:crypto";
import { mkdtempSync, rmSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { RedisClient, type Subprocess } from "bun";
import { systemClock } from "../../src/clock.ts";
import { createAuthority, generateKey, issueLeaf, privatePem, startingAt } from "../../src/identity/issue.ts";
import { Valkey, type ValkeyOptions } from "../../src/state/valkey.ts";
import { Log } from "../../src/telemetry/log.ts";
import { serverBinary } from "./valkey-binary.ts";

/** On import, because an installation can take longer than a test hook may. */
const BINARY = serverBinary();
const HOST = "127.0.0.1";

/** All that the sidecar's user may run, which is the list in docs/replicas.md. */
export const ACL_COMMANDS = [
  "+select +eval +evalsha +info +time +get +set +del +exists +incr +pttl +pexpireat",
  "+hget +hmget +hset +hdel +hlen +zadd +zrem +zcard +zrange +zlexcount +zpopmin +zremrangebyscore",
];
/** It has to be percent-encoded in a URL. */
export const PASSWORD = "s3cret/p@ss:w%rd";

export interface ValkeyServer {
  url: string;
  port: number;
  caPem: string;
  caFile: string;
  /** Runs a command as a user who may do anything. */
  admin(command: string, ...args: string[]): Promise<unknown>;
  freeze(): void;
  thaw(): void;
  kill(): Promise<void>;
  /** Kills it if it runs. It comes back on the same port with what the last `SAVE` wrote, or else empty. */
  restart(): Promise<void>;
  flush(): Promise<void>;
  /** A started client with timeouts that a busy machine meets. `stop` closes it. */
  connect(options?: Partial<ValkeyOptions>, logLines?: string[]): Promise<Valkey>;
  stop(): Promise<void>;
}

/** Waits for something that must happen, however slow the machine is. */
export async function until(condition: () => boolean | Promise<boolean>, limitMs = 15_000): Promise<void> {
  for (const end = performance.now() + limitMs; !(await condition()); await Bun.sleep(10)) {
    if (performance.now() > end) throw new Error(`it never came true: ${condition}`);
  }
}

export function newNamespace(): string {
  return `spiffe://test.example/${randomUUID()}`;
}

function freePort(): number {
  const listener = Bun.listen({ hostname: HOST, port: 0, socket: { data() {} } });
  const { port } = listener;
  listener.stop(true);
  return port;
}

async function writeTlsFiles(folder: string, hosts: readonly string[]): Promise<string> {
  const validity = startingAt(Date.now(), 86_400_000);
  const [ca, key] = [await createAuthority(generateKey("ES256"), validity), generateKey("ES256")];
  writeFileSync(join(folder, "ca.crt"), ca.certificate.pem);
  writeFileSync(join(folder, "server.crt"), (await issueLeaf(ca, key, { hosts }, validity)).pem);
  writeFileSync(join(folder, "server.key"), privatePem(key));
  return ca.certificate.pem;
}

function configuration(port: number, adminPassword: string): string {
  return `bind ${HOST}
    port 0
    tls-port ${port}
    tls-cert-file server.crt
    tls-key-file server.key
    tls-ca-cert-file ca.crt
    tls-auth-clients no
    save ""
    maxmemory-policy noeviction
    user default off
    user admin on >${adminPassword} ~* &* +@all
    user sidecar on >${PASSWORD} ~aac:* ${ACL_COMMANDS.join(" ")}\n`;
}

/** Starts a real server on loopback, with TLS and passwords. `hosts` are the names in its certificate. */
export async function startValkey(hosts: readonly string[] = [HOST, "localhost"]): Promise<ValkeyServer> {
  const folder = mkdtempSync(join(tmpdir(), "aac-valkey-"));
  const [caPem, port, adminPassword] = [await writeTlsFiles(folder, hosts), freePort(), randomUUID()];
  writeFileSync(join(folder, "valkey.conf"), configuration(port, adminPassword));
  const url = `valkeys://sidecar:${encodeURIComponent(PASSWORD)}@${HOST}:${port}/0`;
  const clients: Valkey[] = [];
  let child: Subprocess | undefined;
  const killAtExit = (): void => child?.kill("SIGKILL");
  process.on("exit", killAtExit);

  const server: ValkeyServer = {
    url,
    port,
    caPem,
    caFile: join(folder, "ca.crt"),
    async admin(command, ...args) {
      const client = new RedisClient(`valkeys://admin:${adminPassword}@${HOST}:${port}`, {
        autoReconnect: false,
        tls: { ca: caPem, serverName: hosts.find((name) => name !== HOST) },
      });
      try {
        await client.connect();
        return await client.send(command, args);
      } finally {
        client.close();
      }
    },
    freeze: () => child?.kill("SIGSTOP"),
    thaw: () => child?.kill("SIGCONT"),
    async kill() {
      child?.kill("SIGKILL");
      await child?.exited;
    },
    async restart() {
      await server.kill();
      const log = Bun.file(join(folder, "valkey.log"));
      const started = Bun.spawn([BINARY.path, "./valkey.conf"], {
        cwd: folder,
        env: BINARY.env,
        stdout: log,
        stderr: log,
      });
      child = started;
      await until(async () => {
        if (started.exitCode !== null) throw new Error(`${BINARY.path} did not start:\n${await log.text()}`);
        return (await server.admin("PING").catch(() => "")) === "PONG";
      });
    },
    async flush() {
      await server.admin("FLUSHALL");
    },
    async connect(options = {}, logLines = []) {
      const timeouts = { connectTimeoutMs: 5000, operationTimeoutMs: 5000 };
      const client = new Valkey(
        { url, ca: caPem, ...timeouts, maxConnections: 32, namespace: newNamespace(), ...options },
        new Log("debug", systemClock, (line) => logLines.push(line)),
      );
      clients.push(client);
      await client.start();
      return client;
    },
    async stop() {
      for (const client of clients) client.close();
      await server.kill();
      process.off("exit", killAtExit);
      rmSync(folder, { recursive: true, force: true });
    },
  };
  await server.restart();
  return server;
}
