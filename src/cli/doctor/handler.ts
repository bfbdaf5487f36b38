import type { BodyRules } from "../../a2a/answer.ts";
import { PROTOCOLS, type Protocol } from "../../a2a/protocol.ts";
import { signedHeaders } from "../../backends/handler.ts";
import { bodyRulesOf } from "../../config/derive.ts";
import type { Site } from "../context.ts";
import { type Finding, Findings } from "./finding.ts";
import { checkClock, NOT_A_MESSAGE, networkFix, type Probed, probe } from "./probe.ts";
import { type Question, taskQuestion } from "./protocol.ts";

const VERIFY = "Have the agent verify the pairing signature before anything else (verifyCall in the agent library)";

function isRefused({ status }: Probed): boolean {
  return status === 401 || status === 403;
}

interface Endpoint {
  area: string;
  setting: string;
  url: string;
  question: Question;
  maySign: boolean;
  /** Set for an agent that must be able to answer `question`. */
  speaks?: { protocol: Protocol; rules: BodyRules };
}

/** Asks the agent as its sidecar would. With `secret`, the request has a signed context that names the sidecar itself. */
function ask({ config, http }: Site, question: Question, secret?: Uint8Array): Promise<Probed | string> {
  const context = { "x-aac-caller": config.agent.spiffe_id, "x-aac-context-schema": "aac.a2a.doctor-context.v1" };
  const headers = secret ? signedHeaders(secret, question, context, Date.now()) : question.headers;
  return probe(http, question.url, { ca: config.sidecar.tls_ca_file?.content }, { ...question, headers });
}

/** Reports whether the agent answers in its protocol. Gives false if it speaks another, which explains all else. */
async function checkProtocol(
  site: Site,
  findings: Findings,
  { url, speaks }: Endpoint,
  answer: Probed | string,
): Promise<boolean> {
  if (!speaks || (typeof answer === "object" && isRefused(answer))) return true;
  const { protocol, rules } = speaks;
  const fault = typeof answer === "string" ? `no answer (${answer})` : answer.fault;
  if (!fault) {
    findings.ok("protocol", `it answers A2A ${protocol}`);
    return true;
  }
  const secret = site.config.sidecar.agent_invoke_auth?.secret_file.content;
  for (const other of PROTOCOLS.filter((one) => one !== protocol)) {
    const tried = await ask(site, taskQuestion(url, other, rules), secret);
    if (typeof tried === "string" || isRefused(tried) || tried.fault) continue;
    findings.add(
      "failed",
      "protocol",
      `it speaks A2A ${other}, not ${protocol}`,
      `Set a2a.agent_protocol: "${other}".`,
    );
    return false;
  }
  if (typeof answer === "object" && isWrongPath(answer)) return true;
  const fix = "Have it answer a request for an unknown task with the error -32001, or correct a2a.agent_protocol.";
  findings.add("failed", "protocol", `it gives ${fault} to a GetTask in A2A ${protocol}`, fix);
  return true;
}

function isWrongPath({ status }: Probed): boolean {
  return [404, 405].includes(status) || Math.floor(status / 100) === 3;
}

/** Sends a harmless request without the pairing signature and then, if `maySign`, with it. */
async function checkHandler(site: Site, endpoint: Endpoint): Promise<Finding[]> {
  const { config } = site;
  const { area, setting, url, question, maySign } = endpoint;
  const findings = new Findings(area);
  /** An A2A server may report the unknown task under an HTTP error status. */
  const isA2aAnswer = ({ fault }: Probed): boolean => question.faultOf !== undefined && fault === undefined;
  const { pathname: path, origin, hostname } = new URL(url);
  const secret = maySign ? config.sidecar.agent_invoke_auth?.secret_file : undefined;

  const unsigned = await ask(site, question);
  if (typeof unsigned === "string") {
    const fix =
      unsigned === "ECONNREFUSED"
        ? `Start the agent, or correct ${setting}. \`aac-sidecar echo\` is a stand-in.`
        : networkFix(unsigned, "Put that CA in sidecar.tls_ca_file.");
    findings.add("failed", "reach", `${origin} does not answer (${unsigned})`, fix);
    return findings.all;
  }
  const signed = secret && (await ask(site, question, secret.content));
  const answer = typeof signed === "object" ? signed : unsigned;
  if (!(await checkProtocol(site, findings, endpoint, signed ?? unsigned))) return findings.all;
  if (isWrongPath(answer) && !isA2aAnswer(answer)) {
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
  else if (unsigned.status >= 300 && !isA2aAnswer(unsigned)) {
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
  const endpoints: Endpoint[] = [];
  if (a2a?.local_handler_url) {
    const { local_handler_url: url, agent_protocol: protocol } = a2a;
    const rules = bodyRulesOf(a2a);
    const isServer = rules.capabilities.openTasks && !rules.capabilities.hostsTasks;
    endpoints.push({
      area: "handler",
      setting: "a2a.local_handler_url",
      url,
      question: taskQuestion(url, protocol, rules),
      maySign: signAll || isServer,
      speaks: isServer ? { protocol, rules } : undefined,
    });
  }
  if (sidecar.agent_invoke_url) {
    const url = sidecar.agent_invoke_url;
    const question = { url, headers: { "content-type": "application/json" }, body: NOT_A_MESSAGE };
    endpoints.push({ area: "native handler", setting: "sidecar.agent_invoke_url", url, question, maySign: signAll });
  }
  return (await Promise.all(endpoints.map((endpoint) => checkHandler(site, endpoint)))).flat();
}
