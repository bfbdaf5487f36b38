import { afterAll, beforeAll, expect, test } from "bun:test";
import { readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { type EvidenceRecord, VERDICT_TYPE, writeEvidence } from "../../../src/authority/evidence.ts";
import { reportEvidence } from "../../../src/cli/inspect/evidence-report.ts";
import { trustOfPeerFiles } from "../../../src/cli/inspect/peer-trust.ts";
import { identityOf } from "../../../src/config/derive.ts";
import { readConfig } from "../../../src/config/load.ts";
import { decodeSegment, JwsSigner } from "../../../src/identity/jws.ts";
import { cleanUp, cli, eventually, type Ran, tempFolder } from "../../support/binary.ts";
import { heard, Requester, reply, workerSite } from "../../support/hosted.ts";
import { agentMessage, type Json, resultFor, verdict } from "../../support/messages.ts";
import { OpenIdProvider } from "../../support/oidc.ts";
import { connect, type MockAgent, Site } from "../../support/site.ts";
import { keyPrincipal } from "../../support/task-agent.ts";

const folder = tempFolder();
const YES = { data: { approve: true } };
let acme: OpenIdProvider;
/** Ada calls the desk with her own token, Mia approves, and the desk orders from the shop. */
let desk: Site;
let shop: Site;
let agent: MockAgent;
let tokens: Record<"ada" | "mia", string>;
let taskId: string;
let files: Record<"desk" | "shop", string>;

const person = (name: "ada" | "mia"): Requester => new Requester(keyPrincipal(desk, tokens[name]));
const recordsOf = (text: string): Json[] => JSON.parse(text).records;
const peerFile = (site: Site): string => join(folder, `${site.name}.peer.json`);

function saved(name: string, text: string): string {
  writeFileSync(join(folder, name), text);
  return join(folder, name);
}

function inspect(texts: string[], ...flags: string[]): Promise<Ran> {
  const paths = texts.map((text, index) => saved(`${index}.json`, text));
  return cli(["inspect", ...paths, "--peer", peerFile(desk), "--peer", peerFile(shop), ...flags]);
}

/** What a dishonest operator can do: change its own records, and sign the file again. */
function signedAgain(site: Site, text: string, change: (records: Json[]) => unknown): string {
  const records = recordsOf(text);
  change(records);
  return writeEvidence(
    "t",
    records as EvidenceRecord[],
    identityOf(readConfig(site.made.config)),
    Math.floor(Date.now() / 1000),
  );
}

beforeAll(async () => {
  [acme, desk, shop] = await Promise.all([OpenIdProvider.start(), workerSite("desk"), Site.init("shop")]);
  desk.edit((config) => {
    config.identity_providers = [acme.settings()];
    config.classes_of_action.buying = { valid_for: "1h", predicates: { amount_max: 500 } };
  });
  shop.edit((config) => Object.assign(config, { identity_providers: [acme.settings()] }));
  await connect(desk, shop);
  await desk.must("peer", "allow", "idp:acme/*", "--class", "buying");
  for (const site of [desk, shop]) writeFileSync(peerFile(site), await site.must("peer", "export"));
  agent = shop.agent(({ json }) =>
    resultFor(json, { message: agentMessage("Sold.", { metadata: { "aac/spent": "420" } }) }),
  );
  const [ada, mia] = await Promise.all([acme.person("ada"), acme.person("mia"), desk.start(), shop.start()]);
  tokens = { ada, mia };

  taskId = (await person("ada").open("A secret gadget")).id;
  const { context } = await heard(desk, "a2a.task.created", () => true);
  await reply(desk, taskId, "ask_caller", "Spend 450?", { approval: true, deciders: ["idp:acme/*"] });
  await person("mia").answer(taskId, YES);
  await desk.client.send("shop", "One gadget", {
    continue: context,
    predicates: { amount_max: 450 },
    taskRef: "order-1",
  });
  await reply(desk, taskId, "complete", "Ordered.", { spent: "0" });
  await desk.stop("SIGKILL");
  await desk.start();
  files = {
    desk: `${await desk.must("evidence", "--task", taskId)}\n`,
    shop: await shop.must("evidence", "--task", "order-1"),
  };
});
afterAll(cleanUp);

test("evidence says who authorized, who approved and what was spent, and holds no text or access token", async () => {
  const { code, stdout } = await inspect([files.desk, files.shop]);
  expect([code, stdout]).toEqual([
    0,
    expect.stringMatching(/Authorized by "ada"[\s\S]*Approved by idp:acme\/mia[\s\S]*amount_max=450[\s\S]*Spent 420/),
  ]);
  expect(stdout.match(/Spent/g)).toHaveLength(1);
  for (const secret of ["gadget", "Spend 450", "Sold", tokens.ada, tokens.mia])
    expect(files.desk + files.shop).not.toContain(secret);
});

test("the receiver's own file shows that a person was verified, and not who", async () => {
  const [chain] = JSON.parse((await inspect([files.shop], "--json")).stdout).chains;
  expect([chain.humanIssuer, chain.person, chain.approvals]).toEqual([acme.issuer, undefined, []]);
});

test("the file for one peer leaves out what was sent to others", async () => {
  const { id } = await person("ada").open();
  const { context } = await heard(desk, "a2a.task.created", (payload) => payload.taskId === id);
  await reply(desk, id, "ask_caller", "Go on?", { approval: true });
  await person("ada").answer(id, YES);
  for (const taskRef of ["first", "second"])
    await desk.client.send("shop", "One", { continue: context, predicates: { amount_max: 1 }, taskRef });
  const [whole, part] = [await desk.must("evidence", "--task", id), await desk.must("evidence", "--task", "second")];
  const count = (text: string, kind: string): number => recordsOf(text).filter((record) => record.kind === kind).length;
  expect([count(whole, "sent"), count(part, "sent"), count(part, "verdict")]).toEqual([2, 1, 1]);
  expect(await inspect([part], "--require", "approval")).toMatchObject({
    code: 1,
    stdout: expect.stringMatching(/WHO ALSO ASKED FOR IT[\s\S]*nobody other than its requester approved/),
  });
});

test("a change to any one byte fails", async () => {
  const trust = await trustOfPeerFiles([peerFile(desk), peerFile(shop)], Date.now());
  const passed: number[] = [];
  for (let at = 0; at < files.desk.length; at++) {
    const byte = files.desk[at] as string;
    // Inside a long run of base64url, every eleventh byte will do.
    if (at % 11 !== 0 && /^[\w-]{9}$/.test(files.desk.slice(Math.max(0, at - 4), at + 5))) continue;
    const other = /\s/.test(byte) ? "\t" : String.fromCharCode(byte.charCodeAt(0) ^ 1);
    const text = files.desk.slice(0, at) + other + files.desk.slice(at + 1);
    if ((await reportEvidence(trust, [{ name: "f", text }], [])).ok) passed.push(at);
  }
  expect(passed).toEqual([]);
});

test.each([
  ['"sub": "ada"', '"sub": "adb"', "record 3 was changed"],
  ['"format": "aac-evidence"', '"format": "aac-evidencf"', "its outline"],
  ['"records": [', '"records": (', "not JSON"],
  ['"task": "0', '"task": "1', "its task was changed"],
  ['"version": 1', '"version":\t1', "its layout"],
])("inspect exits 1 and names the part when %s becomes %s", async (from, to, part) => {
  const { code, stdout } = await inspect([files.desk.replace(from, to)]);
  expect([code, stdout]).toEqual([1, expect.stringMatching(new RegExp(`^NOT VERIFIED: .*${part}`))]);
});

test("a file that was saved with a byte order mark and CRLF still verifies", async () => {
  expect((await inspect([`\uFEFF${files.desk.replaceAll("\n", "\r\n")}\r\n`])).code).toBe(0);
});

test("a file proves nothing to someone who does not trust its signer", async () => {
  const { code, stdout } = await cli(["inspect", saved("alone.json", files.desk), "--peer", peerFile(shop)]);
  expect([code, stdout]).toEqual([1, expect.stringMatching(/^NOT VERIFIED: .*--peer\.\n$/)]);
});

test("a chain that a third party started fails until that party's peer file is given", async () => {
  const { code, stdout } = await cli(["inspect", saved("alone.json", files.shop), "--peer", peerFile(shop)]);
  expect([code, stdout]).toEqual([1, expect.stringMatching(/NOT VERIFIED: .*the chain of record 1.*--peer\.\n$/)]);
});

test("only the receipt of an unknown receiver is left out without a failure", async () => {
  const alone = (text: string): Promise<Ran> => cli(["inspect", saved("alone.json", text), "--peer", peerFile(desk)]);
  const { code, stdout } = await alone(files.desk);
  expect([code, stdout.includes("Spent"), stdout.includes("LEFT OUT")]).toEqual([0, false, true]);
  const stranger = await Site.init("stranger");
  const text = signedAgain(desk, files.desk, ([, , sent]) => {
    sent.receipt = forged(stranger, sent.receipt, "aac-receipt+jwt", () => {});
  });
  expect([(await alone(text)).code, (await inspect([text])).code]).toEqual([1, 1]);
});

/** The desk's evidence of an order that Ada asked for, after Mia gave these verdicts. */
async function orderAfter(...verdicts: boolean[]): Promise<string> {
  const { id } = await person("ada").open();
  const { context } = await heard(desk, "a2a.task.created", (payload) => payload.taskId === id);
  for (const approve of verdicts) {
    const approval = await reply(desk, id, "ask_caller", "Sure?", { approval: true, deciders: ["idp:acme/mia"] });
    await person("mia").answer(id, { data: { id: approval, approve } });
  }
  await desk.client.send("shop", "One", { continue: context, predicates: { amount_max: 1 } });
  return desk.must("evidence", "--task", id);
}

test("the files of two tasks do not verify together", async () => {
  const { code, stdout } = await inspect([await orderAfter(), files.shop, files.desk]);
  expect([code, stdout.match(/no chain ties it/g)?.length]).toEqual([1, 2]);
});

async function claimedOrder(): Promise<string> {
  const human = { iss: "https://login.example", sub: "ada" };
  await desk.client.send("shop", "One", { human, predicates: { amount_max: 1 }, taskRef: "claimed" });
  return desk.must("evidence", "--task", "claimed");
}

test.each<[string, string, () => string | Promise<string>, number, string]>([
  ["person", "a verified person", () => files.desk, 0, "VERIFIED: each"],
  ["approval", "a manager's approval", () => files.desk, 0, "VERIFIED: each"],
  ["person", "a claimed person", claimedOrder, 1, "names no verified person"],
  ["person", "a person who is not named", () => files.shop, 1, "names no verified person"],
  ["approval", "a person who is not named", () => files.shop, 1, "may be the one who approved"],
  ["approval", "no approval", () => orderAfter(), 1, "nobody other than its requester"],
  ["approval", "an approval and then a denial", () => orderAfter(true, false), 1, "was denied"],
  ["approval", "no chain", () => signedAgain(desk, files.desk, (records) => records.pop()), 1, "no verified chain"],
  ["manager", "anything", () => files.desk, 2, ""],
])("--require %s, given %s", async (requirement, _, make, status, words) => {
  const { code, stdout } = await inspect([await make()], "--require", requirement);
  expect([code, stdout]).toEqual([status, expect.stringContaining(words)]);
});

test("a person whose later message was refused is not shown as having authorized the task", async () => {
  const { id } = await shop.client.sendTask("desk", "For Ada", { humanToken: tokens.ada });
  await reply(desk, id, "ask_caller", "Sure?", { approval: true, deciders: ["operator"] });
  const asMia = ["--human-token-file", saved("mia.token", tokens.mia), "--data", '{"approve": true}'];
  expect((await shop.cli("send", "desk", "Yes", "--task", id, ...asMia)).stderr).toContain("ERR_NOT_A_DECIDER");
  const { stdout } = await inspect([await shop.must("evidence", "--task", id)]);
  expect([stdout.match(/Authorized by \S+/g), stdout.includes("may have refused")]).toEqual([
    ['Authorized by "ada"'],
    true,
  ]);
  const status = async (...flags: string[]): Promise<number> => {
    await shop.cli("send", "desk", "Yes", "--task", id, ...flags);
    return (await inspect([await shop.must("evidence", "--task", id)], "--require", "person")).code;
  };
  // A later message needs no person of its own, unless it grants an amount.
  expect([await status(), await status("--predicate", "amount_max=9")]).toEqual([0, 1]);
});

/** The claims of a JWS, changed and signed by `site`. */
function forged(site: Site, jws: string, type: string, change: (claims: Json) => unknown): string {
  const claims = decodeSegment(jws.split(".")[1] ?? "") ?? {};
  change(claims);
  return new JwsSigner(identityOf(readConfig(site.made.config)), type).sign(claims);
}

test.each<[string, () => string, RegExp]>([
  [
    "the buyer names another person",
    () => signedAgain(desk, files.desk, (records) => Object.assign(records[2].person, { sub: "mia" })),
    /the person of record 3/,
  ],
  [
    "the buyer writes a lower receipt",
    () =>
      signedAgain(desk, files.desk, ([, , sent]) => {
        sent.receipt = forged(desk, sent.receipt, "aac-receipt+jwt", ({ hops }) =>
          Object.assign(hops[0], { spent: "1" }),
        );
      }),
    /the receipt of record 3/,
  ],
  [
    "the shop passes the buyer's records off as its own",
    () => signedAgain(shop, files.desk, () => {}),
    /the verdict of record 2[\s\S]*the chain of record 3/,
  ],
  [
    "the shop claims another request",
    () => signedAgain(shop, files.shop, ([received]) => Object.assign(received, { request_sha256: "x" })),
    /its proof is for another request/,
  ],
])("a signer cannot speak for another: %s", async (_, make, problem) => {
  const { code, stdout } = await inspect([make()]);
  expect([code, stdout]).toEqual([1, expect.stringMatching(problem)]);
});

test("a verdict that the shop signs about the buyer's task is not shown as the buyer's", async () => {
  const theirs = forged(shop, recordsOf(files.desk)[1].verdict, VERDICT_TYPE, (claims) =>
    Object.assign(claims, { decider: "idp:acme/ceo" }),
  );
  const text = signedAgain(shop, files.shop, (records) => records.push({ kind: "verdict", verdict: theirs }));
  const { chains, otherApprovals } = JSON.parse((await inspect([files.desk, text], "--json")).stdout);
  expect([JSON.stringify(chains).includes("ceo"), otherApprovals[0].signer]).toEqual([false, shop.id]);
});

test.each<[string, () => string, number, string]>([
  ["the request as it arrived", () => agent.calls[0]?.text ?? "", 0, "is the request that"],
  ["its text", () => "\uFEFFOne gadget\r\n", 0, "signed that it sent to"],
  ["the question that was approved", () => "Spend 450?", 0, "asked in approval"],
  ["other text", () => "Two gadgets", 1, "matches no signed hash"],
])("--message with %s", async (_, text, status, words) => {
  const { code, stdout } = await inspect([files.desk, files.shop], "--message", saved("message", text()));
  expect([code, stdout]).toEqual([status, expect.stringContaining(words)]);
});

test("an ordinary call that is answered at once leaves no record", async () => {
  await desk.client.send("shop", "hello", { taskRef: "plain" });
  for (const site of [desk, shop])
    expect(await site.cli("evidence", "--task", "plain")).toMatchObject({ code: 1, stdout: "" });
});

test("where the person behind a chain cannot be told, a pattern covers nobody of their issuer", async () => {
  const { id } = await shop.client.sendTask("desk", "For Ada", { humanToken: tokens.ada });
  const first = await reply(desk, id, "ask_caller", "Sure?", { approval: true, deciders: ["idp:acme/*"] });
  const second = await reply(desk, id, "ask_caller", "Sure?", { approval: true, deciders: ["idp:acme/ada"] });
  const decide = async (approval: unknown): Promise<string> =>
    verdict(await person("ada").answer(id, { data: { id: approval, approve: true } }));
  expect([await decide(first), await decide(second)]).toEqual(["403 ERR_NOT_A_DECIDER", "200"]);
  const both = await Promise.all([desk, shop].map((site) => site.must("evidence", "--task", id)));
  expect((await inspect(both)).stdout).toContain("WHO ALSO ASKED FOR IT");
  await eventually(() => readFileSync(desk.path("state/audit.jsonl"), "utf8").includes('"action":"evidence"'));
});
