// One token connects two strangers on both sides or on neither, once.
import { afterAll, beforeAll, describe, expect, test } from "bun:test";
import { existsSync, readFileSync, writeFileSync } from "node:fs";
import { cleanUp, cli, eventually, type Ran } from "../../support/binary.ts";
import { heard, workerSite } from "../../support/hosted.ts";
import { answered, eventsOf, type Json, sendMessage, verdict } from "../../support/messages.ts";
import { post, Site } from "../../support/site.ts";
import { standIn } from "../../support/stand-in.ts";
import { streaming } from "../../support/task-agent.ts";

let host: Site;

async function invite(site: Site, ...flags: string[]): Promise<{ id: string; token: string; expires_at: string }> {
  return JSON.parse(await site.must("invite", "create", "--json", ...flags));
}

function accept(site: Site, token: string): Promise<Ran> {
  return site.cli("invite", "accept", token);
}

function policyOf(site: Site): Json {
  const file = site.path("state/policy.json");
  return existsSync(file) ? JSON.parse(readFileSync(file, "utf8")) : { peers: [], rules: [] };
}

/** Whether a site has both trust and rules for another. Having only one of them fails the test. */
function knows(site: Site, other: Site): boolean {
  const { peers, rules } = policyOf(site);
  const isPeer = peers.some(({ peer }: Json) => peer.spiffe_id === other.id);
  expect(rules.some(({ peer, action }: Json) => peer === other.id && action === "allow")).toBe(isPeer);
  return isPeer;
}

async function expectRefused(guest: Site, token: string, words: string, inviter: Site = host): Promise<void> {
  expect(await accept(guest, token)).toEqual({ code: 1, stdout: "", stderr: expect.stringContaining(words) });
  expect([knows(inviter, guest), knows(guest, inviter)]).toEqual([false, false]);
}

async function statusOf(site: Site, id: string): Promise<string> {
  return JSON.parse(await site.must("invite", "list", "--json")).invitations.find((one: Json) => one.id === id).status;
}

function contentOf(token: string): Json {
  return JSON.parse(Buffer.from(token.slice("aaci1_".length), "base64url").toString());
}

beforeAll(async () => {
  host = await (await workerSite("host")).start();
});
afterAll(cleanUp);

test("two strangers exchange verified messages both ways with no restart, and one block ends an open stream", async () => {
  const guest = await (await Site.init("guest")).start();
  const agent = guest.agent();
  expect((await guest.call(host)).status).toBe(403);
  const token = await host.must("invite", "create", "--name", "guest");
  expect((await cli(["invite", "accept", "-config", guest.made.config], { stdin: `${token}\n` })).code).toBe(0);

  expect(await host.must("send", "guest", "hello")).toBe("ok");
  expect(agent.calls.map(({ context }) => context.caller)).toEqual([host.id]);
  const stream = eventsOf(await guest.mirror("host", streaming(sendMessage())));
  const { id } = (await stream.next()).value.result.task;
  expect((await heard(host, "a2a.task.created", ({ taskId }) => taskId === id)).caller).toBe(guest.id);

  await host.must("peer", "block", "guest");
  expect(JSON.stringify(await Array.fromAsync(stream))).toContain("ERR_ACCESS_DENIED");
  expect(host.audit()).toContainEqual(
    expect.objectContaining({ event_type: "invitation", step: "accept", subject: guest.id }),
  );
  for (const kept of ["state/policy.json", "state/audit.jsonl"])
    expect(readFileSync(host.path(kept), "utf8") + host.log).not.toContain(contentOf(token).secret);
});

