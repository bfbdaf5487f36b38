import type { KeyObject } from "node:crypto";
import { existsSync } from "node:fs";
import { join, resolve } from "node:path";
import { A2A_PATH } from "../a2a/card.ts";
import { agentFolder, agentNameOf, readAgentConfig } from "../config/agent-config.ts";
import { credentialFaults } from "../config/credentials.ts";
import { loopbackUrlOf } from "../config/derive.ts";
import { readCertificates } from "../config/file-fields.ts";
import type { Config } from "../config/load.ts";
import { ConfigError } from "../config/source.ts";
import { agentStateFolder } from "../config/state-paths.ts";
import { agentPrefix, basePathOf, RESERVED_SEGMENTS } from "../http/agent-path.ts";
import type { CertificateAuthority } from "../identity/issue.ts";
import { isSpiffeId, type SpiffeId, trustDomainOf } from "../identity/spiffe.ts";
import { messageOf, OperatorError } from "../lib/errors.ts";
import { reservationOf } from "../peers/names.ts";
import { AGENT_NAME, AGENT_NAME_RULE, type Policy } from "../store/policy-schema.ts";
import { changePolicy } from "../store/policy-store.ts";
import { agentFiles, writeAgentFolder } from "./agent/files.ts";
import { eachAgent } from "./agent-options.ts";
import { type Command, type Input, shellWord, tell, UsageError } from "./command.ts";
import { openSite, policyHomeOf, readNamedFile, type Site } from "./context.ts";
import { describeAgent } from "./init/describe-agent.ts";
import { freePort, handlerOption } from "./init/plan.ts";
import { readCaKey } from "./renew/reissue.ts";
import { SITE_FILES } from "./site-files.ts";

/** Throws unless the site can have an agent with this name and this identity. */
function checkFree(name: string, spiffeId: string, policy: Policy, site: Config): void {
  const earlier = policy.agents.find((agent) => agent.name === name || agent.spiffe_id === spiffeId);
  const peers = [...policy.peers, ...policy.outside_agents];
  const problems: [unknown, string][] = [
    [earlier?.removed_at, "belonged to an agent that was removed, and peers may still grant it that agent's access"],
    [
      earlier || name === agentNameOf(site) || spiffeId === site.agent.spiffe_id,
      "already belongs to an agent of this site",
    ],
    [
      existsSync(agentStateFolder(site.sidecar.state_dir ?? "", name)),
      "has an earlier agent's tasks and records in the state folder, which a new agent must not get",
    ],
    [name === "all" || RESERVED_SEGMENTS.includes(name), "is a reserved word"],
    [basePathOf(site.a2a?.public_base_url) === agentPrefix(name), "would be served at the site's own public path"],
    [Object.hasOwn(site.destinations, name) || peers.some((peer) => peer.name === name), "is a destination's name"],
    [reservationOf(name, policy, Date.now()), "is reserved by an open invitation"],
    [policy.peers.some(({ peer }) => peer.spiffe_id === spiffeId), "is a peer's identity"],
  ];
  const [, problem] = problems.find(([applies]) => applies) ?? [];
  if (problem) throw new OperatorError(`${name} (${spiffeId}) ${problem}. Choose another name.`);
}

/** The CA that issued the first agent's identity, if this host has its key. */
function siteAuthority(site: Config, given: KeyObject | undefined): CertificateAuthority {
  const caFile = site.source.resolve(SITE_FILES.caCert);
  const certificate = existsSync(caFile) ? readNamedFile(caFile, readCertificates)[0] : undefined;
  if (!certificate || !site.agent.svid_cert_file.content[0].isIssuedBy(certificate)) {
    throw new OperatorError(
      "This site has its identity from another issuer. Get one there for the new agent, and add --svid-cert and --svid-key.",
    );
  }
  return { certificate, key: given ?? readCaKey(site.source.resolve(SITE_FILES.caKey)) };
}

function ownIdentity(input: Input): { cert: string; key: string; id: string } | undefined {
  const [cert, key] = [input.option("svid-cert"), input.option("svid-key")];
  if (!cert && !key) return undefined;
  if (!cert || !key) throw new UsageError("--svid-cert and --svid-key go together.");
  const id = readNamedFile(cert, readCertificates)[0].uris.find(isSpiffeId);
  if (!id) throw new OperatorError(`${cert} names no SPIFFE ID. Supply an X.509 SVID.`);
  return { cert: resolve(cert), key: resolve(key), id };
}

