// Three replicas behind nginx, with no stickiness, while replicas are killed and their database crashes.
import { expect } from "bun:test";
import { randomUUID } from "node:crypto";
import { wasUndelivered } from "../../src/a2a/undelivered-task.ts";
import { agentAsHuman } from "../../src/authority/human.ts";
import { eventually } from "../support/binary.ts";
import { inParallel } from "../support/load.ts";
import { balance } from "../support/load-balancer.ts";
import { type Answered, answered, envelope, type Json, rpc, sendMessage, verdict } from "../support/messages.ts";
import { PostgresServer } from "../support/postgres.ts";
import { Replica, startReplicas } from "../support/replica.ts";
import type { Site } from "../support/site.ts";
import { standIn } from "../support/stand-in.ts";
import { figure } from "../support/table.ts";
import { Deliveries, FOR_WORKER } from "./deliveries.ts";
import { Mutator } from "./mutator.ts";
import { type Run, type Scenario, siteAndPeer } from "./scenario.ts";

const FULL_KILLS = Number(process.env.STRESS_REPLICA_KILLS ?? 300);
const KILLS_PER_RESTART = 15;
const CALLERS = 6;
const MAX_RUNNING = 100;
const FINAL_ANSWER_WITHIN_MS = 60_000;
/** Each grant is offered more messages than it can pay for, all at once. */
const GRANT = { amount: 100, price: 30, messages: 5 };

/** Whether the answer says only that the call should be tried again. nginx's own errors have no code. */
function isPassing({ status, code }: Answered): boolean {
  return code === undefined ? status >= 502 : status === 503 || code === "ERR_OUTCOME_WITHHELD";
}

/** The calls of a peer and of the agent, all through the load balancer, and what they have been promised. */
class Traffic {
  /** The first final answer to each dispatch. There is none if its replica died with the claim. */
  readonly dispatches: { sent: Json; text: string; answer?: Answered }[] = [];
  readonly tasks: { text: string; task: Json }[] = [];
  readonly grants: string[][] = [];
  readonly events: Json[] = [];
  retries = 0;
  longestWaitMs = 0;
  lastFaultAt = 0;
  #cursor: string | undefined;

  constructor(
    private readonly site: Site,
    private readonly peer: Site,
  ) {}

  /**
   * Repeats a call, as a real client would, until its answer is final. Each start of the database extends every lease,
   * so a dead replica's work can wait for as long as the crashes go on. The time allowed therefore runs from the last fault.
   */
  async persist(call: () => Promise<Answered>): Promise<Answered> {
    const began = performance.now();
    for (; performance.now() < Math.max(began, this.lastFaultAt) + FINAL_ANSWER_WITHIN_MS; await Bun.sleep(50)) {
      // A replica that dies after its headers have left makes nginx cut the connection.
      const answer = await call().catch(() => undefined);
      this.longestWaitMs = Math.max(this.longestWaitMs, performance.now() - began);
      if (answer && !isPassing(answer)) return answer;
      this.retries++;
    }
    throw new Error(`A call got no final answer; the last was ${(await call()).text}`);
  }

  async dispatch(): Promise<void> {
    const text = randomUUID();
    const sent = envelope(this.peer.name, { a2a_request: sendMessage(text) });
    // Two copies at once, so that two replicas race for the claim.
    const answers = await Promise.all([1, 2].map(() => this.persist(() => this.site.dispatch(sent))));
    const final = answers.filter(({ code }) => code !== "ERR_EGRESS_DISPATCH_IN_PROGRESS");
    for (const answer of final) expect(verdict(answer)).toMatch(/^(200|502 ERR_A2A_DISPATCH_UNCERTAIN)$/);
    this.dispatches.push({ sent, text, answer: final.find(({ status }) => status === 200) });
  }

