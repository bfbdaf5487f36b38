import { externalRoutes } from "../api/external-routes.ts";
import { InvitationRoute } from "../api/invitations/route.ts";
import { loopbackRoutes, type Readiness } from "../api/local/routes.ts";
import type { Router } from "../api/router.ts";
import { identityOf } from "../config/derive.ts";
import type { Config } from "../config/load.ts";
import { ownPeer } from "../config/own-peer.ts";
import { configuredOf } from "../host/trust-sources.ts";
import { writePeerFile } from "../peers/peer-file.ts";
import type { Policy } from "../store/policy.ts";
import { type A2aParts, a2aParts } from "./a2a-parts.ts";
import { nativeParts } from "./native-parts.ts";
import { type SharedParts, sharedParts } from "./shared-parts.ts";
import type { Resources } from "./state.ts";

/** The sidecar under one configuration and one policy. A change builds a new one, and calls in progress keep theirs. */
export interface AgentSnapshot {
  shared: SharedParts;
  a2a: A2aParts | undefined;
  external: Router;
  loopback: Router;
}

export interface GenerationOptions {
  config: Config;
  /** Undefined while the policy file cannot be read. */
  policy: Policy | undefined;
  resources: Resources;
  trustedRelays: readonly string[];
  earlier: AgentSnapshot | undefined;
  onPolicyWritten(): void;
}

export function replayProfileOf({ replay_protection }: Config): string {
  return replay_protection.deployment_profile ?? "development-memory";
}

function invitationDesk(
  { config, policy, resources, onPolicyWritten }: GenerationOptions,
  shared: SharedParts,
): InvitationRoute | undefined {
  const { trust, clock } = shared;
  const [stateDir, baseUrl] = [config.sidecar.state_dir, config.a2a?.public_base_url];
  if (!stateDir || !baseUrl) return undefined;
  return new InvitationRoute({
    ...shared,
    stateDir,
    baseUrl,
    preAuthBodies: resources.preAuthBodies,
    policy,
    configured: () => configuredOf(config, trust),
    ownPeerFile: () => writePeerFile(ownPeer(config, trust, clock.now()), identityOf(config)),
    onChange: onPolicyWritten,
  });
}

export function buildGeneration(options: GenerationOptions): AgentSnapshot {
  const { config, policy, resources, trustedRelays, earlier } = options;
  const { calls, metrics, events, hosted, replay } = resources;
  const shared = sharedParts(config, policy, resources, trustedRelays);
  const a2a = config.a2a && a2aParts(config, config.a2a, resources, shared);
  if (a2a) a2a.card = a2a.card.orUnchanged(earlier?.a2a?.card);
  const readiness = async (): Promise<Readiness> => ({
    status: (await replay.ready()) ? "ready" : "not_ready",
    replay_backend: config.replay_protection.backend,
    replay_profile: replayProfileOf(config),
  });
  return {
    shared,
    a2a,
    external: externalRoutes({
      calls,
      ...nativeParts(config, resources, shared),
      ingress: a2a?.ingress,
      card: a2a?.card,
      invitations: invitationDesk(options, shared),
    }),
    loopback: loopbackRoutes({
      calls,
      metrics,
      readiness,
      events,
      desk: a2a?.desk,
      sending: a2a?.sending,
      hostedTasks: hosted?.tasks,
    }),
  };
}
