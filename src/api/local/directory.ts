import type { KeyObject } from "node:crypto";
import { A2A_PATH, type AgentDescription, bearer, buildCard } from "../../a2a/card.ts";
import type { DirectoryEntry } from "../../client/types.ts";
import type { ExternalAgents } from "../../egress/external-agents.ts";
import { messageOf, Refusal } from "../../lib/errors.ts";
import { type Destination, findDestination } from "../../peers/destination.ts";
import type { AgentContext } from "../../pipeline/context.ts";
import { DESTINATION_NAME } from "../../store/policy-schema.ts";
import type { CardContent } from "../card/published-card.ts";

/** The directory does not wait longer than this for an outside agent's card. */
const CARD_WAIT_MS = 1000;

/** Tells the agent whom it may call, and gives each of them a card that points at the peer mirror. */
export class Directory {
  constructor(
    private readonly agent: AgentContext,
    private readonly external: ExternalAgents,
    private readonly loopbackUrl: string,
    /** The keys of our own card, which also sign these. */
    private readonly signingKeys: readonly KeyObject[],
  ) {}

  /** With `name`, it looks at no other destination, and so waits for no other agent's card. */
  entries(name?: string): Promise<DirectoryEntry[]> {
    const { destinations, authorizer } = this.agent;
    authorizer.assertPolicyReadable();
    const named = name === undefined ? [...destinations.values()] : [destinations.get(name) ?? []].flat();
    const callable = named.filter((one) => DESTINATION_NAME.test(one.name) && authorizer.mayCall(one));
    return Promise.all(callable.map((destination) => this.#entry(destination)));
  }

  async card(name: string): Promise<CardContent> {
    const { destinations, authorizer, rules } = this.agent;
    const destination = findDestination(destinations, name);
    authorizer.permit(destination);
    const { agent, streaming } = await this.#describe(destination).catch((error: unknown) => {
      throw new Refusal("ERR_A2A_DISPATCH_FAILED", `the Agent Card cannot be used: ${messageOf(error)}`);
    });
    const card = buildCard(
      { ...agent, ...(await this.#liveDetails(destination)), name: agent?.name ?? name, streaming },
      {
        url: this.#mirrorUrl(name) + A2A_PATH,
        capabilities: { ...rules.capabilities, push: false },
        security: [{ localToken: bearer("The sidecar's local token") }],
      },
    );
    return { card, baseUrl: this.#mirrorUrl(name), signingKeys: this.signingKeys };
  }

  /** A peer file holds no media types or extensions. A peer that does not answer in time is described without them. */
  async #liveDetails(destination: Destination): Promise<AgentDescription | undefined> {
    if (destination.kind !== "aac" || !destination.agent) return undefined;
    const details = this.external.describePeer(destination).catch(() => undefined);
    return Promise.race([details, Bun.sleep(CARD_WAIT_MS).then(() => undefined)]);
  }

  async #describe(destination: Destination): Promise<{ agent?: AgentDescription; streaming: boolean }> {
    return destination.kind === "aac" ? destination : (await this.external.discover(destination)).card;
  }

  async #entry(destination: Destination): Promise<DirectoryEntry> {
    const described = this.#describe(destination).catch(() => undefined);
    const known = await (destination.kind === "aac" ? described : Promise.race([described, Bun.sleep(CARD_WAIT_MS)]));
    const aac = destination.kind === "aac" ? destination : undefined;
    return {
      name: destination.name,
      kind: destination.kind,
      spiffe_id: aac?.terms.audience,
      mirror_url: `${this.#mirrorUrl(destination.name)}/`,
      class_of_action: aac?.classOfAction,
      open_tasks: this.agent.rules.capabilities.openTasks && (aac?.streaming ?? true),
      description: known?.agent?.description,
      skills: known?.agent?.skills,
    };
  }

  #mirrorUrl(name: string): string {
    return `${this.loopbackUrl}/peers/${name}`;
  }
}
