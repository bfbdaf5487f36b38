import { randomUUID } from "node:crypto";
import { mkdtempSync, rmSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { type CallContext, verifyCall } from "../client/context.ts";
import { SidecarError } from "../client/loopback.ts";
import { Sidecar, spent } from "../client/sidecar.ts";
import type { SendResult } from "../client/types.ts";
import { readConfig } from "../config/load.ts";
import { OperatorError } from "../lib/errors.ts";
import { readText } from "../lib/json/text.ts";
import type { PeerDirection } from "../store/policy-schema.ts";
import { type Command, print } from "./command.ts";
import { untilStopped } from "./context.ts";
import { selfCommand } from "./environment.ts";
import { SITE_FILES } from "./site-files.ts";

const GRANT = 500;
const PRICE = 400;
/** Whose peer file goes to whom, and in which direction. The supplier also needs the buyer's, who starts the chain. */
const INTRODUCTIONS = [
  ["procurement", "buyer", "outbound"],
  ["buyer", "procurement", "inbound"],
  ["supplier", "procurement", "outbound"],
  ["procurement", "supplier", "inbound"],
  ["buyer", "supplier", "none"],
  ["supplier", "stranger", "outbound"],
] as const;

/** Several organizations in a temporary folder, each with its own sidecar process. */
class DemoSites {
  readonly #folder = mkdtempSync(join(tmpdir(), "aac-demo-"));
  readonly #sidecars: Bun.Subprocess[] = [];

  configOf(name: string): string {
    return join(this.#folder, name, SITE_FILES.config);
  }

  async run(...args: string[]): Promise<string> {
    const child = Bun.spawn([...selfCommand(), ...args], { cwd: this.#folder, stderr: "pipe" });
    const [output, errors] = await Promise.all([child.stdout.text(), child.stderr.text()]);
    if ((await child.exited) !== 0) throw new OperatorError(`The demo's \`${args[0]}\` failed: ${errors.trim()}`);
    return output;
  }

  async introduce(known: string, to: string, direction: PeerDirection): Promise<void> {
    const file = join(this.#folder, `${known}-for-${to}.json`);
    writeFileSync(file, await this.run("peer", "export", "-config", this.configOf(known)));
    await this.run("peer", "add", file, "--direction", direction, "-config", this.configOf(to));
  }

  /** Resolves to the agent's view of the sidecar, once that is ready. */
  async start(name: string): Promise<Sidecar> {
    const child = Bun.spawn([...selfCommand(), "-config", this.configOf(name)], { stdout: "ignore", stderr: "pipe" });
    this.#sidecars.push(child);
    let log = "";
    for await (const chunk of child.stderr.values({ preventCancel: true })) {
      log += Buffer.from(chunk).toString();
      const url = / INFO ready .*loopback="(.+?)"/.exec(log)?.[1];
      if (url) return new Sidecar({ url, secretFile: join(this.#folder, name, SITE_FILES.pairingSecret) });
    }
    throw new OperatorError(`The demo's sidecar did not start: ${log.trim()}`);
  }

  async close(): Promise<void> {
    for (const child of this.#sidecars) child.kill();
    await Promise.all(this.#sidecars.map((child) => child.exited));
    rmSync(this.#folder, { recursive: true, force: true });
  }
}

interface Step {
  title: string;
  ok: boolean;
  saw: string;
}

async function refusalOf(attempt: Promise<unknown>): Promise<string> {
  try {
    await attempt;
    return "it was not refused";
  } catch (error) {
    if (!(error instanceof SidecarError)) throw error;
    return `${error.code}: ${error.detail?.replace(/(ERR_\w+):.*/, "$1")}`;
  }
}

/** Serves one company's agent, which answers each message with the text and the amount spent that `work` gives. */
function startAgent(
  configPath: string,
  work: (context: CallContext) => Promise<[text: string, cost: number]>,
): Bun.Server<undefined> {
  const { sidecar, a2a } = readConfig(configPath);
  const secret = sidecar.agent_invoke_auth?.secret_file.content as Uint8Array;
  const fetch = async (request: Request): Promise<Response> => {
    const body = await request.text();
    const [text, cost] = await work(
      verifyCall(secret, { method: request.method, url: request.url, headers: request.headers, body }),
    );
    const message = { messageId: randomUUID(), role: "ROLE_AGENT", parts: [{ text }], metadata: spent(cost) };
    return Response.json({ jsonrpc: "2.0", id: JSON.parse(body).id, result: { message } });
  };
  return Bun.serve({
    hostname: "127.0.0.1",
    port: Number(new URL(a2a?.local_handler_url ?? "").port),
    development: false,
    fetch,
  });
}

async function runSteps(sites: DemoSites, show: (step: Step) => void): Promise<void> {
  await Promise.all(
    ["buyer", "procurement", "supplier", "stranger"].map((name) => sites.run("init", name, "--name", name)),
  );
  const buyerConfig = sites.configOf("buyer");
  writeFileSync(buyerConfig, readText(buyerConfig).replace("predicates: {}", `predicates: {amount_max: ${GRANT}}`));
  await Promise.all(INTRODUCTIONS.map(([known, to, direction]) => sites.introduce(known, to, direction)));
  const [buyer, procurement, stranger] = await Promise.all([
    sites.start("buyer"),
    sites.start("procurement"),
    sites.start("stranger"),
    sites.start("supplier"),
  ]);

  const limitsAtSupplier: (string | undefined)[] = [];
  let secondOrder = "";
  const agents = [
    startAgent(sites.configOf("supplier"), async ({ predicates }) => {
      limitsAtSupplier.push(predicates.amount_max);
      return [`Shipped for ${PRICE}`, PRICE];
    }),
    startAgent(sites.configOf("procurement"), async (context) => {
      const order = (): Promise<SendResult> =>
        procurement.send("supplier", "One laptop", { continue: context, predicates: { amount_max: PRICE } });
      const { message } = await order();
      secondOrder = await refusalOf(order());
      return [message?.parts[0]?.text ?? "", 0];
    }),
  ];
  const step = (title: string, ok: boolean, saw: string): void =>
    show({
      title,
      ok: ok && limitsAtSupplier.length === 1,
      saw: `${saw}\nOrders at the supplier so far: ${limitsAtSupplier.length}.`,
    });

  const dispatchId = randomUUID();
  const buy = (): Promise<SendResult> => buyer.send("procurement", "Two laptops, please", { dispatchId });
  const reply = await buy();
  const [limit] = limitsAtSupplier;
  step(
    `A grant of ${GRANT} passes through three companies`,
    limit === String(PRICE),
    `Procurement passed on ${limit}, and the supplier said: ${reply.message?.parts[0]?.text}`,
  );
  step(
    `A second order of ${PRICE} under the same grant is refused`,
    secondOrder.startsWith("ERR_BUDGET_EXCEEDED"),
    secondOrder,
  );
  step(
    "The buyer gets a signed receipt, and the rest back",
    reply.spent === String(PRICE),
    `The receipt says that ${reply.spent} of ${GRANT} was spent.`,
  );
  const isSame = Bun.deepEquals(await buy(), reply);
  step("An identical retry delivers nothing", isSame, `It got ${isSame ? "the same" : "another"} reply.`);
  const widened = await refusalOf(buyer.send("procurement", "Ten laptops", { predicates: { amount_max: 10 * PRICE } }));
  step("A widened authority is refused", widened.includes("widen"), widened);
  const unknown = await refusalOf(stranger.send("supplier", "Let me in"));
  step("A stranger is refused", unknown.includes("ERR_UNKNOWN_TENANT_KEY"), unknown);
  await Promise.all(agents.map((agent) => agent.stop(true)));
}

export const demo: Command = {
  async run(input) {
    const say = input.has("json") ? (): void => {} : print;
    const scenes: Step[] = [];
    const sites = new DemoSites();
    say(
      "A buyer, a procurement firm, a supplier and a stranger each get keys and a sidecar, and talk over TLS on this host.",
    );
    try {
      const finished = runSteps(sites, (step) => {
        scenes.push(step);
        say(`\n${scenes.length}. ${step.title}: ${step.ok ? "ok" : "FAILED"}\n${step.saw.replace(/^/gm, "   ")}`);
      });
      if (await Promise.race([finished, untilStopped()])) return 1;
    } finally {
      await sites.close();
    }
    const ok = scenes.every((step) => step.ok);
    input.result({ ok, scenes }, ok ? "\nTo set up your own: aac-sidecar init DIR --name NAME" : "");
    return ok ? 0 : 1;
  },
};
