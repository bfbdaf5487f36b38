// Adding a peer allows only the calls that were asked for, and removing it ends its calls, whatever the other settings are.
import { afterAll, beforeAll, describe, expect, test } from "bun:test";
import { writeFileSync } from "node:fs";
import { AddedAgent } from "../support/added-agent.ts";
import { cleanUp, type Ran } from "../support/binary.ts";
import { type Json, verdict } from "../support/messages.ts";
import { type MockAgent, Site } from "../support/site.ts";

const DENIED = "403 ERR_ACCESS_DENIED";
let supplier: Site;
let colleague: Site;

async function add(site: Site, peer: Site, ...flags: string[]): Promise<Ran> {
  writeFileSync(site.path("given.json"), await peer.must("peer", "export"));
  return site.cli("peer", "add", site.path("given.json"), ...flags);
}

/** The directions that `peer list` shows as allowed. */
async function listed(site: Site, name: string, ...flags: string[]): Promise<string[]> {
  const peer = JSON.parse(await site.must("peer", "list", "--json", ...flags)).peers.find(
    (one: Json) => one.name === name,
  );
  return ["outbound", "inbound"].filter((direction) => peer[direction].allowed);
}

async function running(name: string, edit: (config: Json) => unknown = () => {}): Promise<[Site, MockAgent]> {
  const site = (await Site.init(name)).edit(edit);
  const agent = site.agent();
  return [await site.start(), agent];
}

beforeAll(async () => {
  [supplier] = await running("supplier");
  colleague = await Site.init("colleague", "--tenant-of", supplier.folder);
});
afterAll(cleanUp);

test.each<[string, (config: Json) => unknown]>([
  ["init's settings", () => {}],
  ["a blacklist", ({ access }) => (access.filter_mode = "blacklist")],
  ["discoverable", ({ access }) => (access.discoverable = true)],
  ["no access block", (config) => delete config.access],
])("with %s, neither a supplier that we add nor its other agents can call us", async (settings, edit) => {
  const [us, agent] = await running(`us-${settings.replace(/\W/g, "")}`, edit);
  const { stderr } = await add(us, supplier);
  expect(stderr).toContain("Allowed: outbound calls, from us to supplier.\nNot allowed: inbound calls");
  await add(supplier, us, "--direction", "inbound");
  expect(await us.must("send", "supplier", "hello")).toBe("ok");
  expect([verdict(await supplier.call(us)), verdict(await colleague.call(us))]).toEqual([DENIED, DENIED]);
  expect((await supplier.cli("send", us.name, "hello")).stderr).toContain("ERR_ACCESS_DENIED");
  expect(agent.calls).toEqual([]);

  const [, advice = ""] = /`aac-sidecar (peer allow .*)`/.exec(stderr) ?? [];
  await us.must(...advice.split(" "));
  expect(verdict(await supplier.call(us))).toBe("200");
});

test("a newer file keeps the directions, and with --direction it sets them, but lifts no block", async () => {
  const us = (await Site.init("us")).edit(({ access }) => (access.filter_mode = "blacklist"));
  const update = async (...flags: string[]): Promise<string[]> =>
    JSON.parse((await add(us, supplier, "--name", "supplier", "--replace", "--json", ...flags)).stdout).allowed;
  expect(await update("--direction", "inbound")).toEqual(["inbound"]);
  expect(await update()).toEqual(["inbound"]);
  expect(await update("--direction", "none")).toEqual([]);
  expect(await update("--direction", "both")).toEqual(["outbound", "inbound"]);
  await us.must("peer", "block", "supplier", "--agent", "--direction", "inbound");
  expect(await update("--direction", "both")).toEqual(["outbound"]);
  expect(await add(us, supplier, "--direction", "in")).toMatchObject({
    code: 2,
    stderr: expect.stringContaining("none"),
  });
  const external = await us.cli("peer", "add", `${supplier.made.url}/`, "--direction", "both");
  expect(external).toMatchObject({ code: 2, stderr: expect.stringContaining("key create") });
});

test("each agent of a site has its own directions", async () => {
  const us = (await Site.init("first")).edit(({ access }) => (access.filter_mode = "blacklist"));
  for (const name of ["a", "b"]) await AddedAgent.to(us, name);
  const update = ["--name", "supplier", "--replace"];
  await add(us, supplier, "--for", "a", "--direction", "inbound");
  expect((await add(us, supplier, ...update, "--direction", "both")).stderr).toContain("--for");
  expect((await add(us, supplier, ...update, "--for", "a,b")).stderr).toContain("outbound calls, from b to supplier.");
  await us.must("peer", "allow", "supplier", "--for", "first", "--direction", "outbound");
  const directions = await Promise.all(["first", "a", "b"].map((name) => listed(us, "supplier", "--as", name)));
  expect(directions).toEqual([["outbound"], ["inbound"], ["outbound"]]);
});

