// Each end decides its own half of a call, and withdrawing access reaches what is already under way.
import { afterAll, beforeAll, describe, expect, test } from "bun:test";
import { readFileSync, writeFileSync } from "node:fs";
import { cleanUp, eventually } from "../../support/binary.ts";
import { AT_ONCE, eventsAt, heard, Requester, workerSite } from "../../support/hosted.ts";
import { answered, envelope, eventsOf, type Json, sendMessage, verdict } from "../../support/messages.ts";
import { connect, type Site } from "../../support/site.ts";
import { streaming } from "../../support/task-agent.ts";

const DENIED = "403 ERR_ACCESS_DENIED";
let alice: Site;
let amy: Site;
let bob: Site;

async function outcome(from: Site, to: Site): Promise<string> {
  return verdict(await from.call(to, sendMessage("hello", {}, AT_ONCE)));
}

/** What `peer list` says of a peer, as "inbound, outbound", each a verdict and its step. */
async function listed(site: Site, name: string): Promise<string> {
  const { inbound, outbound } = JSON.parse(await site.must("peer", "list", "--json")).peers.find(
    (peer: Json) => peer.name === name,
  );
  return [inbound, outbound].map(({ allowed, step }) => `${allowed ? "yes" : "no"} ${step}`).join(", ");
}

function audited(site: Site, change: string, since: number): Promise<Json> {
  return eventually(() =>
    site
      .audit()
      .slice(since)
      .find((event) => event.change === change),
  );
}

beforeAll(async () => {
  [alice, bob] = await Promise.all([workerSite("alice"), workerSite("bob")]);
  amy = await workerSite("amy", "--tenant-of", alice.folder);
  await Promise.all([connect(alice, bob), amy.add(bob)]);
  await Promise.all([alice.start(), bob.start()]);
});
afterAll(cleanUp);

describe("the five steps", () => {
  test("adding a peer allows that agent, and not the rest of its organization", async () => {
    expect(readFileSync(bob.made.config, "utf8")).toContain("filter_mode: whitelist");
    expect([await outcome(alice, bob), await outcome(amy, bob)]).toEqual(["200", DENIED]);
    expect(await bob.must("peer", "list")).toMatch(
      /^alice +allowed \(step 5: allow rule\) +allowed \(step 5: allow rule\) +spiffe:/m,
    );
  });

  test("our own organization needs no rule, and a block on one of it covers that agent alone", async () => {
    expect(await outcome(amy, alice)).toBe("200");
    expect(JSON.parse(await alice.must("peer", "block", amy.id, "--json")).blocked).toEqual([amy.id]);
    expect(await outcome(amy, alice)).toBe(DENIED);
  });

  test.each<[string, (id: string) => Json, string]>([
    ["discoverable", () => ({ discoverable: true }), "200"],
    ["blacklist", () => ({ filter_mode: "blacklist" }), "200"],
    ["a pattern", (id) => ({ rules: [{ peer: id.replace(/[^/]+$/, "*"), action: "allow" }] }), "200"],
    ["an outbound rule", (peer) => ({ rules: [{ peer, action: "allow", direction: "outbound" }] }), DENIED],
    ["a block while discoverable", (peer) => ({ discoverable: true, rules: [{ peer, action: "block" }] }), DENIED],
  ])("%s in the access block decides for an agent that was never added", async (_, access, expected) => {
    const site = (await workerSite("carol")).edit((config) => Object.assign(config, { access: access(amy.id) }));
    await site.add(alice);
    expect(await outcome(amy, await site.start())).toBe(expected);
    await site.stop();
  });

  test("a public destination needs allow_public_egress", async () => {
    const site = await workerSite("carol");
    const shop = { url: `${bob.made.url}/a2a/v1`, audience_pattern: bob.id, valid_for: "1h", public: true };
    site.edit((config) => Object.assign(config, { destinations: { shop } }));
    expect(await listed(site, "shop")).toBe("no 5, no 5");
    site.edit((config) => Object.assign(config.access, { allow_public_egress: true }));
    expect(await listed(site, "shop")).toBe("no 5, yes 4");
  });
});

describe("a refusal names its side and no rule", () => {
  test("the requester's stops dispatch and the mirror, and hides the peer from the agent", async () => {
    const before = await eventsAt(bob);
    await alice.must("peer", "block", "bob", "--direction", "outbound");
    for (const refused of [await alice.dispatch(envelope("bob")), await answered(alice.mirror("bob", sendMessage()))])
      expect([verdict(refused), refused.json.error.detail]).toEqual([DENIED, "requester"]);
    expect(await alice.client.peers()).toEqual([]);
    expect([await listed(alice, "bob"), await outcome(bob, alice)]).toEqual(["yes 5, no 2", "200"]);
    expect(await eventsAt(bob)).toEqual(before);
    await alice.must("peer", "allow", "bob");
  });

  test("the worker's reads the same for a block, a suspension and a missing rule", async () => {
    const taskCount = async (): Promise<number> => JSON.parse(await bob.must("task", "list", "--all", "--json")).total;
    const before = await taskCount();
    const refusal = async (from: Site): Promise<Json> => ({ ...(await from.call(bob)).json.error, request_id: "" });
    const unlisted = await refusal(amy);
    expect(unlisted).toMatchObject({ code: "ERR_ACCESS_DENIED", detail: "worker" });
    await bob.must("suspend");
    expect([await refusal(alice), await listed(bob, "alice")]).toEqual([unlisted, "no 1, no 1"]);
    await bob.must("resume");
    await bob.must("peer", "block", "alice");
    expect(await refusal(alice)).toEqual(unlisted);
    expect((await alice.dispatch(envelope("bob"))).json.error.detail).toContain("ERR_ACCESS_DENIED (worker)");
    expect([before > 0, await taskCount()]).toEqual([true, before]);
    await bob.must("peer", "allow", "alice");
  });
});

