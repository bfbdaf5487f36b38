import * as z from "zod";
import type { Human } from "./issuer.ts";

/** The issuer for a chain that no person asked for, and that the agent starts on its own account. */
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

export function agentAsHuman(spiffeId: string): Human {
  return { iss: AGENT_ISSUER, sub: spiffeId, auth_time_unix_seconds: 0 };
}
