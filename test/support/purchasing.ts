import { spent } from "../../src/client/sidecar.ts";
import { heard, Requester, reply, workerSite } from "./hosted.ts";
import { agentMessage, resultFor } from "./messages.ts";
import { connect, Site } from "./site.ts";

/** Three companies. A planner orders through a hosted purchasing agent, which buys from a supplier. */
export class Purchasing {
  private constructor(
    readonly site: Site,
    readonly planner: Site,
    readonly supplier: Site,
    /** Calls the purchasing agent with an API key. */
    readonly shop: Requester,
  ) {}

  static async start(...flags: string[]): Promise<Purchasing> {
    const [site, planner, supplier] = await Promise.all([
      workerSite("purchasing", "--trust-domain", "acme.example", ...flags),
      Site.init("planner", "--trust-domain", "northwind.example"),
      Site.init("supplier", "--trust-domain", "parts.example"),
    ]);
    await Promise.all([connect(site, planner), connect(site, supplier), supplier.add(planner)]);
    supplier.agent(({ json }) => resultFor(json, { message: agentMessage("shipped", { metadata: spent(2150) }) }));
    await Promise.all([site, planner, supplier].map((one) => one.start()));
    return new Purchasing(site, planner, supplier, await Requester.withKey(site, "webshop"));
  }

  /** The planner grants 5000. The agent offers the supplier 3000, of which that spends 2150, and spends 400 itself. */
  async order(taskRef: string): Promise<void> {
    const { site, planner } = this;
    const task = await planner.client.sendTask("purchasing", "Order bearings", {
      taskRef,
      predicates: { amount_max: 5000 },
    });
    const { context } = await heard(site, "a2a.task.created", ({ taskId }) => taskId === task.id);
    await site.client.send("supplier", "Ship bearings", { continue: context, predicates: { amount_max: 3000 } });
    await reply(site, task.id, "complete", "Ordered", { spent: "400" });
  }

  /** Opens a task of the shop's, in which the agent asks for an approval. */
  async ask(prompt: string, deciders: string[] = ["operator"]): Promise<{ taskId: string; id: string }> {
    const { id: taskId } = await this.shop.open();
    return {
      taskId,
      id: (await reply(this.site, taskId, "ask_caller", prompt, { approval: true, deciders })) as string,
    };
  }
}