describe("withdrawing access", () => {
  test.each([
    [["peer", "block", "alice"], "rule.block", ["peer", "allow", "alice"], "rule.allow"],
    [["suspend"], "sidecar.suspended", ["resume"], "sidecar.resumed"],
  ])("%p ends waits and streams, cancels open tasks, and is audited", async (withdraw, change, restore, restored) => {
    const [caller, since, text] = [Requester.as(alice, bob), bob.audit().length, `waiting for ${change}`];
    const wait = caller.call(sendMessage(text));
    const stream = eventsOf(await caller.call.open(streaming(sendMessage())));
    const ids = [
      (await stream.next()).value.result.task.id,
      (await heard(bob, "a2a.task.created", ({ parts }) => parts[0].text === text)).taskId,
    ];
    await bob.must(...withdraw);
    expect(verdict(await wait)).toBe(DENIED);
    expect(await Array.fromAsync(stream)).toEqual([expect.objectContaining({ error: expect.anything() })]);
    await audited(bob, change, since);
    expect(await audited(bob, "tasks.canceled", since)).toMatchObject({
      subject: alice.id,
      task_ids: expect.arrayContaining(ids),
    });
    expect((await heard(bob, "a2a.task.canceled", ({ taskId }) => taskId === ids[0])).reason).toBe("access_withdrawn");

    await bob.must(...restore);
    await audited(bob, restored, since);
    for (const id of ids) expect((await caller.task(id)).status.state).toBe("TASK_STATE_CANCELED");
  });

  test("an outbound block ends our own agent's stream", async () => {
    const stream = eventsOf(await alice.mirror("bob", streaming(sendMessage())));
    await stream.next();
    await alice.must("peer", "block", "bob", "--direction", "outbound");
    expect(JSON.stringify(await Array.fromAsync(stream))).toContain("ERR_ACCESS_DENIED");
    await alice.must("peer", "allow", "bob");
  });

  test("blocking a key leaves other callers' tasks alone", async () => {
    const [blocked, other] = [await Requester.withKey(bob, "blocked"), await Requester.withKey(bob, "other")];
    const [lost, kept] = [await blocked.open(), await other.open()];
    await bob.must("peer", "block", "key:blocked");
    await heard(bob, "a2a.task.canceled", ({ taskId }) => taskId === lost.id);
    expect(verdict(await blocked.call(sendMessage()))).toBe(DENIED);
    expect(await other.task(kept.id)).toEqual(kept);
  });

  test("a block covers the peer's organization unless it is given --agent", async () => {
    await bob.must("peer", "allow", amy.id);
    await bob.must("peer", "block", "alice", "--agent");
    expect([await outcome(alice, bob), await outcome(amy, bob)]).toEqual([DENIED, "200"]);
    expect(await bob.must("peer", "block", amy.id)).toContain("tenant:");
    expect((await bob.cli("peer", "allow", "alice", "--agent")).stderr).toContain("still refused (blocked)");
    expect(await outcome(alice, bob)).toBe(DENIED);
    expect(await bob.must("peer", "allow", "alice")).toContain("No longer blocked: spiffe://");
    expect([await outcome(alice, bob), await outcome(amy, bob)]).toEqual(["200", DENIED]);
  });

  test("a block made while the sidecar is down and its configuration broken is enforced and audited at the start", async () => {
    const { id } = await Requester.as(alice, bob).open();
    await bob.stop();
    const [since, config] = [bob.audit().length, readFileSync(bob.made.config)];
    bob.edit(({ a2a }) => Object.assign(a2a, { profile: "mistyped" }));
    await bob.must("peer", "block", "alice");
    writeFileSync(bob.made.config, config);
    await bob.start();
    expect((await audited(bob, "tasks.canceled", since)).task_ids).toContain(id);
    await audited(bob, "rule.block", since);
    await bob.must("peer", "allow", "alice");
  });

  test("a policy that cannot be read refuses calls and cancels nothing", async () => {
    const [caller, file] = [Requester.as(alice, bob), bob.path("state/policy.json")];
    const [task, policy] = [await caller.open(), readFileSync(file)];
    writeFileSync(file, "{");
    await eventually(async () => (await outcome(alice, bob)) === "503 ERR_POLICY_UNAVAILABLE");
    writeFileSync(file, policy);
    expect(await caller.reaches(task.id, "SUBMITTED")).toEqual(task);
  });
});

test.each([
  [["peer", "block", "nobody"], 1, "no such peer"],
  [["peer", "block", "alice", "--direction", "up"], 2, "--direction takes"],
  [["peer", "block", "destination:alice"], 1, "only our calls to it"],
  [["peer", "block", "key:other", "--direction", "outbound"], 1, "would stop nothing"],
  [["key", "create", "theirs", "--org", "Partner"], 1, "--owner"],
  [["key", "create", "theirs", "--org", "Partner", "--owner", "nobody"], 2, "email address"],
])("%p is refused and changes nothing", async (command, code, words) => {
  const before = readFileSync(bob.path("state/policy.json"), "utf8");
  expect(await bob.cli(...command)).toEqual({ code, stdout: "", stderr: expect.stringContaining(words) });
  expect(readFileSync(bob.path("state/policy.json"), "utf8")).toBe(before);
});

test("another organization's key works once it has an owner, who is on record", async () => {
  await (await Requester.withKey(bob, "theirs", "--org", "Partner", "--owner", "ada@partner.example")).open();
  expect(await bob.must("key", "list")).toContain("ada@partner.example");
});
