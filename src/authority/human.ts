import * as z from "zod";
import type { Human } from "./issuer.ts";

/** The `iss` of a chain that the agent starts by itself, with no person behind it. */
const AGENT_ISSUER = "https://agent.invalid";

const claim = z.string().min(1).max(2048);

export const humanSchema: z.ZodType<Human> = z.strictObject({
  iss: claim,
  sub: claim,
  auth_time_unix_seconds: z.int().min(0),
});

export function isOidcIssuer(iss: string): boolean {
  return /^https:\/\/[^\s/?#@]+(\/[^\s?#]*)?$/.test(iss) && URL.canParse(iss);
}

/** Whether it names someone, as opposed to standing for the agent itself. */
export function isPerson({ iss }: Human): boolean {
  return iss !== AGENT_ISSUER;
}

export function agentAsHuman(spiffeId: string): Human {
  return { iss: AGENT_ISSUER, sub: spiffeId, auth_time_unix_seconds: 0 };
}
