// Who may use the console. test/slow/console.slow.ts tests its page in a browser.
import { afterAll, beforeAll, expect, test } from "bun:test";
import { cleanUp, eventually } from "../../support/binary.ts";
import { consoleLink } from "../../support/console.ts";
import { Requester, reply, workerSite } from "../../support/hosted.ts";
import { type Answered, answered } from "../../support/messages.ts";
import type { Site } from "../../support/site.ts";

afterAll(cleanUp);

let site: Site;
let link: URL;
let session: Record<string, string>;
let approve: object;

function ask(path: string, headers: Record<string, string>, body?: object): Promise<Answered> {
  const init = body ? { method: "POST", body: JSON.stringify(body) } : {};
  return answered(fetch(link.origin + path, { ...init, headers }));
}

beforeAll(async () => {
  site = await (await workerSite("desk"))
    .edit(({ sidecar }) => Object.assign(sidecar.telemetry, { sink: "stdout" }))
    .start();
  link = await consoleLink(site);
  const task = await (await Requester.withKey(site, "ana")).open();
  const id = await reply(site, task.id, "ask_caller", "Pay <b>now</b>?", { approval: true, deciders: ["operator"] });
  approve = { action: "approve", agent: "desk", id };
});

test("the link works once, and is not itself a session", async () => {
  const [origin, secret] = [{ origin: link.origin }, link.hash.slice(1)];
  expect((await ask("/api/view?period=1h", { authorization: `Bearer ${secret}` })).status).toBe(401);
  expect((await ask("/api/view?period=1h", { authorization: "Bearer undefined" })).status).toBe(401);
  expect((await ask("/api/session", origin, { secret: "wrong" })).status).toBe(401);
  expect((await ask("/api/session", { origin: "https://elsewhere.example" }, { secret })).status).toBe(403);
  const answers = await Promise.all([1, 2].map(() => ask("/api/session", origin, { secret })));
  expect(answers.map(({ status }) => status).sort()).toEqual([200, 401]);
  session = { ...origin, authorization: `Bearer ${answers.find(({ status }) => status === 200)?.json.session}` };
});

test("the page holds no data, and may load nothing from elsewhere", async () => {
  const { text, headers } = await ask("/", {});
  expect(text).not.toContain("desk");
  expect(headers.get("content-security-policy")).toMatch(
    /^default-src 'none'; script-src 'self'; .*frame-ancestors 'none'$/,
  );
  expect(headers.get("set-cookie")).toBeNull();
});

test("without an audit file, it counts the calls that the sidecar reports, and escapes others' text", async () => {
  const view = await eventually(async () => {
    const { text, json } = await ask("/api/view?period=1h", session);
    return json.sections.approvals && json.sections.pairs.includes("key:ana") && text;
  });
  expect(view).toContain("Pay &lt;b&gt;now&lt;/b&gt;?");
  expect(view).toContain("earlier calls are not known here");
});

test("an action needs the session, the console's own Host and its own Origin", async () => {
  const { origin: _, ...withoutOrigin } = session;
  const rebound = `elsewhere.example:${link.port}`;
  const refusals = await Promise.all([
    ask("/api/act", { origin: link.origin }, approve),
    ask("/api/act", withoutOrigin, approve),
    ask("/api/act", { ...session, origin: "null" }, approve),
    ask("/api/act", { ...session, origin: site.made.loopback_url }, approve),
    ask("/api/act", { ...session, host: rebound, origin: `http://${rebound}` }, approve),
    ask("/api/view?period=1h", { ...withoutOrigin, host: rebound }),
    ask("/api/act", session, { ...approve, action: "suspend" }),
  ]);
  expect(refusals.map(({ status }) => status)).toEqual([401, 403, 403, 403, 403, 403, 400]);
  expect(site.output).not.toContain("approval.approve");
  expect((await ask("/api/act", session, approve)).status).toBe(200);
  await eventually(() => site.output.includes("approval.approve"));
});

test("a port that is in use is named", async () => {
  expect(await site.cli("console", "--port", link.port)).toMatchObject({
    code: 1,
    stderr: expect.stringContaining("it is in use"),
  });
});