  /** One message is sent twice at once with fresh proofs. Then a new message with its text reuses a proof. */
  async openTask(returnImmediately: boolean): Promise<void> {
    const text = (returnImmediately ? FOR_WORKER : "") + randomUUID();
    const request = sendMessage(text, {}, { configuration: { returnImmediately } });
    let used: Record<string, string> = {};
    const send = async (): Promise<Answered> => {
      const credentials = this.peer.credentials(this.site);
      const answer = await answered(this.site.a2a(request, credentials));
      if (answer.status === 200) used = credentials;
      return answer;
    };
    const [first, second] = await Promise.all([this.persist(send), this.persist(send)]);
    expect([verdict(first), verdict(second)]).toEqual(["200", "200"]);
    // A copy opens a second task if the first never reached the agent. The agent's own count shows any other case.
    for (const { json } of first.json.result.task.id === second.json.result.task.id ? [first] : [first, second])
      this.tasks.push({ text, task: json.result.task });
    const replay = await this.persist(() => answered(this.site.a2a(sendMessage(text), used)));
    expect(verdict(replay)).toMatch(/^403 ERR_DPOP_(REPLAY|TIME)$/);
  }

  async spend(): Promise<void> {
    const { site, peer } = this;
    const terms = {
      audience: peer.id,
      predicates: new Map([["amount_max", String(GRANT.amount)]]),
      validForMs: 600_000,
    };
    const root = peer.issuer.mint(terms, agentAsHuman(peer.id));
    const predicates = new Map([["task_ref", `task-${randomUUID()}`]]);
    const grant = peer.issuer.delegate(root, { ...terms, audience: site.id, predicates }, new Map());
    const texts = Array.from({ length: GRANT.messages }, () => randomUUID() as string);
    this.grants.push(texts);
    const order = async (text: string): Promise<void> => {
      const request = sendMessage(text, { parts: [{ text }, { data: { price: String(GRANT.price) } }] });
      const send = (): Promise<Answered> =>
        answered(site.a2a(request, peer.issuer.present(grant, `${site.made.url}/a2a/v1`)));
      expect(verdict(await this.persist(send))).toMatch(/^(200|409 ERR_BUDGET_EXCEEDED)$/);
    };
    await Promise.all(texts.map(order));
  }

