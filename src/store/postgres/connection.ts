// The client is reached as `Bun.SQL`, because importing it would load it on every site, with or without PostgreSQL.
import type { ReservedSQL, SQL } from "bun";
import { systemRoots } from "../../http/client.ts";
import { codeOf, messageOf } from "../../lib/errors.ts";
import { readText } from "../../lib/json/text.ts";
import { type SqlValue, StoreFault, type Transaction } from "../database.ts";
import { decodeRow, encodeValue, signatureOf, translateStatement } from "./dialect.ts";
import type { DatabaseAddress } from "./url.ts";

const CONNECT_SECONDS = 5;
/** A connection is given up after this many seconds without an answer. */
const SILENT_SECONDS = 10;
const OLDEST_VERSION = 14;

/** These are sent when the connection opens, so they override the defaults of the server, the database and the role. */
const SESSION = {
  application_name: "aac-sidecar",
  synchronous_commit: "on",
  default_transaction_isolation: "read committed",
  // The server frees the locks of a replica that freezes or is cut off in the middle of a transaction.
  idle_in_transaction_session_timeout: "5s",
  // Every statement has an index. A plan that was made while a table was empty would otherwise go on scanning it.
  plan_cache_mode: "force_generic_plan",
  enable_seqscan: "off",
  enable_bitmapscan: "off",
  jit: "off",
};

const FITNESS = `SELECT pg_is_in_recovery() AS standby, current_setting('fsync') AS fsync,
  current_setting('synchronous_commit') AS commits, current_setting('server_encoding') AS encoding,
  current_setting('server_version_num')::int / 10000 AS version`;

interface Fitness {
  standby: number;
  fsync: string;
  commits: string;
  encoding: string;
  version: number;
}

/** A failure of the server or of the way to it. Its message names no value that was sent. */
export class PostgresFault extends StoreFault {}

/** The classes of SQLSTATE that blame the statement or its values, so that it would fail again. */
const LASTING_ERROR = /^(22|23|42|54)/;

const CONNECT_ADVICE: [code: RegExp, advice: string][] = [
  [/^28|AUTHENTICATION/, "Correct the user or password in the database's URL"],
  [/^3D/, "Create that database, or correct its name in the URL"],
  [/ALTNAME/, "Its certificate must name the host in the URL"],
  [/CERT|SIGNATURE|ISSUER/, "Its certificate must be valid, and its CA must be in the file that sslrootcert names"],
  [/TLS/, "Turn on ssl in the server"],
];

function sqlStateOf(error: unknown): string {
  return error instanceof Bun.SQL.PostgresError ? String(error.errno ?? "") : "";
}

function connectFault({ hostname, port }: DatabaseAddress, error: unknown): PostgresFault {
  if (error instanceof PostgresFault) return error;
  const code = sqlStateOf(error) || (codeOf(error) ?? "");
  const advice = CONNECT_ADVICE.find(([pattern]) => pattern.test(code))?.[1] ?? "Check that it is running there";
  return new PostgresFault(`PostgreSQL at ${hostname}:${port} cannot be used: ${messageOf(error)}. ${advice}.`);
}

/** Why a server could forget or hide a commit, and the fix. */
function unfitness({ standby, fsync, commits, encoding, version }: Fitness): string | undefined {
  if (standby) return "is a standby. Name the primary";
  if (fsync !== "on") return "has fsync off, so a power cut could let a message be sent twice. Set fsync = on";
  if (commits !== "on")
    return "did not receive synchronous_commit = on. Connect to it directly, and not through a pooler";
  if (encoding !== "UTF8") return `has the encoding ${encoding}. Create the database with ENCODING 'UTF8'`;
  return version < OLDEST_VERSION ? `is release ${version}. Use ${OLDEST_VERSION} or later` : undefined;
}

type Rows = Record<string, unknown>[] & { count: number; command: string };

const translations = new Map<string, Map<string, string>>();

/**
 * One session with the server. Statements are prepared once and pipelined, so they run in the order of their calls. It
 * never reconnects, since a statement must not run outside the transaction that it was meant for.
 */
export class Connection implements Transaction {
  /** Set after any fault. The session may have prepared statements for tables that have changed, so it is not reused. */
  isSpent = false;
  /** Whether a statement may take any time, as a migration may. */
  isPatient = false;
  readonly #client: SQL;
  readonly #watchdog = setInterval(() => this.#watch(), 1000).unref();
  // `open` sets this before anyone else has the connection.
  #session!: ReservedSQL;
  #pending = 0;
  #silentSeconds = 0;

