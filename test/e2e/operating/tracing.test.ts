// With `otlp_endpoint`, one trace shows a call through both sidecars and both agents, and holds nothing secret.
import { afterAll, beforeAll, expect, test } from "bun:test";
import { parse } from "yaml";
import { cleanUp, eventually } from "../../support/binary.ts";
import { Collector } from "../../support/collector.ts";
import { example } from "../../support/docs.ts";
import { answered, envelope, type Json, sendMessage, verdict } from "../../support/messages.ts";
import { answerOk, connect, type MockAgent, Site } from "../../support/site.ts";

const TRACE_ID = "4bf92f3577b34da6a3ce929d0e0e4736";
const AGENT_SPAN_ID = "00f067aa0ba902b7";
const [CLIENT, SERVER] = [3, 2];

let collector: Collector;
let orders: Site;
let billing: Site;
let worker: Site;
let billingAgent: MockAgent;

beforeAll(async () => {
  collector = new Collector();
  [orders, billing, worker] = await Promise.all([
    Site.init("orders", "--profile", "full"),
    Site.init("billing", "--profile", "full"),
    Site.init("worker", "--profile", "hosted"),
  ]);
  await connect(orders, billing);
  await connect(billing, worker);
  await worker.add(orders);
  const { telemetry } = parse(example("docs/guides/monitoring.md", "tracing")).sidecar;
  const otlp_endpoint = telemetry.otlp_endpoint.replace(/:\d+/, `:${collector.port}`);
  for (const site of [orders, billing]) site.edit(({ sidecar }) => Object.assign(sidecar.telemetry, { otlp_endpoint }));
  worker.edit(({ a2a }) => Object.assign(a2a, { local_handler_url: undefined }));
  billingAgent = billing.agent();
  const env = {
    OTEL_SDK_DISABLED: "true",
    OTEL_TRACES_SAMPLER: "always_off",
    OTEL_RESOURCE_ATTRIBUTES: "from=environment",
  };
  await Promise.all([orders.start({ env }), billing.start(), worker.start()]);
});
afterAll(cleanUp);

test("the spans of both sidecars hang between the agents' own, and the handle and the text stay out", async () => {
  const text = "a confidential offer";
  billingAgent.behaviour = async (call) => {
    const passedOn = Object.fromEntries(
      ["traceparent", "tracestate"].map((name) => [name, call.headers.get(name) ?? ""]),
    );
    const request = sendMessage();
    request.params.configuration = { returnImmediately: true };
    expect(verdict(await answered(billing.mirror("worker", request, passedOn)))).toBe("200");
    return answerOk(call);
  };
  const request = sendMessage();
  request.params.message.parts = [{ text }];
  const headers = { traceparent: `00-${TRACE_ID}-${AGENT_SPAN_ID}-00` };
  expect(verdict(await answered(orders.mirror("billing", request, headers)))).toBe("200");
  billingAgent.behaviour = answerOk;

  await eventually(() => collector.spans.filter(({ traceId }) => traceId === TRACE_ID).length === 3);
  const childOf = (id: string): Json => collector.spans.find(({ parentId }) => parentId === id);
  const sent = childOf(AGENT_SPAN_ID);
  const received = childOf(sent.id);
  const passedOn = childOf(received.id);
  expect([sent, received, passedOn]).toMatchObject([
    { name: "mirror SendMessage", kind: CLIENT, attributes: { "aac.agent": orders.id, "aac.destination": "billing" } },
    { name: "a2a SendMessage", kind: SERVER, attributes: { "aac.agent": billing.id, "aac.caller": orders.id } },
    { attributes: { "aac.destination": "worker", "aac.root_token_id": sent.attributes["aac.root_token_id"] } },
  ]);
  const heard = billingAgent.calls[0]?.headers;
  expect(heard?.get("traceparent")).toBe(`00-${TRACE_ID}-${received.id}-01`);

  // The worker's sidecar exports nothing, and still tells its agent and its audit file the trace.
  const { value: event } = await worker.client.events().next();
  expect(event.payload.context).toMatchObject({ traceId: TRACE_ID, traceparent: `00-${TRACE_ID}-${passedOn.id}-01` });
  for (const site of [orders, billing, worker]) {
    const events = site.audit().filter(({ event_type, method }) => event_type === "mint" || method === "SendMessage");
    expect(new Set(events.map(({ trace_id }) => trace_id))).toEqual(new Set([TRACE_ID]));
  }

  const handle = /^aac=(.+)$/.exec(heard?.get("tracestate") ?? "")?.[1] ?? "";
  expect(event.payload.context.tracestate).not.toContain(handle);
  for (const hidden of [handle, text, "environment"]) expect(collector.received).not.toContain(hidden);
});

test("a call without a trace starts one, and a refusal is an error on its span", async () => {
  const { json } = await answered(billing.a2a(sendMessage(), {}));
  const span = await eventually(() =>
    collector.spans.find((one) => one.attributes["aac.request_id"] === json.error.request_id),
  );
  expect(span).toMatchObject({ parentId: "", isError: true, attributes: { "error.type": "ERR_MISSING_AAC_MACAROON" } });
  expect(billing.audit().at(-1).trace_id).toBe(span.traceId);
});

test("a collector that fails costs no call, and a shutdown sends what is waiting", async () => {
  collector.status = 503;
  expect(verdict(await orders.dispatch(envelope("billing")))).toBe("200");
  await eventually(() => /WARN spans are being lost.*503/.test(orders.log));
  collector.status = 200;
  const last = envelope("billing");
  expect(verdict(await orders.dispatch(last))).toBe("200");
  expect(await orders.stop()).toBe(0);
  expect(collector.spans.map(({ attributes }) => attributes["aac.dispatch_id"])).toContain(last.dispatch_id);
});