  /** Reads one page of events, completes the tasks that it announces, and says whether there were any. */
  async readEvents(waitSeconds: number): Promise<boolean> {
    const read = (): Promise<Answered> =>
      this.site.paired("/v1/agent/events", { after: this.#cursor, wait_seconds: waitSeconds });
    const page = await this.persist(read);
    expect(verdict(page)).toBe("200");
    this.#cursor = page.json.cursor;
    this.events.push(...page.json.events);
    const done = { intent: "complete", parts: [{ text: "ok" }] };
    const complete = ({ payload }: Json): Promise<Answered> =>
      this.persist(() => this.site.paired(`/v1/agent/tasks/${payload.taskId}/reply`, done));
    await Promise.all(page.json.events.map(complete));
    return page.json.events.length > 0;
  }
}

/** A replica does not start while its database is down, so this tries again as a supervisor would. */
async function restart(replica: Replica): Promise<void> {
  await replica.stop("SIGKILL");
  await eventually(
    () => replica.start().catch((error: Error) => void expect(error.message).toMatch(/PostgreSQL|database/)),
    60_000,
  );
}

async function checkPromises(
  traffic: Traffic,
  site: Site,
  peer: Site,
  atPeer: Deliveries,
  atAgent: Deliveries,
): Promise<number> {
  const each = <T>(items: T[], check: (item: T) => Promise<void>): Promise<void> =>
    inParallel(
      CALLERS,
      (index) => index < items.length,
      (index) => check(items[index] as T),
    );
  await each(traffic.dispatches, async ({ sent, text, answer }) => {
    const again = await traffic.persist(() => site.dispatch(sent));
    if (answer) expect(again.text).toBe(answer.text);
    if (again.status === 200) expect(atPeer.of(text)).toBe(1);
  });
  let [uncertain, isChecking] = [0, true];
  const working = (async () => {
    while (isChecking) await traffic.readEvents(1);
  })();
  await each(traffic.tasks, async ({ text, task }) => {
    // The task of a replica that died in its handler call ends once that replica's lease has run out.
    // One whose event was skipped would never end.
    const now = await eventually(async () => {
      const { json } = await traffic.persist(() => peer.call(site, rpc("GetTask", { id: task.id })));
      return json.result.status.state !== "TASK_STATE_WORKING" && json.result;
    }, 60_000);
    expect(now.history[0].parts).toEqual([{ text }]);
    if (task.status.state === "TASK_STATE_COMPLETED") expect(now).toEqual(task);
    if (now.status.state === "TASK_STATE_COMPLETED") return expect(atAgent.of(text)).toBe(1);
    expect(JSON.stringify(now.status)).toMatch(/outcome_unknown|agent_unreachable/);
    if (wasUndelivered(now)) expect(atAgent.tasks).not.toContain(now.id);
    uncertain++;
  }).finally(() => (isChecking = false));
  await working;
  expect([atPeer.repeated, atAgent.repeated]).toEqual([[], []]);
  const paid = traffic.grants.map((texts) => texts.filter((text) => atAgent.of(text) > 0).length * GRANT.price);
  expect(Math.max(...paid)).toBeWithin(GRANT.price, GRANT.amount + 1);

  while (await traffic.readEvents(0));
  const numbers = traffic.events.map(({ id }) => Number(id.split("-")[1]));
  expect(numbers).toEqual([...new Set(numbers)].sort((a, b) => a - b));
  const announced = traffic.events.map(({ payload }) => payload.taskId);
  expect(announced).toEqual([...new Set(announced)]);
  expect(announced.filter((id) => !atAgent.tasks.has(id))).toEqual([]);
  return uncertain;
}

async function replicas({ seed, isShort }: Run): Promise<string> {
  const [random, kills] = [new Mutator(seed), isShort ? 4 : FULL_KILLS];
  const [{ site, peer }, database] = await Promise.all([siteAndPeer("--profile", "hosted"), PostgresServer.start()]);
  await site.usePostgres(database);
  site.edit(({ a2a }) => Object.assign(a2a, { amount_pointer: "/price" }));
  await site.must("state", "import");
  const fleet = [1, 2, 3].map(() => Replica.of(site));
  const [atPeer, atAgent] = [new Deliveries(() => random.below(20)), new Deliveries(() => random.below(20))];
  await Promise.all([standIn(peer, "sidecar", atPeer.listener), standIn(site, "agent", atAgent.listener)]);
  await Promise.all([startReplicas(...fleet), balance(site, fleet)]);

  const traffic = new Traffic(site, peer);
  const calls = [
    () => traffic.dispatch(),
    () => traffic.openTask(true),
    () => traffic.openTask(false),
    () => traffic.spend(),
  ];
  let [isRunning, restarts] = [true, 0];
  const disturb = async (): Promise<void> => {
    for (let kill = 0; kill < kills && isRunning; kill++) {
      await Bun.sleep(200 + random.below(400));
      const crashesDatabase = kill % KILLS_PER_RESTART === 2;
      if (crashesDatabase) restarts++;
      await Promise.all([restart(fleet[random.below(fleet.length)] as Replica), crashesDatabase && database.restart()]);
      traffic.lastFaultAt = performance.now();
    }
  };
  // A call may wait out a dead replica's lease, so calls start at a steady pace and do not wait for each other.
  const load = async (): Promise<void> => {
    const running = new Set<Promise<unknown>>();
    for (let index = 0; isRunning; index++) {
      const call: Promise<unknown> = (calls[index % calls.length] as () => Promise<void>)().then(() =>
        running.delete(call),
      );
      running.add(call);
      await Promise.race(running.size < MAX_RUNNING ? [Bun.sleep(15), ...running] : running);
    }
    await Promise.all(running);
  };
  const follow = async (): Promise<void> => {
    while (isRunning) await traffic.readEvents(1);
  };
  const stop = (): void => {
    isRunning = false;
  };
  await Promise.all([disturb(), load(), follow()].map((work) => work.finally(stop)));

  const uncertain = await checkPromises(traffic, site, peer, atPeer, atAgent);
  const { dispatches, tasks, grants, events, retries } = traffic;
  expect(retries).toBeGreaterThan(0);
  return (
    `${figure(kills)} kills of replicas and ${figure(restarts)} crashes of the database caused ${figure(retries)} retries. ` +
    `Of ${figure(dispatches.length)} dispatches, ${figure(tasks.length)} tasks (${figure(uncertain)} ended by a failure) and ` +
    `${figure(events.length)} events, none was lost and none arrived twice. None of ${figure(grants.length)} grants was overspent. ` +
    `The longest wait for a final answer was ${figure(traffic.longestWaitMs / 1000)} s`
  );
}

export const REPLICAS: Record<string, Scenario> = { "three replicas on PostgreSQL": replicas };
