import type { OwnershipStore, SharedContexts } from "../ownership.ts";

/**
 * Ownership for one of several `unary` replicas without a database. A context id reaches the handler, which may keep one
 * conversation under it for all replicas, so it has one owner among them all. Their tasks are finished, and stay local.
 */
export function withSharedContexts(local: OwnershipStore, shared: SharedContexts): OwnershipStore {
  return {
    claimContext: (owner, id) => shared.claimContext(owner, id),
    contexts: (ids) => local.contexts(ids),
    task: (id) => local.task(id),
    recordTask: (record, senders) => local.recordTask(record, senders),
    forgetTask: (id) => local.forgetTask(id),
    page: (owner, query) => local.page(owner, query),
    ownersWithOpenTasks: () => local.ownersWithOpenTasks(),
    openTasksSentBy: (owner, matches, limit) => local.openTasksSentBy(owner, matches, limit),
    lockTask: (id) => local.lockTask(id),
  };
}