describe("a token", () => {
  test("lasts seven days, and of several acceptances at once one wins", async () => {
    const guests = await Promise.all(["one", "two", "three"].map((name) => Site.init(name)));
    const { id, token, expires_at } = await invite(host);
    expect(Math.round((Date.parse(expires_at) - Date.now()) / 86_400_000)).toBe(7);
    const won = (await Promise.all(guests.map((guest) => accept(guest, token)))).map(({ code }) => code === 0);
    expect(won.filter(Boolean)).toHaveLength(1);
    expect([guests.map((guest) => knows(host, guest)), guests.map((guest) => knows(guest, host))]).toEqual([won, won]);
    expect(await statusOf(host, id)).toBe("accepted");
    expect((await accept(guests[won.indexOf(true)] as Site, token)).stderr).toContain("already been accepted");
    expect((await host.cli("invite", "revoke", id)).stderr).toContain("peer remove");
  });

  test("is useless once it is revoked, expired or cut short, and so is a guess", async () => {
    const guest = await Site.init("late");
    const [expired, revoked] = [await invite(host, "--expires", "1s"), await invite(host)];
    await expectRefused(guest, revoked.token.slice(0, -20), "not a whole invitation token");
    await host.must("invite", "revoke", revoked.id);
    await eventually(async () => (await statusOf(host, expired.id)) === "expired");
    expect(await statusOf(host, revoked.id)).toBe("revoked");
    for (const { token } of [expired, revoked]) await expectRefused(guest, token, "ERR_INVITATION_INVALID");
    const guessed = host.fetch("/v1/invitations", post({}, { authorization: `Bearer ${"A".repeat(43)}` }));
    expect(verdict(await answered(guessed))).toBe("403 ERR_INVITATION_INVALID");
  });

  test("is not enough with another agent's public peer file", async () => {
    const [victim, { token }] = [await Site.init("victim"), await invite(host)];
    const peer_file = JSON.parse(await victim.must("peer", "export"));
    const body = { step: "accept", peer_file, proof: peer_file.signature };
    const refused = host.fetch("/v1/invitations", post(body, { authorization: `Bearer ${contentOf(token).secret}` }));
    expect([verdict(await answered(refused)), knows(host, victim)]).toEqual(["400 ERR_INVALID_REQUEST", false]);
    expect((await accept(host, token)).stderr).toContain("its own invitation");
  });

  test("is read from the message that --email prints, after a mail program has wrapped and quoted it", async () => {
    const { stdout: message, stderr } = await host.cli("invite", "create", "--email", "ada@partner.example");
    expect(stderr).not.toContain("aaci1_");
    expect(message).toStartWith("To: ada@partner.example\nSubject: ");
    const guest = await Site.init("mailed");
    const stdin = `\ufeff${message.replace(/.{1,72}/g, "> $&\r\n")}`;
    expect(
      (await cli(["invite", "accept", "-", "--name", "them", "-config", guest.made.config], { stdin })).stdout,
    ).toBe(`Added them: ${host.id}\n`);
    expect(await host.must("invite", "list")).toMatch(/accepted .* ada@partner\.example +mailed-[0-9a-f]{12}$/m);
  });

  test("is sent to no server but the one that it pins", async () => {
    const [inviter, guest] = await Promise.all([Site.init("away"), Site.init("guest")]);
    const { token } = await invite(inviter);
    const impostor = await Site.init("away", "--url", inviter.made.url);
    let requests = 0;
    await standIn(impostor, "sidecar", (_, response) => response.end(String(++requests)));
    await expectRefused(guest, token, "did not answer", inviter);
    expect(requests).toBe(0);
  });
});

