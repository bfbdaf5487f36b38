import { capabilitiesOf } from "../a2a/capabilities.ts";
import { PresenterRefused } from "../authority/verifier.ts";
import { Authorizer } from "../authz/authorizer.ts";
import { PolicyIndex } from "../authz/policy-index.ts";
import { type Principal, workloadPrincipal } from "../authz/principal.ts";
import { accessOf } from "../config/derive.ts";
import { refusalResponse } from "../http/responses.ts";
import { Refusal } from "../lib/errors.ts";
import { isFor } from "../store/policy-agents.ts";
import type { Policy } from "../store/policy-schema.ts";
import type { RegisteredAgent } from "./registered-agent.ts";
import type { AgentRegistry } from "./registry.ts";

/** Whether a request presents an API key or an access token. */
export function hasBearerCredential({ headers }: Request): boolean {
  return headers.has("x-api-key") || headers.get("authorization")?.slice(0, 6).toLowerCase() === "bearer";
}

/** Says who a caller is and which agents it may reach, for the site as a whole and without opening any agent. */
export class Reach {
  constructor(
    private readonly agents: AgentRegistry,
    private readonly policy: () => Policy | undefined,
  ) {}

  /** Keys, providers and trust are the site's, so the first agent can verify a credential for any agent. */
  async identify(request: Request): Promise<Principal> {
    const { authenticator, authorizer } = (await this.agents.first.use()).snapshot.api.agent;
    authorizer.assertPolicyReadable();
    try {
      return await authenticator.workloadOrKey(request);
    } catch (error) {
      if (error instanceof PresenterRefused) return workloadPrincipal(error.grant);
      throw error;
    }
  }

  /** Whether the agent admits this caller. */
  admits(entry: RegisteredAgent, principal: Principal): boolean {
    const { config } = entry;
    // The holder of a key for an agent with broken settings is told that it is unavailable.
    if (!config) return principal.kind === "key" && isFor(principal.key, entry.id);
    if (principal.kind !== "workload" && !capabilitiesOf(config.a2a?.profile).bearerCallers) return false;
    try {
      new Authorizer(config.agent.spiffe_id, accessOf(config), this.policy(), entry.services.trust, entry.id).admit(
        principal,
      );
      return true;
    } catch (error) {
      if (error instanceof Refusal) return false;
      throw error;
    }
  }

  isDiscoverable(entry: RegisteredAgent): boolean {
    const policy = this.policy();
    return entry.config?.access?.discoverable === true && !!policy && !PolicyIndex.of(policy).isSuspended(entry.id);
  }

  /**
   * The answer for a key or a token at `/agents/NAME`. Unless the agent admits the caller, it depends on the credential
   * alone, so it is the same for an agent that the caller may not reach as for one that does not exist.
   */
  async conceal(request: Request, entry: RegisteredAgent | undefined, response: Response): Promise<Response> {
    try {
      const principal = await this.identify(request);
      if (entry && this.admits(entry, principal)) return response;
      throw new Refusal("ERR_ROUTE_NOT_FOUND");
    } catch (error) {
      await response.body?.cancel();
      return refusalResponse(Refusal.from(error));
    }
  }
}
