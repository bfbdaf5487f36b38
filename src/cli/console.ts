import { resolve } from "node:path";
import { codeOf, messageOf, OperatorError } from "../lib/errors.ts";
import { AdminClient } from "./admin/client.ts";
import { FollowedFile, followSite } from "./audit/follow.ts";
import { type Command, print, tell } from "./command.ts";
import { Access, consoleRoutes } from "./console/server.ts";
import { SiteWatch } from "./console/site-watch.ts";
import { untilStopped } from "./context.ts";

/** How much of each audit file is read at the start. */
const BACKLOG_BYTES = 128 * 1024 * 1024;
const MAX_BODY_BYTES = 32 * 1024;

function listen(port: number, fetch: (request: Request) => Response | Promise<Response>): Bun.Server<undefined> {
  try {
    const limits = { maxRequestBodySize: MAX_BODY_BYTES, idleTimeout: 120 };
    return Bun.serve({ hostname: "127.0.0.1", port, reusePort: false, development: false, ...limits, fetch });
  } catch (error) {
    const cause = codeOf(error) === "EADDRINUSE" ? "it is in use" : messageOf(error);
    throw new OperatorError(
      `The console cannot listen on port ${port}: ${cause}. Choose another, or leave --port out.`,
    );
  }
}

export const consoleCommand: Command = {
  arguments: ["[AUDIT_FILE...]"],
  options: { port: { value: "N", help: "Listen on this port of 127.0.0.1 (default: a free one)" } },
  async run(input) {
    const port = input.parsed("port", "a number from 1 to 65535", (text) =>
      /^[1-9]\d{0,4}$/.test(text) && Number(text) <= 65_535 ? Number(text) : undefined,
    );
    const others = [...new Set(input.args.map((path) => resolve(path)))].map(
      (path) => new FollowedFile(path, BACKLOG_BYTES),
    );
    const admin = AdminClient.of(input);
    const own = await followSite(input, BACKLOG_BYTES);
    // A file that is read twice would count each of its calls twice.
    const isOwn = ({ path }: FollowedFile): boolean => own instanceof FollowedFile && own.path === path;
    const site = await SiteWatch.open(admin, [own, ...others.filter((file) => !isOwn(file))]);
    const access = new Access();
    const routes = consoleRoutes(admin, site, access, () => server.port);
    const server = listen(port ?? 0, routes.fetch);
    const stopped = untilStopped();
    const url = `http://127.0.0.1:${server.port}/#${access.linkSecret}`;
    print(input.has("json") ? JSON.stringify({ url }) : url);
    if (!input.has("json")) {
      tell("Open this link within 15 minutes. It works once, and whoever opens it acts as the operator.");
      tell(
        `From another machine, first run: ssh -L ${server.port}:127.0.0.1:${server.port} HOST. Ctrl-C stops the console.`,
      );
    }
    await Promise.race([stopped, site.follow()]);
  },
};
