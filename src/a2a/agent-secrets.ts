// Finds an agent's pairing secret and local token in a text. A model can be talked into quoting its own files or environment.
import { localToken } from "../client/pairing.ts";

/** The time that a search takes reveals how much of its pattern matched, so the pattern holds only this much of a secret. */
const SEARCHED_CHARS = 8;

/** Names the secret that a text holds, if it holds one. */
export type SecretFinder = (text: string) => string | undefined;

/** Whether `text` has `secret` at `at`. It takes the same time wherever the two differ. */
function standsAt(text: string, at: number, secret: string): boolean {
  if (at + secret.length > text.length) return false;
  let difference = 0;
  for (let index = 0; index < secret.length; index++)
    difference |= text.charCodeAt(at + index) ^ secret.charCodeAt(index);
  return difference === 0;
}

export function agentSecretFinder(pairingSecrets: readonly Uint8Array[]): SecretFinder {
  const secrets = pairingSecrets.flatMap((secret) => [
    { what: "the agent's pairing secret", value: Buffer.from(secret).toString() },
    { what: "the agent's local token", value: localToken(secret) },
  ]);
  const shortest = Math.min(...secrets.map(({ value }) => value.length));
  const starts = new RegExp(secrets.map(({ value }) => RegExp.escape(value.slice(0, SEARCHED_CHARS))).join("|"), "g");
  return (text) => {
    if (text.length < shortest) return undefined;
    starts.lastIndex = 0;
    for (let start = starts.exec(text); start; start = starts.exec(text)) {
      const { index } = start;
      const found = secrets.find(({ value }) => standsAt(text, index, value));
      if (found) return found.what;
      starts.lastIndex = index + 1;
    }
    return undefined;
  };
}
