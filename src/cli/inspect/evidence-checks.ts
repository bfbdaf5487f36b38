import type { Approval, Chain, Hop, Problem, VerifiedFile } from "./evidence.ts";

// The checks on evidence files as a whole, once each signature in them has been verified.

/** What a reader can ask `inspect` to prove, with `--require`. */
export const REQUIREMENTS = ["person", "approval"] as const;
export type Requirement = (typeof REQUIREMENTS)[number];

/** The files that no chain ties to the first one. Read together with it, they would lend it another task's approval. */
export function unrelatedFiles([first, ...others]: readonly VerifiedFile[]): Problem[] {
  const [chains, unrelated] = [new Set(first?.chains), new Set(others)];
  // A `Set` also visits what is added to it on the way.
  for (const chain of chains) {
    for (const file of unrelated) {
      if (!file.chains.has(chain)) continue;
      unrelated.delete(file);
      for (const other of file.chains) chains.add(other);
    }
  }
  const reason = `no chain ties it to ${first?.name}, so it is about other work; inspect it on its own`;
  return [...unrelated].map(({ name }) => ({ file: name, reason }));
}

function approvalsIn({ approvals, next }: Chain | Hop): Approval[] {
  return [...approvals, ...next.flatMap(approvalsIn)];
}

/** Whether someone other than the requester approved here, or on every branch that leads on from here. */
function isApproved({ approvals, next }: Chain | Hop): boolean {
  if (approvals.some(({ verdict, byRequester }) => verdict === "approved" && !byRequester)) return true;
  return next.length > 0 && next.every(isApproved);
}

/** Why a chain does not meet a requirement, or undefined if it does. */
function shortfall(chain: Chain, requirement: Requirement): string | undefined {
  if (requirement === "person") return chain.person?.verified ? undefined : "names no verified person";
  if (chain.humanIssuer && !chain.person)
    return "does not name its person, who may be the one who approved; add the originator's evidence file";
  if (approvalsIn(chain).some(({ verdict }) => verdict !== "approved"))
    return "has an approval that was denied or passed its deadline";
  return isApproved(chain) ? undefined : "has work that nobody other than its requester approved";
}

/** Every chain that began some work or granted an amount must meet each requirement, so that one chain cannot stand in for another. */
export function unmetRequirements(chains: readonly Chain[], requirements: readonly Requirement[]): Problem[] {
  const work = chains.filter(
    ({ isFollowUp, next }) => !isFollowUp || next.some(({ limits }) => (limits.amount_max ?? "0") !== "0"),
  );
  return requirements.flatMap((requirement) => {
    const file = `--require ${requirement}`;
    if (work.length === 0) return [{ file, reason: "the evidence holds no verified chain" }];
    return work.flatMap((chain) => {
      const why = shortfall(chain, requirement);
      return why ? [{ file, reason: `chain ${chain.rootTokenId.slice(0, 12)} ${why}` }] : [];
    });
  });
}
