// Results go to stdout and reasons to stderr, and the status is 0, 1 if refused or failed, and 2 for wrong usage.
import { afterAll, beforeAll, describe, expect, test } from "bun:test";
import { randomUUID } from "node:crypto";
import { VERSION } from "../../../src/lib/version.ts";
import { BINARY, background, cleanUp, cli, eventually, tempFolder } from "../../support/binary.ts";
import { runShell } from "../../support/docs.ts";
import { agentMessage, type Json, resultFor, sendMessage } from "../../support/messages.ts";
import { answerOk, connect, type MockAgent, post, Site } from "../../support/site.ts";

afterAll(cleanUp);

test.each([["-version"], ["--version"], ["version"]])("%s prints the version", async (flag) => {
  expect(await cli([flag])).toEqual({ code: 0, stdout: `aac-sidecar ${VERSION}\n`, stderr: "" });
});

test.each([
  ["-h", "aac-sidecar demo"],
  ["help send", "Usage: aac-sidecar send DESTINATION TEXT"],
  ["peer --help", "aac-sidecar peer export"],
])("%s prints help", async (line, text) => {
  expect(await cli(line.split(" "))).toEqual({ code: 0, stdout: expect.stringContaining(text), stderr: "" });
});

test.each([
  ["frobnicate", 2, "no such command"],
  ["peer", 2, "choose one of"],
  ["--bogus", 2, "no option --bogus"],
  ["-config", 2, "needs its FILE"],
  ["--config=", 2, "needs its FILE"],
  ["check -config --json", 2, "needs its FILE"],
  ["check -config a -config b", 2, "given twice"],
  ["check --json=no", 2, "takes no value"],
  ["--trusted-relay partner", 2, "SPIFFE ID"],
  ["send partner", 2, "TEXT is missing"],
  ["send partner two words", 2, "too many arguments"],
  ["send partner hi --predicate amount_max", 2, "NAME=VALUE"],
  ["send partner hi --predicate amount_max=1 --predicate amount_max=2", 2, "each name once"],
  ["send partner hi --data yes", 2, "JSON"],
  ["send partner hi --dispatch-id 7", 2, "UUID"],
  ["-config absent.yaml", 1, "aac-sidecar init"],
  ["echo -config .", 1, "sidecar-config.yaml does not exist"],
])("%s exits with %d", async (line, code, reason) => {
  expect(await cli(line.split(" "), { cwd: tempFolder() })).toEqual({
    code,
    stdout: "",
    stderr: expect.stringContaining(reason),
  });
});

