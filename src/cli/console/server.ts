import { randomBytes, timingSafeEqual } from "node:crypto";
import { type Context, Hono } from "hono";
import * as z from "zod";
import { sha256 } from "../../identity/keys.ts";
import { messageOf } from "../../lib/errors.ts";
import { oneLine } from "../../lib/printable.ts";
import type { AdminClient } from "../admin/client.ts";
import { PERIODS, type Period } from "./activity.ts";
import script from "./browser.js" with { type: "text" };
import { ICON, PAGE, STYLE } from "./page.ts";
import { drawSections } from "./sections.ts";
import type { SiteWatch } from "./site-watch.ts";

const LINK_LASTS_MS = 15 * 60_000;

const HEADERS = {
  "content-security-policy":
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
  "cross-origin-opener-policy": "same-origin",
  "cross-origin-resource-policy": "same-origin",
  "x-content-type-options": "nosniff",
  "referrer-policy": "same-origin",
  "cache-control": "no-store",
};

const FILES = {
  "/": ["text/html", PAGE],
  "/console.css": ["text/css", STYLE],
  "/console.js": ["text/javascript", script],
  "/icon.svg": ["image/svg+xml", ICON],
} as const;

const ACTION_PATHS = { approve: "/v1/approvals/approve", deny: "/v1/approvals/deny", cancel: "/v1/tasks/cancel" };

const actionSchema = z.strictObject({
  action: z.enum(["approve", "deny", "cancel"]),
  agent: z.string(),
  id: z.string(),
  comment: z.string().optional(),
});

const newSecret = (): string => randomBytes(32).toString("base64url");

function isSecret(given: unknown, secret: string | undefined): boolean {
  if (typeof given !== "string" || secret === undefined) return false;
  return timingSafeEqual(Buffer.from(sha256(given)), Buffer.from(sha256(secret)));
}

function refuse(c: Context, status: 400 | 401 | 403 | 409, message: string): Response {
  return c.json({ error: { message: oneLine(message) } }, status);
}

/** One browser's access: a link that works once, and the session that it is traded for. */
export class Access {
  readonly linkSecret = newSecret();
  readonly #linkEndsAt = performance.now() + LINK_LASTS_MS;
  #session: string | undefined;

  /** Gives the session, unless the secret is wrong, used or too old. */
  redeem(secret: unknown): string | undefined {
    if (this.#session || performance.now() > this.#linkEndsAt || !isSecret(secret, this.linkSecret)) return undefined;
    this.#session = newSecret();
    return this.#session;
  }

  admits(authorization: string | undefined): boolean {
    return isSecret(authorization, this.#session && `Bearer ${this.#session}`);
  }
}

/** The console's routes. `port` gives the port that it listens on. */
export function consoleRoutes(
  admin: AdminClient,
  site: SiteWatch,
  access: Access,
  port: () => number | undefined,
): Hono {
  const app = new Hono();
  const noAccess = (c: Context): Response =>
    refuse(c, 401, "This page needs a link that has not been used. Run aac-sidecar console for a new one.");

  app.use(async (c, next) => {
    for (const [name, value] of Object.entries(HEADERS)) c.header(name, value);
    // Another site can point its own name at 127.0.0.1, or post to this address, but its name is then in these headers.
    const [host = "", origin] = [c.req.header("host"), c.req.header("origin")];
    if (![`127.0.0.1:${port()}`, `localhost:${port()}`].includes(host))
      return refuse(c, 403, "The Host header must be 127.0.0.1 or localhost, with the console's port.");
    if (origin === undefined ? c.req.method !== "GET" : origin !== `http://${host}`)
      return refuse(c, 403, "The request must come from the console's own page.");
    return next();
  });
  for (const [path, [type, content]] of Object.entries(FILES))
    app.get(path, (c) => c.body(content, 200, { "content-type": `${type}; charset=utf-8` }));

  app.post("/api/session", async (c) => {
    const session = access.redeem((await c.req.json<{ secret?: unknown } | null>().catch(() => null))?.secret);
    return session ? c.json({ session }) : noAccess(c);
  });
  app.use("/api/*", async (c, next) => (access.admits(c.req.header("authorization")) ? next() : noAccess(c)));

  app.get("/api/view", async (c) => {
    const { period = "", search = "", problems } = c.req.query();
    if (!Object.hasOwn(PERIODS, period))
      return refuse(c, 400, `The period must be ${Object.keys(PERIODS).join(" or ")}.`);
    const { overview, isConnected, activity, isPartial } = site;
    const choices = { period: period as Period, search, onlyProblems: problems !== undefined };
    const sections = await drawSections({ overview, isConnected, activity, isPartial, ...choices, nowMs: Date.now() });
    const waiting = overview.approvals.filter((approval) => approval.operator_decides).length;
    return c.json({ title: `${waiting > 0 ? `(${waiting}) ` : ""}aac-sidecar console`, sections });
  });
  app.post("/api/act", async (c) => {
    const { data } = actionSchema.safeParse(await c.req.json().catch(() => undefined));
    if (!data) return refuse(c, 400, "The request must name an action, an agent and an id.");
    const { action, ...subject } = data;
    try {
      return c.json(await admin.post<object>(ACTION_PATHS[action], subject));
    } catch (error) {
      return refuse(c, 409, messageOf(error));
    }
  });
  return app;
}