describe("an invitee", () => {
  test("must be the one that --to names", async () => {
    const [named, other] = await Promise.all([Site.init("named"), Site.init("other")]);
    const { token } = await invite(host, "--to", named.id);
    await expectRefused(other, token, "ERR_INVITATION_INVALID");
    expect((await accept(named, token)).code).toBe(0);
  });

  test("may choose its trust domain only by --to, and never one that is trusted already", async () => {
    const [bank, impostor] = (await Promise.all(
      ["bank", "impostor"].map((name) => Site.init(name, "--trust-domain", "bank.example")),
    )) as [Site, Site];
    await expectRefused(bank, (await invite(host)).token, "--to");
    expect((await accept(bank, (await invite(host, "--to", "bank.example")).token)).code).toBe(0);
    await expectRefused(impostor, (await invite(host, "--to", "bank.example")).token, "by other keys");
    expect((await impostor.call(host)).status).toBe(403);
  });

  test("cannot take a peer's name, and its CA verifies no other destination", async () => {
    const first = await Site.init("twin");
    const second = await Site.init("twin", "--url", first.made.url);
    await accept(first, (await invite(host, "--name", "twin")).token);
    await accept(second, (await invite(host)).token);
    const agent = second.agent();
    await second.start();
    expect((await host.cli("send", "twin", "hello")).stderr).toContain("ERR_A2A_DISPATCH_FAILED");
    expect([
      await host.must("send", `twin-${new URL(second.id).host.slice(0, 12)}`, "hello"),
      agent.calls.length,
    ]).toEqual(["ok", 1]);
  });

  test("is refused while it is blocked", async () => {
    const guest = await Site.init("unwanted");
    await host.must("peer", "block", guest.id);
    await expectRefused(guest, (await invite(host)).token, "ERR_ACCESS_DENIED");
  });

  test("that the inviter has added already completes the other half", async () => {
    const guest = await Site.init("known");
    await host.add(guest);
    expect((await accept(guest, (await invite(host)).token)).code).toBe(0);
    expect([
      knows(guest, host),
      policyOf(host).peers.filter(({ name }: Json) => name.startsWith("known")).length,
    ]).toEqual([true, 1]);
  });

  test("that cannot store its own half takes the inviter's back, and can accept within the hour", async () => {
    const [guest, { id, token }] = [await Site.init("stuck"), await invite(host)];
    await guest.must("resume");
    writeFileSync(guest.path("state/policy.lock"), "This is not a lock file. ".repeat(100));
    await expectRefused(guest, token, "not a database");
    expect(await statusOf(host, id)).toBe("pending");
    const { expires_at } = policyOf(host).invitations.find((one: Json) => one.id === id);
    expect(Date.parse(expires_at)).toBeLessThanOrEqual(Date.now() + 3_600_000);
    writeFileSync(guest.path("state/policy.lock"), "");
    expect((await accept(guest, token)).code).toBe(0);
  });
});

test("a bundle cannot bring a second organization", async () => {
  const [sales, guest] = await Promise.all([Site.init("sales", "--trust-domain", "sales.example"), Site.init("guest")]);
  const billing = await Site.init("billing", "--tenant-of", sales.folder);
  const { token } = await invite(sales, "--with", billing.folder);
  billing.edit(({ tenant }) => Object.assign(tenant, { id: `tnt-${crypto.randomUUID()}` }));
  await Promise.all([sales.start(), billing.start()]);
  await expectRefused(guest, token, "several organizations", sales);
});

test("a bundle opens all of a tenant's agents or none, and is revoked as a whole", async () => {
  const [sales, guest] = await Promise.all([Site.init("sales"), Site.init("guest")]);
  const billing = await Site.init("billing", "--tenant-of", sales.folder);
  const [{ token }, revoked] = [
    await invite(sales, "--with", billing.folder),
    await invite(sales, "--with", billing.folder),
  ];
  await sales.must("invite", "revoke", revoked.id);
  expect(await statusOf(billing, revoked.id)).toBe("revoked");
  expect((await sales.cli("invite", "create", "--with", guest.folder)).stderr).toContain("another tenant");

  await sales.start();
  await expectRefused(guest, token, "did not answer", sales);
  await Promise.all([billing.start(), guest.start()]);
  expect((await accept(guest, token)).code).toBe(0);
  for (const site of [sales, billing]) {
    site.agent();
    expect(await guest.must("send", site.name, "hello")).toBe("ok");
  }
});

test("invitations are limited per addressee, per hour, per day and in lifetime", async () => {
  const site = await Site.init("busy");
  const refusal = async (...flags: string[]): Promise<string> => (await site.cli("invite", "create", ...flags)).stderr;
  for (const _ of [1, 2, 3]) await invite(site, "--email", "ada@partner.example");
  expect(await refusal("--email", "Ada@Partner.example")).toContain("3 open invitations");
  expect(await refusal("--expires", "31d")).toContain("at most 30d");

  const policy = policyOf(site);
  const haveMade = (count: number, hoursAgo: number): void => {
    const made = { ...policy.invitations[0], created_at: new Date(Date.now() - hoursAgo * 3_600_000).toISOString() };
    writeFileSync(site.path("state/policy.json"), JSON.stringify({ ...policy, invitations: Array(count).fill(made) }));
  };
  for (const [count, hoursAgo] of [
    [20, 0],
    [100, 2],
  ] as const) {
    haveMade(count - 1, hoursAgo);
    await invite(site);
    expect(await refusal()).toContain("20 invitations an hour and 100 a day");
  }
});
