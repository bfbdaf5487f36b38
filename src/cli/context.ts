import {
  parseTrustedRelay,
  TRUSTED_RELAY_FORM,
  TRUSTED_RELAY_HINT,
  type TrustedRelay,
} from "../authority/trusted-relays.ts";
import { Authorizer } from "../authz/authorizer.ts";
import { agentIdOf } from "../config/agent-config.ts";
import { policyPlaceOf } from "../config/database.ts";
import { accessOf } from "../config/derive.ts";
import { fileProblem } from "../config/file-fields.ts";
import { type Config, type PolicyHome, readConfig, readPolicyHome } from "../config/load.ts";
import { ConfigSource } from "../config/source.ts";
import { statePathsOf } from "../config/state-paths.ts";
import { TrustSources } from "../host/trust-sources.ts";
import { HttpClient } from "../http/client.ts";
import type { Trust } from "../identity/trust.ts";
import { systemClock } from "../lib/clock.ts";
import { OperatorError } from "../lib/errors.ts";
import { peersTrust } from "../peers/peers.ts";
import { fileLosses, type Loss } from "../store/lost-state.ts";
import { DESTINATION_NAME, DESTINATION_NAME_RULE, emptyPolicy, type Policy } from "../store/policy-schema.ts";
import { loadPolicy, type PolicyPlace } from "../store/policy-store.ts";
import { Log } from "../telemetry/log.ts";
import { type Input, type Option, tell, UsageError } from "./command.ts";
import { becomeOwnerOf } from "./site-owner.ts";

/** The flags for replacing the vendor's sidecar, which leave its configuration file as it is. */
export const MIGRATION_OPTIONS = {
  "trusted-relay": {
    value: TRUSTED_RELAY_FORM,
    repeats: true,
    help: "A SPIFFE ID that may present these tenants' chains without seals",
  },
  "shared-contexts": { help: "Pass on a unary handler's reply even if it names another tenant's context" },
  "forget-vendor-retries": { help: "Accept that dispatch ids in the vendor's state file could be sent again" },
} satisfies Record<string, Option>;

interface MigrationFlags {
  trustedRelays: TrustedRelay[];
  sharedContexts: boolean;
  forgetVendorRetries: boolean;
}

export function migrationFlags(input: Input): MigrationFlags {
  const trustedRelays = input.options("trusted-relay").map(parseTrustedRelay);
  if (!trustedRelays.every((relay) => relay !== undefined))
    throw new UsageError(`--trusted-relay takes ${TRUSTED_RELAY_HINT}.`);
  return {
    trustedRelays,
    sharedContexts: input.has("shared-contexts"),
    forgetVendorRetries: input.has("forget-vendor-retries"),
  };
}

/** Resolves to the name of the signal that asks the process to stop. */
export function untilStopped(): Promise<string> {
  return new Promise((resolve) => {
    for (const signal of ["SIGTERM", "SIGINT"]) process.once(signal, () => resolve(signal));
  });
}

export function policyHomeOf(input: Input): PolicyHome {
  return readPolicyHome(new ConfigSource(input.configPath));
}

export async function policyOf(place: PolicyPlace | undefined): Promise<Policy> {
  return (place && (await loadPolicy(place))) ?? emptyPolicy();
}

/** The SQLite files that the site's agents once had and have lost. */
export function lostFilesOf(config: Config): Loss[] {
  const place = policyPlaceOf(config);
  return place && !place.database ? fileLosses(place.inventory, statePathsOf(config, Date.now())) : [];
}

/** A configuration with the policy and trust that a sidecar running it would have. It binds and locks nothing. */
export interface Site {
  config: Config;
  policy: Policy;
  trust: Trust;
  http: HttpClient;
  log: Log;
}

/** With `offline`, polled trust is not fetched. */
export async function openSite(configPath: string, { offline = false } = {}): Promise<Site> {
  // `Input.configPath` does not cover a second site or a piped configuration, so drop privileges here too.
  becomeOwnerOf(configPath);
  const config = readConfig(configPath);
  if (config.sidecar.state_dir) becomeOwnerOf(config.sidecar.state_dir);
  const policy = await policyOf(policyPlaceOf(config));
  const http = new HttpClient();
  const log = new Log("warn", systemClock, (line) => tell(line.trimEnd()));
  const sources = new TrustSources({ http, log, clock: systemClock });
  sources.configure(config, !offline);
  sources.trust.setPeers(peersTrust(policy.peers));
  sources.trust.setWithdrawals(policy.withdrawals);
  await sources.fetched();
  return { config, policy, trust: sources.trust, http, log };
}

export function authorizerOf({ config, policy, trust }: Site): Authorizer {
  return new Authorizer(config.agent.spiffe_id, accessOf(config), policy, trust, agentIdOf(config));
}

/** Reads a file that the command line names. Any error is rethrown with the file's name. */
export function readNamedFile<T>(path: string, read: (path: string) => T): T {
  try {
    return read(path);
  } catch (error) {
    throw new OperatorError(`${fileProblem(path, error)}.`);
  }
}

export function nameOption(input: Input): string | undefined {
  return input.parsed("name", DESTINATION_NAME_RULE, (name) => DESTINATION_NAME.exec(name)?.[0]);
}

export function emailOption(input: Input, name: string): string | undefined {
  return input.parsed(
    name,
    "an email address",
    (text) => /^[^\s@\p{Cc}]{1,64}@[^\s@\p{Cc}]{1,180}\.[^\s@\p{Cc}]{2,63}$/u.exec(text)?.[0],
  );
}
