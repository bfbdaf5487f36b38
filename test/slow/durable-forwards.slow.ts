// A forward that was acknowledged is delivered once, or the audit says that it was not or may not have been.
import { afterAll, expect, test } from "bun:test";
import { cleanUp, freePort } from "../support/binary.ts";
import { dispatchOf, forward, obey, startChain } from "../support/native.ts";
import { eventOf, forwardOutlastsOutageAndKill } from "../support/relay-line.ts";
import { VendorSite } from "../support/vendor-site.ts";

afterAll(cleanUp);

test("a forward outlasts a next hop that is down, and a kill, and its amount is reserved once", () =>
  forwardOutlastsOutageAndKill("SQLite"));

test("with its state only in memory, a stop audits what still waits as undelivered", async () => {
  const site = await VendorSite.create("plain");
  site.destination("down", site, { url: `http://127.0.0.1:${freePort()}/` }).edit((config) => delete config.a2a);
  site.agent(obey);
  await site.start();
  const chain = await startChain(site, forward("down"));
  await eventOf(site, chain, "forward");
  expect(await site.stop()).toBe(0);
  expect(await dispatchOf(site, chain)).toMatchObject({ delivery: "undelivered", failure_code: "ERR_SHUTTING_DOWN" });
});
