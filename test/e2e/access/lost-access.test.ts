// A block or lost trust reaches relayed chains, waiting sends, streams and tasks. A fault in a file withdraws nothing.
import { afterAll, describe, expect, test } from "bun:test";
import { cpSync, renameSync, rmSync, writeFileSync } from "node:fs";
import { agentAsHuman } from "../../../src/authority/human.ts";
import { generateKey } from "../../../src/identity/issue.ts";
import { publicPem } from "../../../src/identity/keys.ts";
import { cleanUp, eventually } from "../../support/binary.ts";
import { terms } from "../../support/chains.ts";
import { heard, Requester, workerSite } from "../../support/hosted.ts";
import {
  type Answered,
  answered,
  continuing,
  envelope,
  eventsOf,
  sendMessage,
  verdict,
} from "../../support/messages.ts";
import { dispatchOf, forward, nativeCredentials, obey, receive, withNative } from "../../support/native.ts";
import { type AgentCall, connect, Site } from "../../support/site.ts";
import { streaming } from "../../support/task-agent.ts";
import { logged } from "../../support/traffic.ts";

const DENIED = "403 ERR_ACCESS_DENIED";

afterAll(cleanUp);

/** Has each site pass one chain to the next, and the last but one present it to the last. */
function callAlong(first: Site, ...others: Site[]): Promise<Answered> {
  let [presenter, holder] = [first, first];
  let grant = first.issuer.mint(terms(first.id), agentAsHuman(first.id));
  for (const next of others) {
    grant = holder.issuer.delegate(grant, terms(next.id, "task_ref:relayed"), new Map());
    [presenter, holder] = [holder, next];
  }
  return answered(holder.a2a(sendMessage(), presenter.issuer.present(grant, `${holder.made.url}/a2a/v1`)));
}

async function trustByFolder(us: Site, peer: Site): Promise<void> {
  cpSync(peer.path("trust"), us.path("trust"), { recursive: true });
  await us.must("peer", "allow", peer.id);
}

describe("a block", () => {
  test("on a tenant stops the chains that it relayed, on arrival and when continued", async () => {
    const [us, a, relay, b] = await Promise.all([Site.init("us"), Site.init("a"), Site.init("relay"), Site.init("b")]);
    for (const site of [a, relay, b]) await us.add(site);
    const agent = (await us.start()).agent();
    expect([await callAlong(a, relay, us), await callAlong(a, relay, b, us)].map(verdict)).toEqual(["200", "200"]);
    await us.must("peer", "block", `tenant:${relay.made.tenant_id}`);
    expect(verdict(await callAlong(a, relay, b, us))).toBe(DENIED);
    expect(verdict(await us.dispatch(continuing(agent.calls[0] as AgentCall, "b")))).toBe(DENIED);
    expect(agent.calls).toHaveLength(2);
    expect(verdict(await callAlong(a, b, us))).toBe("200");
  });

  test("keeps a peer from filling the replay store, and its chains in the audit", async () => {
    const [us, honest, blocked] = await Promise.all([Site.init("us"), Site.init("honest"), Site.init("blocked")]);
    withNative(us).edit((config) => {
      config.access = undefined;
      config.replay_protection = { ...config.replay_protection, memory_max_entries: 1300 };
    });
    for (const site of [honest, blocked]) await us.add(site);
    await us.must("peer", "block", "blocked");
    const agent = (await us.start()).agent();
    for (let sent = 0; sent < 1301; sent++) expect(verdict(await blocked.call(us))).toBe(DENIED);
    expect(verdict(await receive(us, {}, nativeCredentials(blocked, us)))).toBe(DENIED);
    const named = { presenter_spiffe_id: blocked.id, root_token_id: expect.any(String), result: "failure" };
    expect(agent.calls).toEqual([]);
    expect(verdict(await honest.call(us))).toBe("200");
    await us.stop();
    // Past 600 in a minute its proofs are not recorded, and its refusals are soon summed up like a stranger's.
    const refused = us.audit().filter(({ result }) => result !== "success");
    const arrivals = refused.filter((event) => event.event_type === "receive");
    expect(arrivals).toEqual(Array(arrivals.length).fill(expect.objectContaining(named)));
    expect(arrivals.length).toBeGreaterThanOrEqual(600);
    expect(refused.reduce((total, { count = 0 }) => total + count, arrivals.length)).toBe(1302);
  });

  test("uses up the proof of a refused call, which then cannot pass when it is lifted", async () => {
    const [us, peer] = await Promise.all([Site.init("us"), Site.init("peer")]);
    await us.add(peer);
    await us.must("peer", "block", "peer");
    const agent = (await us.start()).agent();
    const captured = peer.credentials(us);
    expect(verdict(await answered(us.a2a(sendMessage(), captured)))).toBe(DENIED);
    await us.must("peer", "allow", "peer");
    expect([verdict(await answered(us.a2a(sendMessage(), captured))), agent.calls]).toEqual([
      "403 ERR_DPOP_REPLAY",
      [],
    ]);
    expect(verdict(await peer.call(us))).toBe("200");
  });

  test("stops a dispatch and a forward that are waiting out a 429", async () => {
    const [us, origin, busy] = await Promise.all([Site.init("us"), Site.init("origin"), Site.init("busy")]);
    withNative(busy).edit(({ access }) => Object.assign(access, { rate_limits: { per_caller: "1/4s" } }));
    await Promise.all([connect(us, busy), withNative(us).add(origin), busy.add(origin)]);
    await Promise.all([us.start(), busy.start()]);
    const [agent, busyAgent] = [us.agent(), busy.agent()];
    await origin.call(us);
    agent.behaviour = obey;
    await us.call(busy);

    const dispatched = us.dispatch(continuing(agent.calls[0] as AgentCall, "busy"));
    const forwarded = await receive(us, { decide: forward("busy") }, nativeCredentials(origin, us));
    const isLimited = (event: { event_type: string; failure_code?: string }): boolean =>
      event.event_type === "receive" && event.failure_code === "ERR_RATE_LIMITED";
    await eventually(() => busy.audit().filter(isLimited).length >= 2);
    await us.must("peer", "block", "origin");
    expect(verdict(await dispatched)).toBe("502 ERR_A2A_REMOTE_REJECTED");
    expect((await dispatchOf(us, forwarded)).failure_code).toBe("ERR_ACCESS_DENIED");
    expect(busyAgent.calls).toHaveLength(1);
  });

  test("covers a tenant from static_workloads, and warns where the tenant is unknown", async () => {
    const [us, id, tenant] = [await Site.init("us"), "spiffe://partner.example/orders", `tnt-${crypto.randomUUID()}`];
    expect((await us.cli("peer", "block", id)).stderr).toContain("its tenant is not known here");
    us.edit((config) => {
      config.workload_projection = { source: "static", static_workloads: { [id]: tenant } };
    });
    expect(await us.cli("peer", "block", id)).toEqual({ code: 0, stdout: expect.stringContaining(tenant), stderr: "" });
  });
});

