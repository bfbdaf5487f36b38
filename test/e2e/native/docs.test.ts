import { afterAll, expect, test } from "bun:test";
import { writeFileSync } from "node:fs";
import { parse } from "yaml";
import { cleanUp, run } from "../../support/binary.ts";
import { example } from "../../support/docs.ts";
import type { Json } from "../../support/messages.ts";
import { dispatchOf, nativeCredentials, receive, withNative } from "../../support/native.ts";
import { connect, Site } from "../../support/site.ts";

afterAll(cleanUp);

const printed = (name: string): Json => parse(example("docs/guides/native.md", name));

test("the examples of the page on native delivery work together", async () => {
  const [planner, hotel] = await Promise.all([Site.init("planner"), Site.init("hotel")]);
  await connect(planner, hotel);
  const { classes_of_action, destinations } = printed("settings");
  Object.assign(destinations.hotel, {
    url: hotel.made.url + new URL(destinations.hotel.url).pathname,
    audience_pattern: hotel.id,
    ca_file: hotel.path("agent/ca.crt"),
  });
  withNative(planner.edit((config) => Object.assign(config, { classes_of_action, destinations }))).agent(() =>
    printed("forward"),
  );
  const agent = withNative(hotel).agent(() => printed("settle"));
  await Promise.all([planner.start(), hotel.start()]);

  writeFileSync(planner.path("agent/start.mjs"), example("docs/guides/native.md", "start"));
  const options = { cwd: planner.path("agent"), env: { SIDECAR_URL: planner.made.url } };
  const json = JSON.parse((await run([process.execPath, "start.mjs"], options)).stdout);
  expect((await dispatchOf(planner, { json })).terminal_attestation_verification).toBe("verified");
  const [call] = agent.calls;
  const { payload, ...provenance } = printed("invoke").current_arrival;
  expect(call?.context.predicates).toMatchObject({ action: "book", amount_max: "5000", currency: "USD" });
  expect(call?.json).toMatchObject({ task_ref: printed("invoke").task_ref, current_arrival: { payload } });
  expect(Object.keys(call?.json.current_arrival)).toEqual([...Object.keys(provenance), "payload"]);

  agent.behaviour = () => printed("refuse");
  expect((await receive(hotel, {}, nativeCredentials(planner, hotel))).json.status).toBe("refused");
});
