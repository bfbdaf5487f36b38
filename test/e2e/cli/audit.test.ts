import { afterAll, beforeAll, expect, test } from "bun:test";
import { readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { cleanUp, cli, tempFolder } from "../../support/binary.ts";
import { type Delegation, HOSTILE, runDelegations } from "../../support/delegation.ts";
import { example, page, runShell } from "../../support/docs.ts";
import { type Json, sendMessage } from "../../support/messages.ts";
import { Site } from "../../support/site.ts";

let run: Delegation;
beforeAll(async () => {
  run = await runDelegations();
});
afterAll(cleanUp);

async function audit(...args: string[]): Promise<string> {
  const { code, stdout, stderr } = await cli(["audit", ...args]);
  expect([code, stderr]).toEqual([0, ""]);
  return stdout;
}

async function events(...args: string[]): Promise<Json[]> {
  const { stdout } = await cli(["audit", "--json", ...args]);
  return stdout.split("\n").flatMap((line) => (line ? [JSON.parse(line)] : []));
}

function saved(content: string | Uint8Array, name = "audit.jsonl"): string {
  const path = join(tempFolder(), name);
  writeFileSync(path, content);
  return path;
}

function lines(list: readonly Json[]): string {
  return list
    .map((event) => `${JSON.stringify({ timestamp_unix_seconds: 1, result: "success", ...event })}\n`)
    .join("");
}

/** Without what differs from run to run. */
function steady(text: string): string {
  return text.replace(/\d{4}-\d\d-\d\dT[\d:]+Z/g, "TIME").replace(/\b[0-9a-f]{12,}\b/g, "ID");
}

test("the events of several files come whole and in order of time", async () => {
  const all = await events(...run.files, ...run.files.slice(0, 1));
  const written = [run.planner, run.booking, run.payments].flatMap((site) => site.audit());
  expect(all).toEqual(written.toSorted((a, b) => a.timestamp_unix_seconds - b.timestamp_unix_seconds));
  expect((await audit(...run.files)).trimEnd().split("\n")).toHaveLength(written.length);
});

test.each<[string, (event: Json) => unknown]>([
  ["--task trip-blocked --task trip-settled", (event) => /blocked|settled/.test(event.task_ref)],
  ["--type mint --agent planner", (event) => event.event_type === "mint"],
  ["--code ERR_ACCESS_DENIED", (event) => /ERR_ACCESS_DENIED/.test(`${event.failure_code} ${event.failure_detail}`)],
  ["--failed --since 1h", (event) => event.failure_code],
  ["--until 1h", () => false],
  ["--since 2020-01-01 --until 2200-01-01T00:00+02:00", () => true],
])("%s selects its events", async (flags, isWanted) => {
  expect(await events(...run.files, ...flags.split(" "))).toEqual((await events(...run.files)).filter(isWanted));
});

test("a request id leads to the whole chain, which is the tree that the manual shows", async () => {
  const { request_id, root_token_id } = run.booking
    .audit()
    .find((event) => event.failure_code === "ERR_BUDGET_EXCEEDED");
  const tree = await audit(...run.files, "--request", request_id, "--tree");
  expect(steady(tree)).toStartWith(steady(example("docs/guides/monitoring.md", "tree")));
  expect(await audit(...run.files, "--chain", root_token_id.slice(0, 12))).toBe(tree);
  expect(tree).toContain(run.payments.id);
});

test("a native chain ends in its receipt, and a refusal is placed from either end's file alone", async () => {
  expect(await audit(...run.files, "--task", "trip-settled")).toMatch(
    /passed on 5000, spent 3000.*\n.*booking → payments {2}✓ settled\n.*amount_max=5000 \(was 8000\).*\n.*\n.*receipt verified/,
  );
  const [, booking = "", payments = ""] = run.files;
  for (const files of [run.files, [booking], [payments]]) {
    const tree = await audit(...files, "--task", "trip-blocked");
    expect(tree).toMatch(/booking → payments {2}✗ refused at payments\n.*\n(.*granted 5000.*\n)?.*ERR_ACCESS_DENIED/);
    expect(tree.includes("not in these files")).toBe(files.length === 1);
  }
  const { chains, unverified_refusals } = JSON.parse(await audit(...run.files, "--failed", "--tree", "--json"));
  expect(chains.map((chain: Json) => chain.task_ref)).toEqual(["trip-widened", "trip-blocked"]);
  expect(unverified_refusals).toMatchObject([{ at: run.booking.id, code: "ERR_MISSING_AAC_MACAROON", count: 1 }]);
});

test("a call that verifies but gets an A2A error is not drawn as delivered", async () => {
  const { planner, booking } = run;
  await booking.a2a(
    { ...sendMessage(), method: "Nonsense" },
    planner.credentials(booking, { predicates: { task_ref: "odd" } }),
  );
  expect(await audit(...run.files, "--task", "odd")).toMatch(/planner → booking {2}✗ refused at booking\n/);
});

test("from the sender's file alone, an A2A error is still a fault", async () => {
  const hop = { root_token_id: "r", token_id: "t", actor_spiffe_id: "spiffe://a/orders", destination: "billing" };
  const file = saved(
    lines([
      { ...hop, event_type: "dispatch" },
      { ...hop, event_type: "a2a_egress", result_kind: "error" },
    ]),
  );
  expect(await audit(file, "--failed", "--tree")).toMatch(/orders → billing {2}✗ failed at billing\n.*an A2A error/);
});

test("the page shows what each hop was granted, passed on, spent and returned", async () => {
  const hop = { root_token_id: "r", token_id: "t", hop_index: 2, actor_spiffe_id: "spiffe://shop.example/orders" };
  const amounts = { amount_reserved: "5000", amount_passed_on: "1200", amount_spent: "1500", amount_returned: "3500" };
  const received = { ...hop, event_type: "receive", caveat_predicates: "amount_max:5000" };
  const figures = async (...events: Json[]): Promise<string | undefined> =>
    /<p class="legend">(.*?)<\/p>/.exec(await audit(saved(lines(events)), "--html"))?.[1]?.replace(/<.*?>/g, "");
  expect(await figures(received)).toBe("granted 5,000 no spending is recorded yet");
  expect(await figures(received, { ...hop, ...amounts, event_type: "budget", side: "receiver" })).toBe(
    "granted 5,000 passed on 1,200 spent 300 returned 3,500",
  );
});

test("others' text stays text in every field and view", async () => {
  const names =
    "event_type root_token_id token_id task_ref actor_spiffe_id presenter_spiffe_id caveat_audience destination failure_code failure_detail originator_issuer terminal_attestation_verification subject";
  const hostile = Object.fromEntries(names.split(" ").map((name) => [name, `spiffe://x/${HOSTILE}\u009b"'`]));
  const rest = { caveat_predicates: `${HOSTILE}:${HOSTILE}`, hop_index: 1 };
  const stray = { event_type: "receive", result: "failure", caller: HOSTILE, failure_code: HOSTILE };
  const files = [...run.files, saved(lines([{ ...hostile, ...rest }, stray]), "<img>.jsonl")];
  for (const view of ["--list", "--tree", "--html", "--json"]) {
    const shown = await audit(...files, view);
    expect(shown).toContain("FAKE LINE");
    expect(shown).not.toMatch(/[^\P{Cc}\n]|\u202e|^FAKE LINE/mu);
  }
  const markup = new Set<string>();
  const rewriter = new HTMLRewriter().on("*", {
    element(element) {
      for (const name of [element.tagName, ...[...element.attributes].map(([attribute]) => attribute)])
        markup.add(name);
    },
  });
  const html = rewriter.transform(await audit(...files, "--html"));
  const allowed =
    "html lang head meta charset http-equiv content name title style body h1 h2 p class div b span bdi s details open summary code time ul li table tr th td br footer svg aria-hidden rect x width height i";
  expect([...markup].filter((name) => !allowed.split(" ").includes(name))).toEqual([]);
  expect(html).toContain("&lt;img src=x onerror=&quot;alert(1)&quot;&gt;");
  expect(html).toContain("default-src &#39;none&#39;");
  expect(html).toContain("refused at payments");
});

test("a forged file makes no cycle, takes no agent's name, and is seen to disagree", async () => {
  const real = run.payments.audit().find((event) => event.event_type === "receive");
  const hop = (token_id: string, parent_token_id: string): Json => ({
    ...real,
    token_id,
    parent_token_id,
    actor_spiffe_id: "spiffe://evil.example/payments",
  });
  const forged = saved(lines([hop("a", "b"), hop("b", "a"), { ...real, caveat_predicates: "amount_max:1" }]));
  const tree = await audit(...run.files, forged, "--task", "trip-settled");
  expect(tree.match(/→ payments@evil.example/g)).toHaveLength(2);
  expect(tree).toContain("the files disagree");
});

test("files as they are saved, rotated or piped give the same tree", async () => {
  const text = run.files.map((file) => readFileSync(file, "utf8")).join("");
  const tree = await audit(saved(text), "--tree");
  expect(await audit(saved(`\ufeff${text.replaceAll("\n", "\r\n")}\r\n\r\n`), "--tree")).toBe(tree);
  expect(await audit(saved(Bun.gzipSync(text), "audit.jsonl.2.gz"), "--tree")).toBe(tree);
  expect((await cli(["audit", "-", "--tree"], { stdin: text.trimEnd() })).stdout).toBe(tree);
  const damaged = await cli([
    "audit",
    saved(
      `a log line\n${lines([{ event_type: "mint", result: "Success" }])}{"${"x".repeat(3 << 20)}":1}\n${text}{"timestamp_un`,
    ),
    "--tree",
  ]);
  expect(damaged).toMatchObject({ code: 0, stdout: tree, stderr: expect.stringContaining("skipped 4 lines") });
});

test("a file of many chunks is read whole, and only the newest chains are held", async () => {
  const many = Array.from({ length: 20_000 }, (_, at) => ({
    timestamp_unix_seconds: at,
    event_type: "mint",
    root_token_id: `r${at}`,
    token_id: `t${at}`,
    task_ref: `é${at}`,
  }));
  const halves = [0, 1].map((odd) => saved(lines(many.filter((_, at) => at % 2 === odd))));
  expect((await events(...halves)).map((event) => event.task_ref)).toEqual(many.map((event) => event.task_ref));
  const { stdout, stderr } = await cli(["audit", ...halves, "--tree", "--limit", "2"]);
  expect(stdout.match(/^Task \S+/gm)).toEqual(["Task é19998", "Task é19999"]);
  expect(stderr).toContain("raise --limit");
});

test.each([
  [["missing.jsonl"], 1, "missing.jsonl: it does not exist"],
  [["."], 1, "it is a folder"],
  [[import.meta.path], 1, "holds no audit event"],
  [["-", "--since", "01/02/2027"], 2, "--since takes"],
  [["-", "--since", "2027-01-02T10:00:00"], 2, "with its zone"],
  [["-", "--type", "mints"], 2, "--type takes"],
  [["-", "--tree", "--html"], 2, "does not go with"],
  [["-", "--chain", ""], 2, "--chain needs"],
])("%j is refused with its cause", async (args, code, words) => {
  expect(await cli(["audit", ...args])).toMatchObject({ code, stdout: "", stderr: expect.stringContaining(words) });
});

test("the manual's commands run, and it names every field and type that was written", async () => {
  const folder = tempFolder();
  for (const site of [run.planner, run.booking, run.payments]) {
    writeFileSync(join(folder, `${site.name}.jsonl`), readFileSync(site.path("state/audit.jsonl")));
  }
  expect(await runShell(example("docs/guides/monitoring.md", "audit"), folder)).toMatchObject({ code: 0, stderr: "" });
  expect(readFileSync(join(folder, "report.html"), "utf8")).toStartWith("<!doctype html>");
  const written = new Set((await events(...run.files)).flatMap((event) => [event.event_type, ...Object.keys(event)]));
  expect([...written].filter((name) => !page("docs/guides/monitoring.md").includes(`\`${name}\``))).toEqual([]);
});

test("the list says who decided an approval, and how", async () => {
  const decided = {
    event_type: "approval",
    actor_spiffe_id: "spiffe://ours.example/agents/bob",
    task_id: "t-1",
    approval_id: "a-1",
    verdict: "denied",
    decider: "operator",
  };
  expect((await cli(["audit", saved(lines([decided]))])).stdout).toEndWith(
    " bob  approval_id=a-1 verdict=denied decider=operator task_id=t-1\n",
  );
});

test("the list shows the trust domain of a party from another", async () => {
  const received = ["ours", "other"].map((domain) => ({
    event_type: "receive",
    actor_spiffe_id: "spiffe://ours.example/agents/bob",
    presenter_spiffe_id: `spiffe://${domain}.example/agents/alice`,
  }));
  expect((await cli(["audit", saved(lines(received))])).stdout).toMatch(
    / alice -> bob\n.* alice@other.example -> bob\n/,
  );
});

test("-config alone reads that site's audit file", async () => {
  const site = await Site.init("orders");
  writeFileSync(site.path("state/audit.jsonl"), lines([{ event_type: "mint", task_ref: "trip" }]));
  expect(await events("-config", site.folder)).toMatchObject([{ task_ref: "trip" }]);
});

test("a verdict on an approval is not drawn as a call", async () => {
  const file = saved(lines([{ event_type: "approval", task_id: "t1", approval_id: "a-1", verdict: "approved" }]));
  expect(JSON.parse((await cli(["audit", "--tree", "--json", file])).stdout).chains).toEqual([]);
});

test("a search finds a text however it is spelled and wherever a chunk ends, and still reports damage", async () => {
  const others = lines(Array.from({ length: 3000 }, (_, at) => ({ event_type: "mint", task_ref: `other-${at}` })));
  const wanted = lines([{ event_type: "mint", task_ref: "café/1" }]);
  const escaped = wanted.replace("é/", "\\u00e9\\/");
  const padding = " ".repeat(2 * 256 * 1024 - others.length - wanted.indexOf("é") - 2);
  const text = `${others}${padding}\n${wanted}${others}${escaped}{"timestamp_un\n${others}${wanted.trim()}`;
  for (const file of [saved(text), saved(text.replaceAll("\n", "\r\n")), saved(Bun.gzipSync(text), "audit.gz")]) {
    expect(await cli(["audit", file, "--task", "café/1", "--json"])).toEqual({
      code: 0,
      stdout: wanted + escaped + wanted,
      stderr: expect.stringContaining("skipped 1 line with no audit event, the first at line 6004"),
    });
  }
  const piped = await cli(["audit", "-", "--task", "café/1", "--tree", "--json"], { stdin: text });
  expect(JSON.parse(piped.stdout).chains).toMatchObject([{ task_ref: "café/1", hops: [{ calls: 3 }] }]);
  expect((await cli(["audit", saved('{"level":"info"}\n'), "--task", "x"])).stderr).toContain("holds no audit event");
});