describe("lost trust", () => {
  test("a root key replaced under its id ends the old key's streams, and its chains cannot be continued", async () => {
    const [us, peer, next] = await Promise.all([workerSite("us"), Site.init("peer"), Site.init("next")]);
    await Promise.all([trustByFolder(us, peer), us.add(next)]);
    await Promise.all([us.start(), next.start()]);
    const credentials = peer.credentials(us, { predicates: { task_ref: "stolen" } });
    const stream = eventsOf(await us.a2a(streaming(sendMessage()), credentials));
    await stream.next();
    const { token_id } = us.audit().find((event) => event.event_type === "receive");
    const authority = { mode: "continue", presenter_token_id: token_id };
    const passOn = async () => (await us.dispatch(envelope("next", { task_ref: "stolen", authority }))).code;
    expect(await passOn()).toBe("ERR_A2A_REMOTE_REJECTED");

    writeFileSync(us.path(`trust/${peer.made.tenant_id}.root-v1.pub.pem`), publicPem(generateKey("EdDSA")));
    expect(JSON.stringify(await Array.fromAsync(stream))).toContain("ERR_ACCESS_DENIED");
    expect(await passOn()).toBe("ERR_CONTINUATION_AUTHORITY_UNAVAILABLE");
  });

  test("cancels a removed peer's tasks without a whitelist, but none while a trust folder is out of reach", async () => {
    const [us, added, filed] = await Promise.all([workerSite("us"), Site.init("added"), Site.init("filed")]);
    us.edit(({ access }) => Object.assign(access, { discoverable: true }));
    await Promise.all([us.add(added), trustByFolder(us, filed)]);
    await us.start();
    const caller = Requester.as(filed, us);
    const [lost, kept] = [await Requester.as(added, us).open(), await caller.open()];
    const stream = eventsOf(await caller.call.open(streaming(sendMessage())));
    await stream.next();

    await logged(us, "cannot be listed", () => renameSync(us.path("trust"), us.path("away")));
    expect(JSON.stringify(await Array.fromAsync(stream))).toContain("ERR_UNKNOWN_TENANT_KEY");
    expect(verdict(await filed.call(us))).toBe("403 ERR_UNKNOWN_TENANT_KEY");
    await us.must("peer", "remove", "added");
    // The pass that cancels this task has judged the other's owner too.
    await heard(us, "a2a.task.canceled", ({ taskId }) => taskId === lost.id);
    renameSync(us.path("away"), us.path("trust"));
    expect(await eventually(() => caller.task(kept.id))).toEqual(kept);

    rmSync(us.path(`trust/${new URL(filed.id).host}.ca.pem`));
    await heard(us, "a2a.task.canceled", ({ taskId }) => taskId === kept.id);
  });
});

test("a lost policy stops commands and starts until the operator gives it up, also at a replica", async () => {
  const [us, replica] = await Promise.all([Site.init("us"), Site.init("replica")]);
  await us.must("suspend");
  await replica.start();
  renameSync(us.path("state/policy.json"), replica.path("state/policy.json"));
  await eventually(() => replica.audit().some((event) => event.change === "sidecar.suspended"));
  await replica.stop();
  rmSync(replica.path("state/policy.json"));

  for (const site of [us, replica]) {
    await expect(site.start()).rejects.toThrow("policy.json is gone");
    expect(await site.cli("resume")).toMatchObject({ code: 1, stderr: expect.stringContaining("--new-state") });
  }
  await us.start({ args: ["--new-state"] });
});