/** The agent must be able to serve, and peers that trust the site must accept its certificates. */
function checkNewAgent({ config: site, trust }: Site, name: string): Config {
  try {
    const config = readAgentConfig(site, name);
    for (const [setting, fault] of credentialFaults(config, trust, Date.now()))
      if (setting.startsWith("agent.")) throw new OperatorError(`${setting}: ${fault}.`);
    return config;
  } catch (error) {
    const faults = error instanceof ConfigError && error.problems.map(({ key, message }) => `${key}: ${message}.`);
    throw new OperatorError(`Nothing was made. ${faults ? faults.join("\n") : messageOf(error)}`);
  }
}

export const agentAdd: Command = {
  arguments: ["NAME"],
  options: {
    handler: { value: "URL", help: "The agent's A2A endpoint (default: none in the hosted profile, else a free port)" },
    profile: { value: "PROFILE", help: "unary, full or hosted (default: the site's)" },
    "ca-key": { value: "FILE", help: "The CA's key (default: keep/ca.key beside the configuration)" },
    "svid-cert": { value: "FILE", help: "An identity from the site's own issuer or SPIRE, with --svid-key" },
    "svid-key": { value: "FILE", help: "The private key of --svid-cert" },
  },
  async run(input) {
    const name = input.arg(0);
    if (!AGENT_NAME.test(name)) throw new UsageError(`NAME takes ${AGENT_NAME_RULE}.`);
    input.refuseTogether("ca-key", "svid-cert");
    const [own, caKey] = [ownIdentity(input), input.parsed("ca-key", "a file", readCaKey)];
    const home = policyHomeOf(input);
    const site = await openSite(input.configPath, { offline: true });
    const { config } = site;
    if (!config.a2a) throw new OperatorError("The configuration has no a2a block, so agents have no address. Add one.");
    const profile = input.choice("profile", ["unary", "full", "hosted"]) ?? config.a2a.profile;
    const given = handlerOption(input, profile);
    const handler = given === "none" ? undefined : (given ?? `http://127.0.0.1:${freePort(portsOf(site))}${A2A_PATH}`);
    const spiffeId = (own?.id ?? `spiffe://${trustDomainOf(config.agent.spiffe_id)}/agents/${name}`) as SpiffeId;
    checkFree(name, spiffeId, site.policy, config);

    const issuer = own ?? siteAuthority(config, caKey);
    const { card, protocol } = await describeAgent({ name, handler, hasOwnAgent: given !== undefined, profile });
    const described = { agent_protocol: profile === "unary" ? undefined : protocol, agent_card: card };
    const folder = agentFolder(config.source.path, name);
    const files = await agentFiles({ name, spiffeId, profile, handler, described, issuer }, config);
    await writeAgentFolder(folder, files, async () => {
      checkNewAgent(site, name);
      await changePolicy(home, (policy) => {
        checkFree(name, spiffeId, policy, config);
        policy.agents.push({ name, spiffe_id: spiffeId, added_at: new Date().toISOString() });
      });
    });

    const [url, loopbackUrl] = [config.a2a.public_base_url, loopbackUrlOf(config)].map(
      (base) => base + agentPrefix(name),
    );
    input.result(
      { name, folder, spiffe_id: spiffeId, url, loopback_url: loopbackUrl, handler_url: handler },
      `Added ${name}: ${spiffeId} at ${url}`,
    );
    tell(`Give the agent the folder ${join(folder, "agent")} and the sidecar's address, ${loopbackUrl}`);
    if (handler && !given) tell(`Try it: aac-sidecar echo --as ${name} -config ${shellWord(input.configPath)}`);
  },
};

/** The local ports that the site has given out, though nothing may listen on them yet. */
function portsOf(site: Site): Set<number> {
  const { sidecar } = site.config;
  const handlers = eachAgent(site).map(({ config }) => Number(URL.parse(config?.a2a?.local_handler_url ?? "")?.port));
  return new Set([sidecar.external_port, sidecar.loopback_port, ...handlers]);
}
