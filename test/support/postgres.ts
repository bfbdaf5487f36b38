import { randomUUID } from "node:crypto";
import { chownSync, cpSync, mkdtempSync, rmSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { SQL, type Subprocess } from "bun";
import { PostgresDatabase } from "../../src/store/postgres/database.ts";
import { Pool } from "../../src/store/postgres/pool.ts";
import { type DatabaseAddress, parseDatabaseUrl } from "../../src/store/postgres/url.ts";
import { eventually, freePort, onCleanUp } from "./binary.ts";
import type { Json } from "./messages.ts";
import { type PostgresPrograms, postgresPrograms, programsBelow } from "./postgres-binary.ts";
import { serverTls } from "./server-tls.ts";

const HOST = "127.0.0.1";
/** PostgreSQL refuses to run as root, so root runs it as `nobody`. */
const OTHER_USER = process.getuid?.() === 0 ? { uid: 65_534, gid: 65_534 } : undefined;
const AS_OTHER_USER = OTHER_USER ? ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"] : [];

/** It has to be percent-encoded in a URL. */
export const DATABASE_PASSWORD = "s3cret/p@ss:w%rd";

/** A real server on loopback, with passwords and optional TLS. It runs until `cleanUp`. */
export class PostgresServer {
  readonly port = freePort();
  readonly folder = mkdtempSync(join(tmpdir(), "aac-postgres-"));
  readonly caFile = join(this.folder, "ca.crt");
  process: Subprocess | undefined;
  #programs = postgresPrograms();
  readonly #adminPassword = randomUUID();
  #databases = 0;

  private constructor() {}

  static async start(): Promise<PostgresServer> {
    const server = new PostgresServer();
    const stopAtExit = (): void => server.process?.kill("SIGQUIT");
    process.on("exit", stopAtExit);
    onCleanUp(async () => {
      await server.crash();
      process.off("exit", stopAtExit);
      rmSync(server.folder, { recursive: true, force: true });
    });
    await server.#initialize();
    await server.restart();
    await server.admin(`CREATE ROLE sidecar LOGIN PASSWORD '${DATABASE_PASSWORD}'`);
    return server;
  }

  /** Makes an empty database for one site, and gives its URL. Its user owns it, and has no other privilege. */
  async createDatabase(): Promise<string> {
    const name = `site_${++this.#databases}`;
    await this.admin(`CREATE DATABASE ${name} OWNER sidecar`);
    return `postgres://sidecar:${encodeURIComponent(DATABASE_PASSWORD)}@${HOST}:${this.port}/${name}`;
  }

  /** Runs SQL as a superuser, in the database that `url` names if it is given. */
  async admin(sql: string, url?: string): Promise<Json[]> {
    const database = url ? new URL(url).pathname.slice(1) : "postgres";
    const options = { hostname: HOST, port: this.port, username: "admin", password: this.#adminPassword, database };
    const client = new SQL({ adapter: "postgres", ...options, max: 1, connectionTimeout: 5 });
    try {
      return [...(await client.unsafe(sql))];
    } finally {
      await client.close({ timeout: 0 });
    }
  }

  /** Ends every process of the server at once and without a checkpoint, so that its next start has to recover. */
  async crash(): Promise<void> {
    this.process?.kill("SIGQUIT");
    await this.process?.exited;
  }

  /** Stops the server and the sidecars' sessions without closing a connection, until the function that this returns is called. */
  async freeze(): Promise<() => void> {
    const sessions = await this.admin("SELECT pid FROM pg_stat_activity WHERE application_name = 'aac-sidecar'");
    const pids: number[] = [this.process?.pid, ...sessions.map(({ pid }) => pid)];
    for (const pid of pids) process.kill(pid, "SIGSTOP");
    return () => {
      for (const pid of pids) process.kill(pid, "SIGCONT");
    };
  }

  /** Crashes it if it runs, and starts it on the same port. `settings` last until the next restart. */
  async restart(settings: Record<string, string> = {}): Promise<void> {
    await this.crash();
    const all = {
      port: this.port,
      listen_addresses: HOST,
      unix_socket_directories: "",
      dynamic_shared_memory_type: "mmap",
      ssl: "on",
      ssl_cert_file: join(this.folder, "server.crt"),
      ssl_key_file: join(this.folder, "server.key"),
      ...settings,
    };
    const flags = Object.entries(all).flatMap(([name, value]) => ["-c", `${name}=${value}`]);
    const [child, log] = this.#spawn("postgres", ...flags);
    this.process = child;
    await eventually(async () => {
      const text = await log.text();
      if (child.exitCode !== null) throw new Error(`PostgreSQL did not start:\n${text}`);
      return text.includes("ready to accept");
    }, 60_000);
  }

  async #initialize(): Promise<void> {
    const { ca, cert, key } = await serverTls([HOST]);
    const files = { "ca.crt": ca, "server.crt": cert, "server.key": key, password: this.#adminPassword };
    for (const [name, text] of Object.entries(files)) writeFileSync(join(this.folder, name), text, { mode: 0o600 });
    if (OTHER_USER) {
      for (const name of ["", ...Object.keys(files)])
        chownSync(join(this.folder, name), OTHER_USER.uid, OTHER_USER.gid);
      this.#programs = withinReach(this.#programs, join(this.folder, "programs"));
    }
    const access = ["-U", "admin", "-A", "scram-sha-256", "--pwfile", "password"];
    const [child, log] = this.#spawn("initdb", ...access, "-E", "UTF8", "--no-locale", "--no-sync");
    if ((await child.exited) !== 0) throw new Error(`initdb failed:\n${await log.text()}`);
  }

  #spawn(program: string, ...args: string[]): [Subprocess, log: Bun.BunFile] {
    const { folder, env } = this.#programs;
    const path = join(this.folder, `${randomUUID()}.log`);
    const command = [...AS_OTHER_USER, join(folder, program), "-D", join(this.folder, "data"), ...args];
    const options = { cwd: this.folder, env: { PATH: process.env.PATH, ...env } };
    writeFileSync(path, "");
    return [Bun.spawn(command, { ...options, stdout: "ignore", stderr: Bun.file(path) }), Bun.file(path)];
  }
}

/** Programs that were fetched into root's own folders are copied to where the other user can run them. */
function withinReach(programs: PostgresPrograms, copy: string): PostgresPrograms {
  if (!programs.root || Bun.spawnSync([...AS_OTHER_USER, "test", "-x", programs.folder]).success) return programs;
  cpSync(programs.root, copy, { recursive: true, verbatimSymlinks: true });
  return programsBelow(copy);
}

let shared: Promise<PostgresServer> | undefined;

/** One server for all who ask until the next `cleanUp`. A test that stops a server starts its own. */
export function sharedPostgres(): Promise<PostgresServer> {
  if (!shared) onCleanUp(() => (shared = undefined));
  shared ??= PostgresServer.start();
  return shared;
}

/** The engine as one replica has it, with connections of its own. */
export function openEngine(url: string, schema: string): PostgresDatabase {
  const pool = new Pool(() => parseDatabaseUrl(url) as DatabaseAddress);
  onCleanUp(() => pool.close());
  return new PostgresDatabase(pool, schema);
}
