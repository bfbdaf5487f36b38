import { expect } from "bun:test";
import { randomUUID } from "node:crypto";
import { BINARY } from "../support/binary.ts";
import { inParallel } from "../support/load.ts";
import { answered, envelope, type Json, rpc, sendMessage, verdict } from "../support/messages.ts";
import type { Site } from "../support/site.ts";
import { standIn } from "../support/stand-in.ts";
import { figure } from "../support/table.ts";
import { budgetKills } from "./budget-kills.ts";
import { Deliveries } from "./deliveries.ts";
import { Mutator } from "./mutator.ts";
import { type Run, type Scenario, siteAndPeer } from "./scenario.ts";

const CALLERS = 12;
const LONGEST_LIFE_MS = 120;

/** Something that must hold after a restart. */
type Check = () => Promise<void>;

function isNetworkError(error: unknown): boolean {
  return error instanceof Error && "code" in error && /^(ECONN|EPIPE|Connection)/.test(String(error.code));
}

/** One sidecar under both kinds of load, and the promises that it has made so far. */
class Ledger {
  /** Repeated at the very end too. */
  readonly promises: Check[] = [];
  /** Not yet checked in a later life of the sidecar. */
  due: Check[] = [];
  readonly seen = { outcomes: 0, tasks: 0, cutOff: 0, replays: 0 };

  constructor(
    private readonly site: Site,
    private readonly peer: Site,
    private readonly atPeer: Deliveries,
  ) {}

  async dispatch(): Promise<void> {
    const text = randomUUID();
    const sent = envelope(this.peer.name, { a2a_request: sendMessage(text) });
    let first: string | undefined;
    this.#promise(async () => {
      const retry = await this.site.dispatch(sent);
      if (first !== undefined) expect(retry.text).toBe(first);
      else expect(verdict(retry)).toMatch(/^(200|409 ERR_EGRESS_DISPATCH_IN_PROGRESS|502 ERR_A2A_DISPATCH_UNCERTAIN)$/);
      if (retry.status === 200) expect(this.atPeer.of(text)).toBe(1);
    });
    const answer = await this.site.dispatch(sent);
    expect(verdict(answer)).toBe("200");
    first = answer.text;
    this.seen.outcomes++;
  }

  /** The text names the proof, and the replay has a new message id, so only the replay guard can stop it. */
  async openTask(returnImmediately: boolean): Promise<void> {
    const [text, credentials] = [randomUUID(), this.peer.credentials(this.site)];
    const send = () =>
      answered(this.site.a2a(sendMessage(text, {}, { configuration: { returnImmediately } }), credentials));
    let task: Json;
    this.due.push(async () => {
      const replay = await send();
      if (task) expect(verdict(replay)).toMatch(/^403 ERR_DPOP_(REPLAY|TIME)$/);
      this.seen.replays++;
    });
    task = (await send()).json.result.task;
    this.seen.tasks++;
    this.#promise(async () => {
      const now = (await this.peer.call(this.site, rpc("GetTask", { id: task.id }))).json.result;
      expect(now.history[0].parts).toEqual([{ text }]);
      if (task.status.state === "TASK_STATE_COMPLETED") expect(now).toEqual(task);
      else if (now.status.state !== "TASK_STATE_COMPLETED") expect(JSON.stringify(now.status)).toContain("unknown");
    });
  }

  #promise(check: Check): void {
    this.promises.push(check);
    this.due.push(check);
  }
}

/** Checks what the last life promised, then makes new load, until the sidecar is killed. */
async function oneLife(site: Site, ledger: Ledger, random: Mutator): Promise<void> {
  await site.start();
  const due = ledger.due.splice(0);
  await inParallel(
    CALLERS,
    (index) => index < due.length,
    async (index) => due[index]?.(),
  );
  let isAlive = true;
  const killed = Bun.sleep(random.below(LONGEST_LIFE_MS)).then(() => {
    isAlive = false;
    return site.stop("SIGKILL");
  });
  await inParallel(
    CALLERS,
    () => isAlive,
    (index) =>
      (index % 2 ? ledger.dispatch() : ledger.openTask(index % 4 === 0)).catch((error: unknown) => {
        if (isAlive || !isNetworkError(error)) throw error;
        ledger.seen.cutOff++;
      }),
  );
  await killed;
}

/** Recovery must survive a kill too. */
async function killWhileStarting(site: Site, random: Mutator): Promise<void> {
  const child = Bun.spawn([BINARY, "-config", site.made.config], { stderr: "ignore" });
  await Bun.sleep(random.below(80));
  child.kill("SIGKILL");
  await child.exited;
}

async function kills({ seed, isShort }: Run): Promise<string> {
  const [random, count] = [new Mutator(seed), isShort ? 12 : 1000];
  const { site, peer } = await siteAndPeer("--profile", "hosted");
  const [atPeer, atAgent] = [new Deliveries(() => random.below(4)), new Deliveries(() => random.below(4))];
  await Promise.all([standIn(peer, "sidecar", atPeer.listener), standIn(site, "agent", atAgent.listener)]);
  const ledger = new Ledger(site, peer, atPeer);
  for (let kill = 0; kill < count; kill++) {
    if (kill % 10 === 0) await killWhileStarting(site, random);
    await oneLife(site, ledger, random);
  }
  await site.start();
  const last = [...ledger.due.splice(0), ...ledger.promises];
  await inParallel(
    1,
    (index) => index < last.length,
    async (index) => last[index]?.(),
  );
  expect([atPeer.repeated, atAgent.repeated]).toEqual([[], []]);
  const { outcomes, tasks, cutOff, replays } = ledger.seen;
  expect(cutOff).toBeGreaterThan(0);
  return (
    `${figure(count)} kills under load and ${figure(Math.ceil(count / 10))} during a start cut off ${figure(cutOff)} calls. ` +
    `${figure(outcomes)} outcomes and ${figure(tasks)} tasks were acknowledged, and none lost. ` +
    `${figure(replays)} proofs were sent again. Nothing arrived twice`
  );
}

export const KILLS: Record<string, Scenario> = { "kill -9": kills, "kill -9 with budgets": budgetKills };
