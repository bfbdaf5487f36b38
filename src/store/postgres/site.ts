import { sha256 } from "../../identity/keys.ts";
import { OperatorError } from "../../lib/errors.ts";
import type { Schema } from "../database.ts";
import { PostgresDatabase } from "./database.ts";
import { Pool } from "./pool.ts";
import type { DatabaseAddress } from "./url.ts";

/** Each table has one row. `policy` holds the text of a policy file, and gets its row at the first change. */
const SITE_SCHEMA: Schema = {
  name: "site",
  steps: [
    `CREATE TABLE site (one INTEGER PRIMARY KEY CHECK (one = 1), id TEXT NOT NULL, spiffe_id TEXT NOT NULL);
   CREATE TABLE policy (one INTEGER PRIMARY KEY CHECK (one = 1), revision TEXT NOT NULL, content TEXT NOT NULL)`,
  ],
};

/** One connection reads the policy and one changes it, so that neither waits behind the agents' work. */
const SITE_CONNECTIONS = 2;

/** PostgreSQL cuts a name after 63 bytes. The hash keeps apart the names that are shortened or simplified alike. */
export function agentSchemaName(name: string | undefined): string {
  if (name === undefined) return "aac_agent";
  return `aac_agent_${name.replace(/[^a-z0-9]/g, "_").slice(0, 32)}_${sha256(name).slice(0, 16)}`;
}

/** The PostgreSQL database of one site. The schema `aac` holds its policy, and each agent has a schema of its own. */
export class SiteDatabase {
  readonly #agents: Pool;

  private constructor(
    /** The schema `aac`. */
    readonly shared: PostgresDatabase,
    /** Random, and made with the schema, so that a database that was lost and created again is noticed. */
    readonly id: string,
  ) {
    this.#agents = new Pool(shared.pool.address);
  }

  /** `address` is asked for each connection, so that a new password needs no restart. Throws `OperatorError`. */
  static async open(address: () => DatabaseAddress, spiffeId: string): Promise<SiteDatabase> {
    const shared = new PostgresDatabase(new Pool(address, SITE_CONNECTIONS), "aac");
    try {
      await shared.migrate(SITE_SCHEMA);
      const site = await shared.administer(async (tx) => {
        await tx.run("INSERT INTO site VALUES (1, ?, ?) ON CONFLICT DO NOTHING", crypto.randomUUID(), spiffeId);
        return (await tx.get("SELECT id, spiffe_id FROM site")) as { id: string; spiffe_id: string };
      });
      if (site.spiffe_id === spiffeId) return new SiteDatabase(shared, site.id);
      throw new OperatorError(
        `The database belongs to the site of ${site.spiffe_id}, and this one is ${spiffeId}. Give each site a database of its own.`,
      );
    } catch (error) {
      shared.pool.close();
      throw error;
    }
  }

  /** `name` is undefined for the site's first agent. */
  agent(name: string | undefined): PostgresDatabase {
    return new PostgresDatabase(this.#agents, agentSchemaName(name));
  }

  /** Whether any replica has ever opened this agent. `name` is undefined for the site's first. */
  async hasAgent(name: string | undefined): Promise<boolean> {
    const sql = "SELECT 1 FROM pg_namespace WHERE nspname = ?::name";
    return (await this.shared.read((tx) => tx.get(sql, agentSchemaName(name)))) !== undefined;
  }

  async close(): Promise<void> {
    await this.shared.close();
    this.shared.pool.close();
    this.#agents.close();
  }
}
