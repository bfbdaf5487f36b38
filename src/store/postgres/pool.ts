import { Connection, PostgresFault } from "./connection.ts";
import type { DatabaseAddress } from "./url.ts";

const MAX_CONNECTIONS = 8;

/** The connections that the agents of one process share. They are opened when they are needed. */
export class Pool {
  /** Each with the schema that it served last. */
  #idle: [Connection, schema: string][] = [];
  readonly #waiting: PromiseWithResolvers<void>[] = [];
  #inUse = 0;
  #isClosed = false;

  constructor(
    readonly address: () => DatabaseAddress,
    private readonly size: number = MAX_CONNECTIONS,
  ) {}

  /** Lends a connection to `work`, which must leave no transaction open unless it throws. Throws `PostgresFault`. */
  async use<T>(schema: string, work: (connection: Connection) => Promise<T>): Promise<T> {
    if (this.#inUse < this.size) this.#inUse++;
    else {
      const turn = Promise.withResolvers<void>();
      this.#waiting.push(turn);
      await turn.promise;
    }
    let connection: Connection | undefined;
    try {
      connection = this.#takeIdle(schema) ?? (await this.#open());
      const result = await work(connection);
      if (connection.isSpent || this.#isClosed) connection.close();
      else this.#idle.push([connection, schema]);
      return result;
    } catch (error) {
      connection?.close();
      throw error;
    } finally {
      const next = this.#waiting.shift();
      if (next) next.resolve();
      else this.#inUse--;
    }
  }

  close(): void {
    this.#isClosed = true;
    for (const [connection] of this.#idle.splice(0)) connection.close();
  }

  /** The server plans a statement again when the schema changes, so a connection that served this one is preferred. */
  #takeIdle(schema: string): Connection | undefined {
    for (const [connection] of this.#idle) if (connection.isSpent) connection.close();
    this.#idle = this.#idle.filter(([connection]) => !connection.isSpent);
    const index = this.#idle.findLastIndex(([, served]) => served === schema);
    return this.#idle.splice(Math.max(index, 0), 1)[0]?.[0];
  }

  /** If the server cannot be reached, those who wait fail too, instead of each waiting for an attempt of its own. */
  async #open(): Promise<Connection> {
    try {
      if (this.#isClosed) throw new PostgresFault("the store is closed", false);
      return await Connection.open(this.address());
    } catch (error) {
      for (const turn of this.#waiting.splice(0)) turn.reject(error);
      throw error;
    }
  }
}
