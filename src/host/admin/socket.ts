import { chmodSync, rmSync } from "node:fs";
import { join } from "node:path";
import type { Hono } from "hono";
import { messageOf } from "../../lib/errors.ts";

const MAX_BODY_BYTES = 64 * 1024;

/**
 * A socket's address holds about 100 bytes. Bun reaches a longer path through a descriptor of its folder, on Linux and
 * on macOS, so only the file's own name has to be short.
 */
export function adminSocketPath(stateDir: string): string {
  return join(stateDir, "admin.sock");
}

async function isListening(unix: string): Promise<boolean> {
  try {
    (await Bun.connect({ unix, socket: { data() {} } })).end();
    return true;
  } catch {
    return false;
  }
}

/** The Unix socket of the admin API. The API asks for no credential: only the sidecar's own user can connect. */
export class AdminSocket {
  readonly #path: string;
  #server: Bun.Server<undefined> | undefined;
  #isClosed = false;

  constructor(
    stateDir: string,
    /** Called for each request, so that the routes' code is loaded only once it is needed. */
    private readonly routes: () => Promise<Hono>,
  ) {
    this.#path = adminSocketPath(stateDir);
  }

  /** Does nothing once it listens. It replaces the file that a killed sidecar left, but never a running sidecar's. */
  async listen(): Promise<void> {
    if (this.#server) return;
    if (await isListening(this.#path)) throw new Error(`another sidecar listens on ${this.#path}`);
    if (this.#isClosed) return;
    // The file is private from its first moment, so nobody can connect before its mode is set.
    const umask = process.umask(0o077);
    try {
      rmSync(this.#path, { force: true });
      this.#server = Bun.serve({
        unix: this.#path,
        development: false,
        maxRequestBodySize: MAX_BODY_BYTES,
        fetch: async (request, server) => {
          server.timeout(request, 0);
          return (await this.routes()).fetch(request);
        },
      });
      chmodSync(this.#path, 0o600);
    } catch (error) {
      throw new Error(`${messageOf(error)}; sidecar.state_dir must be on a file system that can hold a Unix socket`);
    } finally {
      process.umask(umask);
    }
  }

  close(): void {
    this.#isClosed = true;
    if (!this.#server) return;
    void this.#server.stop(true);
    rmSync(this.#path, { force: true });
  }
}
