import { afterAll, beforeAll, expect, test } from "bun:test";
import { randomUUID } from "node:crypto";
import { existsSync, readFileSync, renameSync } from "node:fs";
import { age } from "../../support/aging.ts";
import { cleanUp, eventually } from "../../support/binary.ts";
import { page } from "../../support/docs.ts";
import { envelope, rpc, sendMessage } from "../../support/messages.ts";
import { connect, type MockAgent, Site } from "../../support/site.ts";

let sender: Site;
let receiver: Site;
let agent: MockAgent;

beforeAll(async () => {
  [sender, receiver] = await Promise.all([Site.init("orders"), Site.init("billing")]);
  await Promise.all([connect(sender, receiver), age(receiver, "attestation", 355)]);
  agent = receiver.agent();
  await Promise.all([sender.start(), receiver.start()]);
});
afterAll(cleanUp);

async function scrape(site: Site): Promise<Map<string, number>> {
  const response = await fetch(`${site.made.loopback_url}/metrics`);
  expect(response.headers.get("content-type")).toStartWith("text/plain; version=0.0.4");
  const samples = (await response.text()).matchAll(/^([a-z]\S*) (\S+)$/gm);
  return new Map([...samples].map(([, series = "", value]) => [series, Number(value)]));
}

test("calls are counted by route and code, and timed in a histogram", async () => {
  for (const destination of ["billing", "billing", "nobody"]) await sender.dispatch(envelope(destination));
  await receiver.a2a(sendMessage(), {});
  expect(Object.fromEntries(await scrape(sender))).toMatchObject({
    'aac_calls_total{route="dispatch",code="ok"}': 2,
    'aac_calls_total{route="dispatch",code="ERR_DESTINATION_NOT_FOUND"}': 1,
  });
  const metrics = await scrape(receiver);
  expect(Object.fromEntries(metrics)).toMatchObject({
    'aac_calls_total{route="a2a",code="ok"}': 2,
    'aac_calls_total{route="a2a",code="ERR_MISSING_AAC_MACAROON"}': 1,
    'aac_call_duration_seconds_bucket{le="+Inf",route="a2a"}': 3,
    'aac_calls_in_progress{route="a2a"}': 0,
    aac_audit_writable: 1,
  });
  const buckets = [...metrics].filter(([series]) => /_bucket.*"a2a"/.test(series)).map(([, count]) => count);
  expect(buckets).toEqual(buckets.toSorted((a, b) => a - b));
  const recordedMs = receiver
    .audit()
    .reduce((sum, event) => sum + (event.event_type === "a2a_ingress" ? event.latency_ms : 0), 0);
  expect(metrics.get('aac_call_duration_seconds_sum{route="a2a"}')).toBeGreaterThanOrEqual((recordedMs - 0.01) / 1000);
});

test("nothing that a caller, an agent or a peer chooses makes a new series", async () => {
  const usual = agent.behaviour;
  const stir = async (round: number): Promise<string[]> => {
    const word = randomUUID();
    agent.behaviour = ({ json }) => ({ jsonrpc: "2.0", id: json.id, error: { code: -31_000 - round, message: word } });
    await receiver.fetch(`/${word}`);
    await receiver.a2a(rpc(word, {}), sender.credentials(receiver));
    await receiver.a2a(sendMessage(), { authorization: `Bearer ${word}` });
    await sender.mirror(`p${word}`, sendMessage());
    await sender.dispatch(envelope("billing", { task_ref: word }));
    return [...(await scrape(sender)).keys(), ...(await scrape(receiver)).keys()];
  };
  const series = await stir(0);
  for (const round of [1, 2, 3]) expect(await stir(round)).toEqual(series);
  agent.behaviour = usual;
  const names = new Set(series.map((one) => one.replace(/(_bucket|_sum|_count)?(\{.*)?$/, "")));
  expect([...names].filter((name) => !page("docs/guides/monitoring.md").includes(`\`${name}\``))).toEqual([]);
  expect((await receiver.fetch("/metrics")).status).toBe(404);
});

test("days to expiry follow a renewal", async () => {
  const daysLeft = async (setting: string): Promise<number> =>
    Math.round(((await scrape(receiver)).get(`aac_certificate_expiry_seconds{setting="${setting}"}`) ?? 0) / 86_400);
  const settings = ["agent.attestation_cert_file", "agent.svid_cert_file", "sidecar.tls_cert_file", "spiffe_bundles"];
  expect(await Promise.all(settings.map(daysLeft))).toEqual([10, 365, 365, 3650]);
  expect(receiver.log).toMatch(/WARN .*expires.*agent.attestation_cert_file/);
  await receiver.must("renew");
  await eventually(async () => (await daysLeft("agent.attestation_cert_file")) === 365);
});

test("a valid traceparent reaches the peer's agent, and any other is dropped", async () => {
  const valid = "00-4bf92f3577b34da6a3ce929d0e0e4736-00f067aa0ba902b7-01";
  for (const traceparent of [valid, `${valid}-more`]) {
    expect((await sender.mirror("billing", sendMessage(), { traceparent })).status).toBe(200);
    expect(agent.calls.at(-1)?.headers.get("traceparent")?.includes(valid.slice(3, 35))).toBe(traceparent === valid);
  }
});

test("after a rename and SIGHUP, events go to a new audit file", async () => {
  const file = receiver.path("state/audit.jsonl");
  const before = readFileSync(file, "utf8");
  renameSync(file, `${file}.1`);
  receiver.process?.kill("SIGHUP");
  await eventually(() => existsSync(file));
  await sender.dispatch(envelope("billing"));
  expect(receiver.audit().map((event) => event.event_type)).toEqual(["receive", "a2a_ingress"]);
  expect(readFileSync(`${file}.1`, "utf8")).toBe(before);
});

test.each([
  ["page.example:8080", 404],
  ["127.0.0.1.page.example", 404],
  ["localhost:8080", 200],
  ["127.0.0.1", 200],
  ["[::1]:8080", 200],
])("the loopback routes that need no secret answer the Host %s with %d", async (host, status) => {
  for (const path of ["/metrics", "/readyz", "/peers/billing/.well-known/agent-card.json"]) {
    expect((await fetch(sender.made.loopback_url + path, { headers: { host } })).status).toBe(status);
  }
});
