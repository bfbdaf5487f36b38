import { loopbackUrlOf } from "../../config/derive.ts";
import type { Site } from "../context.ts";
import { type Finding, Findings } from "./finding.ts";
import { probe } from "./probe.ts";

/** Whether the running sidecar serves an added agent. Nothing is reported if the sidecar itself does not answer. */
export async function checkServed({ config, http }: Site): Promise<Finding[]> {
  const findings = new Findings("sidecar");
  const loopback = loopbackUrlOf(config);
  const answer = await probe(http, `${loopback}/healthz`, {});
  if (typeof answer === "string") return [];
  if (answer.status === 200) findings.ok("ready", `it is served at ${loopback}`);
  else
    findings.add("failed", "ready", `${loopback} answers HTTP ${answer.status}`, "The sidecar's log names the cause.");
  return findings.all;
}

/** Puts an added agent's name on its findings, and leaves out those about shared files that were already reported. */
export function ofAgent(name: string, findings: readonly Finding[], sites: readonly Finding[]): Finding[] {
  const isShared = (one: Finding): boolean =>
    ["configuration", "files", "certificates"].includes(one.area) &&
    !one.message.startsWith("agent.") &&
    sites.some(({ area, message }) => area === one.area && message === one.message);
  return findings.filter((one) => !isShared(one)).map((one) => ({ ...one, area: `agent ${name}: ${one.area}` }));
}
