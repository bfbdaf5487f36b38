import { afterAll, expect, test } from "bun:test";
import { readFileSync } from "node:fs";
import { createLocalJWKSet, jwtVerify } from "jose";
import { Sidecar } from "../../../src/client/sidecar.ts";
import { cleanUp } from "../../support/binary.ts";
import { Requester, reply, workerSite } from "../../support/hosted.ts";
import { answered, type Json, rpc, sendMessage, verdict } from "../../support/messages.ts";
import { Replica, startReplicas } from "../../support/replica.ts";
import { post, type Site } from "../../support/site.ts";
import { keyPrincipal } from "../../support/task-agent.ts";
import { notifying, WebhookServer } from "../../support/webhook.ts";

afterAll(cleanUp);

async function pushingSite(hooks: WebhookServer): Promise<Site> {
  return (await workerSite("desk")).edit(({ a2a }) => Object.assign(a2a, { push: { allowed_origins: [hooks.url] } }));
}

test("an added agent signs its own notifications, and delivers what waited when the sidecar starts again", async () => {
  const hooks = new WebhookServer();
  const [site, url] = [await pushingSite(hooks), hooks.newUrl()];
  await site.must("agent", "add", "second", "--handler", "none");
  const headers = { "a2a-version": "1.0", "x-api-key": await site.must("key", "create", "app", "--for", "all") };
  await site.start();
  hooks.answers.set(url, () => new Response(null, { status: 503 }));
  const sent = await answered(
    site.fetch("/agents/second/a2a/v1", post(sendMessage("go", {}, notifying(url)), headers)),
  );
  const taskId = sent.json.result.task.id;
  expect(verdict(await answered(site.a2a(rpc("ListTaskPushNotificationConfigs", { taskId }), headers)))).toBe(
    "200 -32001",
  );
  const secret = readFileSync(site.path("agents/second/agent/pairing.secret"));
  const worker = new Sidecar({ url: `${site.made.loopback_url}/agents/second`, secret });
  await worker.replyToTask(taskId, { intent: "fail", parts: [{ text: "no" }] });
  await site.stop();
  hooks.answers.delete(url);
  await site.start();

  await hooks.hears(url, "FAILED");
  const keys = createLocalJWKSet((await answered(site.fetch("/agents/second/.well-known/jwks.json"))).json);
  const signature = hooks.sentTo(url).at(-1)?.headers.get("aac-push-signature") ?? "";
  await jwtVerify(signature, keys, { issuer: `${site.made.url}/agents/second` });
});

test("two replicas deliver each notification once and in order, whichever of them took the change", async () => {
  const hooks = new WebhookServer();
  const site = await (await pushingSite(hooks)).usePostgres();
  const key = await site.must("key", "create", "app");
  const [a, b] = [Replica.of(site), Replica.of(site)];
  await startReplicas(a, b);
  // A slow webhook keeps each queue open while the other replica looks for work.
  hooks.behaviour = () => Bun.sleep(150).then((): Json => ({}));
  const urls = Array.from({ length: 12 }, () => hooks.newUrl());
  await Promise.all(
    urls.map(async (url, n) => {
      const [first, second] = n % 2 ? [a, b] : [b, a];
      const { id } = await new Requester(keyPrincipal(first, key)).send("go", {}, notifying(url));
      await reply(second, id, "progress", "half");
      await reply(first, id, "complete", "done");
      await hooks.hears(url, "COMPLETED");
    }),
  );
  await Promise.all([a.stop(), b.stop()]);
  for (const url of urls) expect(hooks.states(url)).toEqual(["SUBMITTED", "WORKING", "artifact", "COMPLETED"]);
});
