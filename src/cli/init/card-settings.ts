import type { Capabilities } from "../../a2a/capabilities.ts";
import { UNARY_MODES } from "../../a2a/card.ts";
import type { ExternalCard } from "../../a2a/external-card.ts";
import { cardSchema } from "../../config/card-schema.ts";
import type { JsonObject } from "../../lib/json/admit.ts";
import { firstIssue } from "../../lib/json/text.ts";
import { tell } from "../command.ts";

const MAX_EXAMPLES = 16;

function unlessEmpty<Item>(list: Item[] | undefined): Item[] | undefined {
  return list?.length ? list : undefined;
}

function notCopied(what: string, reason: string): void {
  tell(`Not copied from the agent's card: ${what} (${reason}).`);
}

/** The agent's card as `a2a.agent_card` would hold it, whether or not each value fits. */
function wantedSettings({ agent, streaming }: ExternalCard, { vendorContract, hostsTasks }: Capabilities): JsonObject {
  const modes = (list: string[] | undefined, whose: string): string[] | undefined => {
    const lost = vendorContract ? (list ?? []).filter((mode) => !UNARY_MODES.includes(mode)) : [];
    if (lost.length > 0) notCopied(`${whose} ${lost.join(", ")}`, "the unary profile takes only text and JSON");
    return unlessEmpty(list?.filter((mode) => !lost.includes(mode)));
  };
  if (vendorContract && agent.extensions) notCopied("extensions", "the unary profile has none");
  const skills = agent.skills?.map(({ id, name, description, tags, examples, inputModes, outputModes }) => {
    if (examples && examples.length > MAX_EXAMPLES)
      notCopied(`some examples of ${id}`, `a skill has at most ${MAX_EXAMPLES}`);
    return {
      id,
      name,
      description: description || name,
      tags: unlessEmpty(tags) ?? ["a2a"],
      examples: unlessEmpty(examples?.slice(0, MAX_EXAMPLES)),
      input_modes: modes(inputModes, `the input modes of ${id},`),
      output_modes: modes(outputModes, `the output modes of ${id},`),
    };
  });
  return {
    name: agent.name,
    description: agent.description,
    version: agent.version,
    provider: agent.provider,
    documentation_url: agent.documentationUrl,
    icon_url: agent.iconUrl,
    streaming: vendorContract || hostsTasks ? undefined : streaming,
    default_input_modes: modes(agent.defaultInputModes, "the input modes"),
    default_output_modes: modes(agent.defaultOutputModes, "the output modes"),
    extensions: vendorContract
      ? undefined
      : agent.extensions?.map((one) => ({ ...one, description: one.description || undefined })),
    skills,
  };
}

/** The `a2a.agent_card` settings that repeat the agent's own card. Whatever they leave out is told to the user. */
export function cardSettings(card: ExternalCard, capabilities: Capabilities): JsonObject {
  const settings: JsonObject = {};
  const add = (key: string, value: unknown, what: string): void => {
    const { error } = cardSchema.safeParse({ ...settings, [key]: value });
    if (error) notCopied(what, `${firstIssue(error, ["a2a", "agent_card"])}; write it there yourself`);
    else settings[key] = value;
  };
  for (const [key, value] of Object.entries(wantedSettings(card, capabilities))) {
    if (value === undefined || value === "") continue;
    if (!Array.isArray(value)) add(key, value, key);
    // One entry that does not fit must not take the rest of its list with it.
    else
      for (const item of value)
        add(key, [...((settings[key] ?? []) as unknown[]), item], `${item.id ?? item.uri ?? item} in ${key}`);
  }
  if (card.offersPush) notCopied("push notifications", "the sidecar sends them itself, to a2a.push.allowed_origins");
  if (card.hasExtendedCard) notCopied("the extended card", "the sidecar serves one card");
  if (card.declaresSchemes)
    notCopied(
      "its security schemes",
      "callers authenticate to the sidecar, and their credentials do not reach the agent",
    );
  return settings;
}
