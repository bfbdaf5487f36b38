import { afterAll, beforeAll, expect, test } from "bun:test";
import { readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { cleanUp, cli, eventually, freePort, onCleanUp, tempFolder } from "../../support/binary.ts";
import { debianProgram } from "../../support/debian.ts";
import { example, runShell } from "../../support/docs.ts";
import { answered, envelope, eventsOf, type Json, resultFor, sendMessage } from "../../support/messages.ts";
import { dispatchOf, forward, obey, route, startChain } from "../../support/native.ts";
import { publicCertificate } from "../../support/openssl.ts";
import { connect, type MockAgent, Site } from "../../support/site.ts";
import { VendorSite } from "../../support/vendor-site.ts";

const NGINX = debianProgram("nginx");
const PAGE = "docs/guides/networks.md";
let web: Awaited<ReturnType<typeof publicCertificate>>;
let caller: Site;
let site: Site;
let agent: MockAgent;

/** Runs the page's configuration at `url`, in front of `port`. */
async function startNginx(url: string, port: number): Promise<void> {
  const folder = tempFolder();
  const server = example(PAGE, "nginx")
    .replace(":9443", `:${port}`)
    .replace("listen 443", `listen 127.0.0.1:${new URL(url).port}`)
    .replace(/\S+fullchain.pem/, web.chain)
    .replace(/\S+privkey.pem/, web.key);
  const paths = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"].map((kind) => `${kind}_temp_path ${kind};`);
  const main = "daemon off; master_process off; pid pid; error_log stderr; events {}";
  writeFileSync(join(folder, "nginx.conf"), `${main} http { access_log off; ${paths.join(" ")} ${server} }`);
  const nginx = Bun.spawn([NGINX, "-e", "stderr", "-p", folder, "-c", "nginx.conf"]);
  onCleanUp(() => nginx.kill("SIGKILL"));
  await eventually(async () => (await outside(`${url}/healthz`).catch(() => undefined))?.ok);
}

function outside(url: string): Promise<Response> {
  return fetch(url, { tls: { ca: readFileSync(web.root, "utf8") } });
}

beforeAll(async () => {
  [web, caller] = await Promise.all([publicCertificate(), Site.init("caller")]);
  const url = `https://localhost:${freePort()}`;
  const innerPort = freePort();
  site = await Site.init("orders", "--url", url, "--behind-proxy", "--listen", `${innerPort}`, "--tls-ca", web.root);
  await connect(caller, site);
  agent = site.agent();
  await Promise.all([caller.start(), site.start()]);
  await startNginx(url, innerPort);
});
afterAll(cleanUp);

test("the page's init command makes a valid site", async () => {
  const folder = tempFolder();
  expect((await runShell(example(PAGE, "init"), folder)).code).toBe(0);
  expect((await cli(["check"], { cwd: join(folder, "orders") })).code).toBe(0);
});

test("from outside there are /healthz and /readyz, but no /metrics", async () => {
  const answers = await Promise.all(
    ["healthz", "readyz", "metrics"].map((path) => answered(outside(`${site.made.url}/${path}`))),
  );
  expect(answers.map(({ json, code }) => code ?? json)).toEqual([
    { status: "ok" },
    { status: "ready" },
    "ERR_ROUTE_NOT_FOUND",
  ]);
});

test("a message passes with a body and headers beyond nginx's defaults", async () => {
  const more = { a2a_request: sendMessage("x ".repeat(1_000_000)), additional_predicates: { scope: "y".repeat(7000) } };
  const sent = await caller.dispatch(envelope("orders", more));
  expect([sent.status, agent.calls.at(-1)?.context.caller]).toEqual([200, caller.id]);
});

test("a stream's first event arrives while it is still open", async () => {
  const task = { id: "t-1", contextId: "c-1", status: { state: "TASK_STATE_WORKING" } };
  agent.behaviour = ({ json }) => {
    const first = Buffer.from(`data: ${JSON.stringify(resultFor(json, { task }))}\n\n`);
    const body = new ReadableStream({ start: (controller) => controller.enqueue(first) });
    return new Response(body, { headers: { "content-type": "text/event-stream" } });
  };
  const events = eventsOf(await caller.mirror("orders", { ...sendMessage(), method: "SendStreamingMessage" }));
  expect((await events.next()).value.result.task).toMatchObject(task);
  await events.return(undefined);
});

test("a sidecar that knows no address of its own takes native deliveries, and nginx's 502 is not retried", async () => {
  const [sender, inner] = await Promise.all([VendorSite.create("sender"), VendorSite.create("inner")]);
  const url = `https://localhost:${freePort()}`;
  inner.trust(sender).edit((config) => {
    Object.assign(config.sidecar, { tls_cert_file: undefined, tls_key_file: undefined });
    delete config.a2a;
  });
  route(sender.trust(inner), inner, { url: `${url}/v1/agent/receive`, ca_file: web.root });
  for (const one of [sender, inner]) one.agent(obey);
  await Promise.all([sender.start(), inner.start()]);
  await startNginx(url, Number(new URL(inner.made.url).port));
  const send = async (): Promise<Json> => dispatchOf(sender, await startChain(sender, forward("inner")));
  expect((await send()).result).toBe("success");
  await inner.stop();
  expect(await send()).toMatchObject({
    failure_code: "ERR_DOWNSTREAM_TIMEOUT",
    failure_detail: "the peer answered HTTP 502",
  });
});
