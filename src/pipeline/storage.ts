import { isMessage, type Operation, sentMessage } from "../a2a/operation.ts";
import { PolicyIndex } from "../authz/policy-index.ts";
import { splitOwner } from "../authz/principal.ts";
import type { BackendCall } from "../backends/backend.ts";
import { trustDomainOf } from "../identity/spiffe.ts";
import type { DiskLimit } from "../limits/disk.ts";
import type { StorageQuota } from "../limits/storage-quota.ts";
import type { Policy } from "../store/policy-schema.ts";
import type { AgentContext } from "./context.ts";
import type { OutboundRequest } from "./outbound.ts";

/** A message to an existing task counts as an answer or a verdict up to this size. A larger one is new work. */
const MAX_ANSWER_BYTES = 64 * 1024;

/** The stages that keep the disk and an organization's quota from being passed. Only a new message is ever refused. */
export class StorageLimits {
  constructor(
    private readonly disk: DiskLimit,
    /** Absent where no task stays open, because nothing is then stored for a caller. */
    private readonly quota: StorageQuota | undefined,
    private readonly policy: Policy | undefined,
  ) {}

  /** Throws unless there is room for a caller's message. The room is kept until its call ends. */
  async admit({ rules }: AgentContext, { call, principal, operation }: BackendCall<Operation>): Promise<void> {
    const { length } = operation.bytes;
    const kind = { continuesWork: Boolean(sentMessage(operation)?.taskId) && length <= MAX_ANSWER_BYTES };
    const isTask = operation.kind === "a2a";
    // A native payload is usually forwarded, and is stored until then.
    const stored = !isTask || rules.capabilities.hostsTasks ? length : 0;
    call.defer(this.disk.admit(stored, kind));
    if (isTask && this.quota) call.defer(await this.quota.admit(this.#organizationOf(principal.owner), stored, kind));
  }

  /** Throws unless there is room for the agent's own new work. A send for a caller helps to end work that was accepted. */
  admitSend({ operation, authority: { mode } }: OutboundRequest): void {
    if (mode === "forward" || !isMessage(operation)) return;
    this.disk.admit(0, { continuesWork: mode !== "originate" || Boolean(sentMessage(operation)?.taskId) });
  }

  admitChainStart(): void {
    this.disk.admit(0, { continuesWork: false });
  }

  /** Counts what was stored for one of this owner's tasks. */
  charge(owner: string, bytes: number): void {
    this.quota?.charge(this.#organizationOf(owner), bytes);
  }

  /** A key that was given no organization has a quota of its own, so that it cannot use up that of our own agents. */
  #organizationOf(owner: string): string {
    const [name, keyId] = splitOwner(owner);
    if (name.startsWith("idp:")) return name.slice(0, name.indexOf("/"));
    if (!name.startsWith("key:")) return trustDomainOf(name);
    const organization = this.policy && PolicyIndex.of(this.policy).keysById.get(keyId)?.organization;
    return organization ? `org:${organization.name}` : name;
  }
}