describe("between two sites", () => {
  let alice: Site;
  let bob: Site;
  let agent: MockAgent;

  beforeAll(async () => {
    [alice, bob] = await Promise.all([Site.init("alice"), Site.init("bob")]);
    await connect(alice, bob);
    agent = bob.agent();
    await Promise.all([alice.start(), bob.start()]);
  });

  const sentParts = (): Json => agent.calls.at(-1)?.json.params.message.parts;

  test("send finds the configuration in the working folder, and takes text from standard input", async () => {
    const ran = await cli(["send", "bob", "-", "--data", '{"n":1}'], { cwd: alice.folder, stdin: "two\nlines" });
    expect(ran).toEqual({ code: 0, stdout: "ok\n", stderr: "" });
    expect(sentParts()).toEqual([{ text: "two\nlines" }, { data: { n: 1 } }]);
  });

  test("send passes on predicates and text that looks like an option, and prints JSON", async () => {
    const options = ["--json", "--predicate", "amount_max=5", "-config", alice.folder];
    const { stdout } = await cli(["send", ...options, "--", "bob", "-help"]);
    expect(JSON.parse(stdout).message.parts).toEqual([{ text: "ok" }]);
    expect([sentParts(), agent.calls.at(-1)?.context.predicates.amount_max]).toEqual([[{ text: "-help" }], "5"]);
  });

  test("send with one dispatch id delivers once", async () => {
    const [id, before] = [randomUUID(), agent.calls.length];
    const send = (text: string) => alice.cli("send", "bob", text, "--dispatch-id", id);
    expect([(await send("a")).stdout, (await send("a")).stdout]).toEqual(["ok\n", "ok\n"]);
    expect(await send("b")).toMatchObject({ code: 1, stderr: expect.stringContaining("IDEMPOTENCY_CONFLICT") });
    expect(agent.calls.length).toBe(before + 1);
  });

  const task = (state: string): Json => ({
    task: { id: randomUUID(), contextId: randomUUID(), status: { state, message: agentMessage("why") } },
  });

  // biome-ignore format: one case a line
  test.each<[string, Json, number, string, string]>([
    ["control characters", { result: { message: agentMessage("\u001b[2Jhi") } }, 0, "\\u001b[2Jhi\n", ""],
    ["a question", { result: task("TASK_STATE_INPUT_REQUIRED") }, 0, "why\n", "--task"],
    ["a failed task", { result: task("TASK_STATE_FAILED") }, 1, "why\n", "TASK_STATE_FAILED"],
    ["an A2A error", { error: { code: -32000, message: "Sold out" } }, 1, "", "-32000: Sold out"],
  ])("send shows %s", async (_, reply, code, stdout, reason) => {
    agent.behaviour = ({ json }) => ({ ...resultFor(json, undefined), ...reply });
    const ran = await alice.cli("send", "bob", "hi");
    agent.behaviour = answerOk;
    expect(ran).toEqual({ code, stdout, stderr: expect.stringContaining(reason) });
  });

  test("send to an unknown destination says how to add one", async () => {
    expect(await alice.cli("send", "carol", "hi")).toMatchObject({
      code: 1,
      stderr: expect.stringContaining("peer add"),
    });
  });

  test("a second sidecar, or echo, on a port in use fails and says so", async () => {
    const twin = await Site.init("twin", "--url", alice.made.url);
    expect(await twin.cli()).toMatchObject({ code: 1, stderr: expect.stringContaining("sidecar.external_port") });
    expect(await bob.cli("echo")).toMatchObject({ code: 1, stderr: expect.stringContaining("Cannot listen") });
  });

  test("echo answers its sidecar, and nobody else", async () => {
    const echo = background([BINARY, "echo", "-config", alice.folder]);
    const unsigned = () => fetch(alice.made.handler_url ?? "", post(sendMessage(), {})).catch(() => undefined);
    expect((await eventually(unsigned)).status).toBe(401);
    expect(await bob.must("send", "alice", "héllo")).toBe(`Echo for ${bob.id}: héllo`);
    echo.kill();
    expect([await echo.exited, await echo.stdout.text()]).toEqual([0, expect.stringContaining(`call from ${bob.id}`)]);
  });

  test("a file may be a descriptor from the shell, and the status still comes back", async () => {
    const addFrom = (source: string) =>
      runShell(`${source} | aac-sidecar peer add /dev/fd/7 --name bob --replace 7<&0 </dev/null`, alice.folder);
    expect((await addFrom(`aac-sidecar peer export -config '${bob.folder}'`)).code).toBe(0);
    expect(await addFrom("echo nothing")).toMatchObject({ code: 1, stderr: expect.stringContaining("peer file") });
  });

  test("peer remove withdraws the trust and the destination", async () => {
    expect(JSON.parse(await bob.must("peer", "list", "--json")).peers).toMatchObject([
      { name: "alice", spiffe_id: alice.id, inbound: { allowed: true }, outbound: { allowed: true } },
    ]);
    await bob.must("peer", "remove", "alice");
    expect((await bob.cli("peer", "remove", "alice")).code).toBe(1);
    await eventually(async () => (await bob.client.peers()).length === 0);
    expect((await alice.cli("send", "bob", "still there?")).stderr).toContain("ERR_UNKNOWN_TENANT_KEY");
    expect(agent.calls.filter(({ text }) => text.includes("still there?"))).toEqual([]);
  });

  test("send with no sidecar running says so, and how to retry safely", async () => {
    await alice.stop();
    const ran = await alice.cli("send", "bob", "hi", "--class", "default");
    expect(ran).toMatchObject({ code: 1, stderr: expect.stringMatching(/sidecar is running.*--dispatch-id/) });
  });
});
