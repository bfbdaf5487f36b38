import { randomUUID } from "node:crypto";
import { mkdtempSync, rmSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import type { CallContext } from "../client/context.ts";
import { SidecarError } from "../client/loopback.ts";
import { Sidecar } from "../client/sidecar.ts";
import type { SendResult } from "../client/types.ts";
import { readConfig } from "../config/load.ts";
import { OperatorError } from "../lib/errors.ts";
import { readText } from "../lib/json/text.ts";
import { type Command, print } from "./command.ts";
import { untilStopped } from "./context.ts";
import { startEcho } from "./echo.ts";
import { selfCommand } from "./environment.ts";
import { SITE_FILES } from "./site-files.ts";

const LIMIT = 8000;

/** Three organizations in a temporary folder, each with its own sidecar process. */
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

  async introduce(known: string, to: string): Promise<void> {
    const file = join(this.#folder, `${known}-for-${to}.json`);
    writeFileSync(file, await this.run("peer", "export", "-config", this.configOf(known)));
    await this.run("peer", "add", file, "-config", this.configOf(to));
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

async function runSteps(sites: DemoSites, show: (step: Step) => void): Promise<void> {
  const names = ["buyer", "seller", "stranger"];
  await Promise.all(names.map((name) => sites.run("init", name, "--name", name)));
  const buyerConfig = sites.configOf("buyer");
  writeFileSync(buyerConfig, readText(buyerConfig).replace("predicates: {}", `predicates: {amount_max: ${LIMIT}}`));
  await Promise.all([
    sites.introduce("seller", "buyer"),
    sites.introduce("buyer", "seller"),
    sites.introduce("seller", "stranger"),
  ]);
  const calls: CallContext[] = [];
  const agent = startEcho(readConfig(sites.configOf("seller")), (context) => calls.push(context));
  const [buyer, stranger] = await Promise.all([sites.start("buyer"), sites.start("stranger"), sites.start("seller")]);
  const delivered = (): string => `Calls to the seller's agent so far: ${calls.length}.`;

  const dispatchId = randomUUID();
  const order = (): Promise<SendResult> => buyer.send("seller", "Two seats to Lisbon, please", { dispatchId });
  const reply = await order();
  const limit = calls[0]?.predicates.amount_max;
  show({
    title: "A message is delivered under verified authority",
    ok: calls.length === 1 && limit === String(LIMIT),
    saw: `Reply: ${reply.message?.parts[0]?.text}\nThe agent was told amount_max ${limit}. ${delivered()}`,
  });
  const isSame = Bun.deepEquals(await order(), reply);
  show({
    title: "An identical retry delivers nothing",
    ok: isSame && calls.length === 1,
    saw: `It got ${isSame ? "the same" : "another"} reply. ${delivered()}`,
  });
  const widened = await refusalOf(buyer.send("seller", "First class instead", { predicates: { amount_max: 9500 } }));
  show({
    title: "A widened authority is refused",
    ok: widened.includes("widen") && calls.length === 1,
    saw: `${widened}\n${delivered()}`,
  });
  const unknown = await refusalOf(stranger.send("seller", "Let me in"));
  show({
    title: "A stranger is refused",
    ok: unknown.includes("ERR_UNKNOWN_TENANT_KEY") && calls.length === 1,
    saw: `${unknown}\n${delivered()}`,
  });
  agent.stop();
}

export const demo: Command = {
  async run(input) {
    const say = input.has("json") ? (): void => {} : print;
    const scenes: Step[] = [];
    const sites = new DemoSites();
    say("A buyer, a seller and a stranger each get their own keys and sidecar, and talk over TLS on this host.");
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
