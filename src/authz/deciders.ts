import { providerOf, subjectsCovering } from "../identity/provider-names.ts";
import { isSpiffeId } from "../identity/spiffe.ts";
import type { DeciderNames } from "../store/deciders.ts";
import type { HostedTask, Waiting } from "../store/hosted-tasks.ts";
import { KEY_NAME } from "../store/policy-schema.ts";
import { splitOwner } from "./principal.ts";

/** The decider who stands for whoever can run the `approval` commands. No caller has this name. */
export const OPERATOR = "operator";
export const MAX_DECIDERS = 32;
export const DECIDER_RULE = "key:NAME, idp:NAME/SUB, idp:NAME/*, a SPIFFE ID or operator";

export function isDecider(text: string): boolean {
  if (text.startsWith("key:")) return KEY_NAME.test(text.slice(4));
  return text === OPERATOR || providerOf(text) !== undefined || isSpiffeId(text);
}

export function deciderNames(caller: string): DeciderNames {
  const [, pattern = caller] = subjectsCovering(caller);
  return [caller, pattern];
}

/** Whether an approval lists this caller or the operator. A task's own requester never counts as listed. */
export function listsDecider({ owner }: Pick<HostedTask, "owner">, { deciders = [] }: Waiting, name: string): boolean {
  return name !== splitOwner(owner)[0] && deciderNames(name).some((subject) => deciders.includes(subject));
}
