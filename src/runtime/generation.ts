import { writePeerFile } from "../access/peer-file.ts";
import type { Policy } from "../access/policy.ts";
import { identityOf } from "../config/derive.ts";
import type { Config } from "../config/load.ts";
import { InvitationDesk } from "../inbound/invitation-desk.ts";
import { externalRoutes } from "../inbound/routes.ts";
import { loopbackRoutes, type Readiness } from "../outbound/routes.ts";
import type { Router } from "../transport/router.ts";
import { type A2aParts, a2aParts } from "./a2a-parts.ts";
import { nativeParts } from "./native-parts.ts";
import { ownPeer } from "./own-peer.ts";
import type { Resources } from "./resources.ts";
import { type SharedParts, sharedParts } from "./shared-parts.ts";
import { configuredOf } from "./trust-sources.ts";

/** The sidecar under one configuration and one policy. A change builds a new one, and calls in progress keep theirs. */
export interface Generation {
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
  earlier: Generation | undefined;
  onPolicyWritten(): void;
}

export function replayProfileOf({ replay_protection }: Config): string {
  return replay_protection.deployment_profile ?? "development-memory";
}

function invitationDesk(
  { config, policy, resources, onPolicyWritten }: GenerationOptions,
  shared: SharedParts,
): InvitationDesk | undefined {
  const { trust, clock } = shared;
  const [stateDir, baseUrl] = [config.sidecar.state_dir, config.a2a?.public_base_url];
  if (!stateDir || !baseUrl) return undefined;
  return new InvitationDesk({
    ...shared,
    stateDir,
    baseUrl,
    lobby: resources.lobby,
    policy,
    configured: () => configuredOf(config, trust),
    ownPeerFile: () => writePeerFile(ownPeer(config, trust, clock.now()), identityOf(config)),
    onChange: onPolicyWritten,
  });
}

export function buildGeneration(options: GenerationOptions): Generation {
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
