import { isObject, type JsonObject } from "../lib/json/admit.ts";
import { withoutEmptyValues } from "./card.ts";
import { withoutCaseWrappers } from "./external-card.ts";

const REQUIRED_OF_CARD = {
  name: "",
  description: "",
  version: "",
  supportedInterfaces: [],
  capabilities: {},
  defaultInputModes: [],
  defaultOutputModes: [],
  skills: [],
};
const REQUIRED_OF_SKILL = { id: "", name: "", description: "", tags: [] };

/** A2A §8.4: signers leave out default values, such as an extension's `"required": false`. */
function withoutDefaults(card: JsonObject): unknown {
  const text = JSON.stringify(card, (name, value: unknown) =>
    name === "required" && value === false ? undefined : value,
  );
  return withoutEmptyValues(JSON.parse(text));
}

/** A2A §8.4.1 keeps a required member even when it is empty. With `served`, only those that were served come back. */
function withRequired(card: JsonObject, served?: JsonObject): JsonObject {
  const restore = (object: unknown, required: JsonObject, asServed: unknown): JsonObject => {
    const kept = Object.entries(required).filter(([name]) => !served || (isObject(asServed) && name in asServed));
    return { ...Object.fromEntries(kept), ...(object as JsonObject) };
  };
  const skills = (card.skills as unknown[] | undefined)?.map((skill, index) =>
    restore(skill, REQUIRED_OF_SKILL, (served?.skills as unknown[] | undefined)?.[index]),
  );
  return restore({ ...card, ...(skills && { skills }) }, REQUIRED_OF_CARD, served);
}

/**
 * What the signer of a served card may have signed, fullest first. The official SDKs pass a card through the proto
 * before they sign it, which drops members, so a form may hold less than was served. Some forms cannot be made from a
 * malformed card, which is why each is a function.
 */
export async function signedForms(served: JsonObject): Promise<(() => unknown)[]> {
  const { AgentCard } = await import("@a2a-js/sdk");
  const throughProto = (card: unknown): JsonObject => AgentCard.toJSON(AgentCard.fromJSON(card)) as JsonObject;
  const plain = (): JsonObject =>
    throughProto({ ...served, securitySchemes: withoutCaseWrappers(served.securitySchemes) });
  return [
    () => served,
    () => withoutDefaults(served),
    () => withRequired(plain(), served),
    () => withRequired(plain()),
    () => withoutEmptyValues(plain()),
    // The JavaScript SDK loses the schemes of a card that is in its own internal form.
    () => withoutEmptyValues(throughProto(served)),
  ];
}
