import { randomUUID } from "node:crypto";
import { signPairing } from "../../client/pairing.ts";
import type { Site } from "../context.ts";
import { type Finding, Findings } from "./finding.ts";
import { checkClock, NOT_A_MESSAGE, networkFix, type Probed, probe } from "./probe.ts";

const VERIFY = "Have the agent verify the pairing signature before anything else (verifyCall in the agent library)";

function isRefused({ status }: Probed): boolean {
  return status === 401 || status === 403;
}

interface Endpoint {
  area: string;
  setting: string;
  url: string;
  body: Buffer;
  maySign: boolean;
}

/** Sends a harmless request without the pairing signature and then, if `maySign`, with it. */
async function checkHandler(
  { config, http }: Site,
  { area, setting, url, body, maySign }: Endpoint,
): Promise<Finding[]> {
  const findings = new Findings(area);
  const { pathname: path, origin, hostname } = new URL(url);
  const headers = { "content-type": "application/json", "a2a-version": "1.0" };
  const secret = maySign ? config.sidecar.agent_invoke_auth?.secret_file : undefined;
  const ask = (given: Record<string, string>): Promise<Probed | string> =>
    probe(http, url, { ca: config.sidecar.tls_ca_file?.content }, { headers: given, body });

  const unsigned = await ask(headers);
  if (typeof unsigned === "string") {
    const fix =
      unsigned === "ECONNREFUSED"
        ? `Start the agent, or correct ${setting}. \`aac-sidecar echo\` is a stand-in.`
        : networkFix(unsigned, "Put that CA in sidecar.tls_ca_file.");
    findings.add("failed", "reach", `${origin} does not answer (${unsigned})`, fix);
    return findings.all;
  }
  const signed = secret && (await ask(signPairing(secret.content, { path, headers, body }, Date.now())));
  const answer = typeof signed === "object" ? signed : unsigned;
  if ([404, 405].includes(answer.status) || Math.floor(answer.status / 100) === 3) {
    const fix = `Set ${setting} to the exact path at which the agent takes a POST. Redirects are not followed.`;
    findings.add("failed", "reach", `${origin}${path} answers HTTP ${answer.status}`, fix);
    return findings.all;
  }
  findings.ok("reach", `${origin}${path} answers`);

  if (secret && typeof signed === "object" && isRefused(signed)) {
    const fix = `Give the agent the secret in ${secret.path}, and restart it. If it also requires a caller's headers, which this probe lacks, confirm with a real call.`;
    findings.add("failed", "pairing", `it refuses this sidecar's signature (HTTP ${signed.status})`, fix);
    checkClock(findings, signed);
  } else if (typeof signed === "object" && isRefused(unsigned)) {
    findings.ok("pairing", "it accepts this sidecar's signature");
  }

  if (isRefused(unsigned))
    findings.ok("unsigned", `it refuses unsigned calls${maySign ? "" : " (--signed tries the pairing secret too)"}`);
  else if (unsigned.status >= 300) {
    const message = `it answers an unsigned call with HTTP ${unsigned.status} instead of 401, so it may not check signatures`;
    findings.add("warning", "unsigned", message, `${VERIFY}.`);
  } else {
    // A stock A2A server knows nothing of pairing, and is kept private by its address alone.
    const isStock = config.a2a?.profile === "full" && /^(127\.[\d.]+|\[::1\]|localhost)$/.test(hostname);
    const message = "it accepts unsigned calls, so whatever can reach its port can bypass the sidecar";
    const fix = isStock ? `${VERIFY}, or bind it to loopback on a host with no other users.` : `${VERIFY}.`;
    findings.add(isStock ? "warning" : "failed", "unsigned", message, fix);
  }
  return findings.all;
}

/**
 * Only an A2A server is sure to cope with a signed request that holds no message. Any other handler may assume that
 * every signed request is a real message, so it gets a signed probe only with `signAll`.
 */
export async function checkHandlers(site: Site, signAll: boolean): Promise<Finding[]> {
  const { a2a, sidecar } = site.config;
  const id = `doctor-${randomUUID()}`;
  const endpoints = [
    {
      area: "handler",
      setting: "a2a.local_handler_url",
      url: a2a?.local_handler_url,
      body: Buffer.from(JSON.stringify({ jsonrpc: "2.0", id, method: "GetTask", params: { id } })),
      maySign: signAll || a2a?.profile === "full",
    },
    {
      area: "native handler",
      setting: "sidecar.agent_invoke_url",
      url: sidecar.agent_invoke_url,
      body: NOT_A_MESSAGE,
      maySign: signAll,
    },
  ];
  const found = await Promise.all(
    endpoints.map(({ url, ...rest }) => (url ? checkHandler(site, { url, ...rest }) : [])),
  );
  return found.flat();
}