  private constructor({ hostname, port, username, password, database }: DatabaseAddress, ca: string | undefined) {
    this.#client = new Bun.SQL({
      adapter: "postgres",
      hostname,
      port,
      username,
      // As a function, so that an empty password is not looked for in the environment.
      password: () => password,
      database,
      // This is explicit, because NODE_TLS_REJECT_UNAUTHORIZED=0 would otherwise turn verification off.
      tls: ca === undefined ? false : { ca, rejectUnauthorized: true, serverName: hostname },
      max: 1,
      bigint: true,
      connectionTimeout: CONNECT_SECONDS,
      connection: SESSION,
      onclose: () => {
        this.isSpent = true;
      },
    });
  }

  /** Throws `PostgresFault`, also for a server whose settings are unsafe. */
  static async open(address: DatabaseAddress): Promise<Connection> {
    let connection: Connection | undefined;
    try {
      const { usesTls, caFile } = address;
      const ca = usesTls ? (caFile ? readText(caFile) : await systemRoots()) : undefined;
      connection = new Connection(address, ca);
      connection.#session = await connection.#client.reserve();
      connection.isSpent = false;
      const problem = unfitness((await connection.get<Fitness>(FITNESS)) as Fitness);
      if (problem) throw new PostgresFault(`PostgreSQL at ${address.hostname}:${address.port} ${problem}.`);
      return connection;
    } catch (error) {
      connection?.close();
      throw connectFault(address, error);
    }
  }

  async get<Row>(sql: string, ...values: SqlValue[]): Promise<Row | undefined> {
    const [row] = await this.#send(sql, values);
    if (row) decodeRow(row);
    return row as Row | undefined;
  }

  async all<Row>(sql: string, ...values: SqlValue[]): Promise<Row[]> {
    const rows = [...(await this.#send(sql, values))];
    for (const row of rows) decodeRow(row);
    return rows as Row[];
  }

  async run(sql: string, ...values: SqlValue[]): Promise<number> {
    return (await this.#send(sql, values)).count;
  }

  /** Runs several statements that have no parameters, as they are written. */
  async script(sql: string): Promise<void> {
    await this.#answer(() => this.#session.unsafe(sql));
  }

  /** The server answers COMMIT without an error even when it rolls back, so this checks what it did. */
  async commit(): Promise<void> {
    const { command } = await this.#send("COMMIT", []).catch((error: unknown) => {
      throw new PostgresFault(messageOf(error), true, true);
    });
    if (command !== "COMMIT") throw new PostgresFault("the transaction was rolled back");
  }

  /** Fails every statement that awaits its answer. The server rolls back what was not committed. */
  close(): void {
    this.isSpent = true;
    clearInterval(this.#watchdog);
    this.#client.close({ timeout: 0 }).catch(() => {});
  }

  #send(sql: string, values: SqlValue[]): Promise<Rows> {
    const signature = signatureOf(values);
    const text = translations
      .getOrInsertComputed(sql, () => new Map())
      .getOrInsertComputed(signature, () => translateStatement(sql, signature));
    // Bun prepares a statement without parameters only when it is given as a template.
    return this.#answer(() =>
      values.length > 0
        ? this.#session.unsafe(text, values.map(encodeValue))
        : this.#session(Object.defineProperty([text], "raw", { value: [text] }) as unknown as TemplateStringsArray),
    );
  }

  async #answer(query: () => SQL.Query<Rows>): Promise<Rows> {
    this.#pending++;
    try {
      return await query().execute();
    } catch (error) {
      this.isSpent = true;
      if (this.#silentSeconds > SILENT_SECONDS) throw new PostgresFault("PostgreSQL stopped answering");
      throw new PostgresFault(messageOf(error), !LASTING_ERROR.test(sqlStateOf(error)));
    } finally {
      this.#pending--;
      this.#silentSeconds = 0;
    }
  }

  /** It counts its own ticks and not the clock, so that a pause of this process is not taken for the server's. */
  #watch(): void {
    if (this.#pending > 0 && !this.isPatient && ++this.#silentSeconds > SILENT_SECONDS) this.close();
  }
}
