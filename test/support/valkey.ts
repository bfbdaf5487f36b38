import { randomUUID } from "node:crypto";
import { mkdtempSync, rmSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { RedisClient, type Subprocess } from "bun";
import { systemClock } from "../../src/lib/clock.ts";
import { Valkey, type ValkeyOptions } from "../../src/store/valkey/client.ts";
import { Log } from "../../src/telemetry/log.ts";
import { eventually, freePort } from "./binary.ts";
import { example } from "./docs.ts";
import { serverTls } from "./server-tls.ts";
import { serverBinary } from "./valkey-binary.ts";

/** On import, because an installation can take longer than a test hook may. */
const BINARY = serverBinary();
const HOST = "127.0.0.1";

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
  /** Restarts it with a certificate from a new CA. */
  replaceCa(): Promise<void>;
  flush(): Promise<void>;
  /** A started client with timeouts that a busy machine meets. `stop` closes it. */
  connect(options?: Partial<ValkeyOptions>, logLines?: string[]): Promise<Valkey>;
  stop(): Promise<void>;
}

export function newNamespace(): string {
  return `spiffe://test.example/${randomUUID()}`;
}

async function writeTlsFiles(folder: string, hosts: readonly string[]): Promise<string> {
  const { ca, cert, key } = await serverTls(hosts);
  writeFileSync(join(folder, "ca.crt"), ca);
  writeFileSync(join(folder, "server.crt"), cert);
  writeFileSync(join(folder, "server.key"), key);
  return ca;
}

/** The manual's, so that its ACL is the one that every test runs under. Nothing is kept unless a test says `SAVE`. */
function configuration(port: number, adminPassword: string): string {
  return `${example("docs/guides/replicas.md", "server").replace("PASSWORD", PASSWORD)}
    bind ${HOST}
    tls-port ${port}
    appendonly no
    save ""
    user admin on >${adminPassword} ~* &* +@all\n`;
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
        tls: { ca: server.caPem, serverName: hosts.find((name) => name !== HOST) },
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
      await eventually(async () => {
        if (started.exitCode !== null) throw new Error(`${BINARY.path} did not start:\n${await log.text()}`);
        return (await server.admin("PING").catch(() => "")) === "PONG";
      });
    },
    async replaceCa() {
      server.caPem = await writeTlsFiles(folder, hosts);
      await server.restart();
    },
    async flush() {
      await server.admin("FLUSHALL");
    },
    async connect(options = {}, logLines = []) {
      const timeouts = { connectTimeoutMs: 5000, operationTimeoutMs: 5000 };
      const client = new Valkey(
        { url, ca: () => server.caPem, ...timeouts, maxConnections: 32, namespace: newNamespace(), ...options },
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