test("doctor takes a closed direction as meant, and says how the other side opens one", async () => {
  const [us] = await running("checked");
  await Promise.all([add(us, supplier), add(supplier, us)]);
  const { stdout } = await us.cli("doctor");
  expect(stdout).toMatch(/ok .*added without inbound calls/);
  expect(stdout).toContain(`peer allow ${us.id} --direction inbound`);
});

describe("an invitation", () => {
  test("opens the directions that each side chose, and widens a known peer's", async () => {
    const guest = await Site.init("guest");
    const token = await supplier.must("invite", "create", "--name", "guest", "--direction", "outbound");
    const { stderr } = await guest.cli("invite", "accept", token, "--direction", "inbound");
    expect(stderr).toContain("does not allow calls from us");
    expect([await listed(supplier, "guest"), await listed(guest, "supplier")]).toEqual([["outbound"], ["inbound"]]);
    expect(verdict(await guest.call(supplier))).toBe(DENIED);

    const second = await supplier.must("invite", "create");
    // The guest cannot store its half, so it withdraws, and gets back no more and no less than it had.
    writeFileSync(guest.path("state/policy.lock"), "This is not a lock file. ".repeat(100));
    expect((await guest.cli("invite", "accept", second)).code).toBe(1);
    expect(await listed(supplier, "guest")).toEqual(["outbound"]);
    writeFileSync(guest.path("state/policy.lock"), "");
    await guest.must("invite", "accept", second);
    expect([verdict(await guest.call(supplier)), await listed(guest, "supplier")]).toEqual([
      "200",
      ["outbound", "inbound"],
    ]);
  });

  test("gives no invitee a name of its own choice, and keeps a reserved name for its own invitee", async () => {
    const [impostor, bank] = await Promise.all([Site.init("bank"), Site.init("real")]);
    await impostor.must("invite", "accept", await supplier.must("invite", "create"));
    expect((await supplier.cli("send", "bank", "hello")).stderr).toContain("ERR_DESTINATION_NOT_FOUND");
    expect(await listed(supplier, `bank-${new URL(impostor.id).host.slice(0, 12)}`)).toEqual(["outbound", "inbound"]);

    const token = await supplier.must("invite", "create", "--name", "bank");
    for (const { stderr } of [
      await supplier.cli("invite", "create", "--name", "bank"),
      await add(supplier, bank, "--name", "bank", "--replace"),
      await supplier.cli("agent", "add", "bank"),
    ])
      expect(stderr).toContain("reserved");
    expect(await bank.must("invite", "accept", token)).toContain("Added supplier");
    expect(await supplier.must("peer", "list")).toMatch(new RegExp(`^bank .*${bank.id}$`, "m"));
    expect((await supplier.cli("invite", "create", "--name", "bank")).stderr).toContain("already a peer");

    const { id } = JSON.parse(await supplier.must("invite", "create", "--name", "brief", "--json"));
    await supplier.must("invite", "revoke", id);
    expect((await supplier.cli("invite", "create", "--name", "brief")).code).toBe(0);
  });
});

describe("a removed peer cannot call", () => {
  test("if it is of our own tenant, until it is added again for inbound calls", async () => {
    expect((await add(supplier, colleague)).stderr).toContain("allowed all the same (same organization)");
    expect(verdict(await colleague.call(supplier))).toBe("200");
    await supplier.must("suspend");
    expect((await supplier.cli("peer", "remove", "colleague")).stderr).toContain("now blocked");
    await supplier.must("resume");
    expect(verdict(await colleague.call(supplier))).toBe(DENIED);
    await add(supplier, colleague);
    expect(verdict(await colleague.call(supplier))).toBe(DENIED);
    await add(supplier, colleague, "--name", "colleague", "--replace", "--direction", "both");
    expect(verdict(await colleague.call(supplier))).toBe("200");
    await add(supplier, await Site.init("successor"), "--name", "colleague", "--replace");
    expect(verdict(await colleague.call(supplier))).toBe(DENIED);
  });

  test("if another peer keeps its CA trusted, and no block is made where none is needed", async () => {
    const [us, agent] = await running("open", (config) => delete config.access);
    for (const peer of [supplier, colleague]) await us.add(peer);
    expect(JSON.parse(await us.must("peer", "remove", "colleague", "--json")).blocked).toBe(colleague.id);
    expect([verdict(await colleague.call(us)), agent.calls.length]).toEqual([DENIED, 0]);
    expect(verdict(await supplier.call(us))).toBe("200");
    expect(JSON.parse(await us.must("peer", "remove", "supplier", "--json"))).toEqual({ removed: "supplier" });
  });
});
