import { type Config, readConfig } from "../config/load.ts";
import { changePolicy } from "../store/policy-store.ts";
import { actingConfig, agentsOnDisk } from "./agent-options.ts";
import { type Command, type Input, tell, UsageError } from "./command.ts";
import { policyHomeOf } from "./context.ts";
import { printPeerFile } from "./peer.ts";
import { readCaKey } from "./renew/reissue.ts";
import { rotateCard } from "./rotate/card-key.ts";
import { rotateTls, rotateWorkload } from "./rotate/certified-keys.ts";
import { rotatePairing } from "./rotate/pairing.ts";
import { rotateRoot, SHARE_PEER_FILE } from "./rotate/root-key.ts";
import { type Rotated, type Rotation, type Step, UPTAKE_MS } from "./rotate/rotation.ts";
import { leakedKeys, withdraw, withdrawingKey } from "./rotate/withdraw.ts";
import { SITE_FILES } from "./site-files.ts";

const KINDS = ["workload", "root", "tls", "card", "pairing"] as const;
type Kind = (typeof KINDS)[number];

/** How each kind of key is replaced, and the steps that it has besides `start` and `leaked`. */
const ROTATIONS: Record<Kind, { run(rotation: Rotation): Rotated | Promise<Rotated>; steps: Step[] }> = {
  workload: { run: rotateWorkload, steps: [] },
  root: { run: rotateRoot, steps: ["activate", "retire"] },
  tls: { run: rotateTls, steps: [] },
  card: { run: rotateCard, steps: ["retire"] },
  pairing: { run: rotatePairing, steps: ["retire"] },
};

function kindAndStep(input: Input): { kind: Kind; step: Step } {
  const kind = KINDS.find((one) => one === input.arg(0));
  if (!kind) throw new UsageError(`The key is one of ${KINDS.join(", ")}. For an API key, use \`key rotate\`.`);
  input.refuseTogether("leaked", "activate", "retire");
  const step = (["activate", "retire"] as const).find((one) => input.has(one));
  if (step && !ROTATIONS[kind].steps.includes(step)) throw new UsageError(`\`rotate ${kind}\` has no step --${step}.`);
  return { kind, step: step ?? (input.has("leaked") ? "leaked" : "start") };
}

/** The agents whose own keys are replaced: the one that `--as` names, or else all, removed ones included. */
function agentsOf(input: Input, kind: Kind, site: Config): { agents: Config[]; problems: string[] } {
  const isSiteKey = kind === "root" || kind === "tls";
  if (isSiteKey && input.has("as")) throw new UsageError(`All agents share the ${kind} key, so leave out --as.`);
  if (isSiteKey || input.has("as")) return { agents: [actingConfig(input, site)], problems: [] };
  // One agent's broken file must not keep the others' keys from being replaced after a leak.
  const added = agentsOnDisk(site);
  return {
    agents: [site, ...added.flatMap(({ config }) => config ?? [])],
    problems: added.flatMap(({ name, problem }) =>
      problem
        ? [
            `error: The key of ${name} was not replaced. Repair this, and run the command again with --as ${name}.\n${problem}`,
          ]
        : [],
    ),
  };
}

/** Replaces a key that peers trust through our peer file, and withdraws the old one. */
async function rotateAndWithdraw(
  input: Input,
  kind: "workload" | "root" | "tls",
  rotation: Rotation,
): Promise<Rotated & { withdrawn: string[] }> {
  const caKey = await withdrawingKey(rotation);
  const { files } = await ROTATIONS[kind].run(rotation);
  const withdrawn = leakedKeys(kind, rotation);
  // The sidecar must be signing with the new key before it refuses the old one.
  await Bun.sleep(UPTAKE_MS);
  // This comes last, because root gives up its rights to the key files in order to change the policy.
  await changePolicy(policyHomeOf(input), (policy) => withdraw(policy, rotation.site, withdrawn, caKey));
  const meanwhile = kind === "root" ? ", and refuses the chains that you start" : "";
  return {
    files,
    withdrawn,
    next: `${SHARE_PEER_FILE}. Until a peer has, it still accepts the leaked key${meanwhile}.`,
  };
}

export const rotate: Command = {
  arguments: ["KEY"],
  options: {
    leaked: { help: "End the old key now. Your next peer file withdraws a workload, root or TLS key" },
    export: { help: "Print your new peer file, as `peer export` does" },
    activate: { help: "For root: start signing with the new key, once every peer has it" },
    retire: { help: "For root, card and pairing: end the old key, once nobody needs it" },
    as: { value: "NAME", help: "For workload, card and pairing: only this agent's key (default: every agent's)" },
    "ca-key": { value: "FILE", help: "The CA's key (default: keep/ca.key beside the configuration)" },
  },
  async run(input) {
    const { kind, step } = kindAndStep(input);
    const caKeyFile = input.option("ca-key");
    const givenCaKey = caKeyFile === undefined ? undefined : readCaKey(caKeyFile);
    const site = readConfig(input.configPathWithoutState);
    const { agents, problems } = agentsOf(input, kind, site);
    const rotation: Rotation = {
      step,
      site,
      agents,
      nowMs: Date.now(),
      caKey: () => givenCaKey ?? readCaKey(site.source.resolve(SITE_FILES.caKey)),
    };
    const withdraws = step === "leaked" && kind !== "card" && kind !== "pairing";
    const { next, ...result } = await (withdraws
      ? rotateAndWithdraw(input, kind, rotation)
      : ROTATIONS[kind].run(rotation));
    const changed = result.files.map((file) => `Changed ${file}`).join("\n");
    if (input.has("export")) {
      tell(changed);
      await printPeerFile(input.configPath, input.option("as"));
    } else input.result({ key: kind, step, ...result }, changed);
    for (const line of [next, ...problems]) tell(line);
    return problems.length > 0 ? 1 : 0;
  },
};
