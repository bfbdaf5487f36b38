import type { OwnershipStore } from "../ownership.ts";

/**
 * Ownership for one of several hosted replicas. A task lives in the replica that took it. A context id also reaches
 * the handler, which may keep one conversation under it for all replicas, so it has one owner among them all.
 */
export function withSharedContexts(local: OwnershipStore, shared: OwnershipStore): OwnershipStore {
  return {
    // The shared claim comes first, so that a refused caller leaves no local record to shut the owner out.
    claimContext: async (owner, id) => (await shared.claimContext(owner, id)) && local.claimContext(owner, id),
    task: (id) => local.task(id),
    recordTask: (record) => local.recordTask(record),
    forgetTask: (id) => local.forgetTask(id),
    page: (owner, query) => local.page(owner, query),
    ownersWithOpenTasks: () => local.ownersWithOpenTasks(),
    lockTask: (id) => local.lockTask(id),
  };
}
