import { loopbackUrlOf } from "../../config/derive.ts";
import type { Warning } from "../../host/admin/documents.ts";
import { messageOf } from "../../lib/errors.ts";
import { LIMITS } from "../../limits/catalogue.ts";
import { AdminClient, NotRunning } from "../admin/client.ts";
import type { Site } from "../context.ts";
import { type Finding, Findings } from "./finding.ts";
import { withinTime } from "./probe.ts";

/** A sidecar without a state folder has no admin socket. Its metrics name the same limits, without the figures. */
async function fromMetrics({ config, http }: Site): Promise<Warning[] | undefined> {
  const text = await withinTime(async (lifetime) => {
    const response = await http.request(`${loopbackUrlOf(config)}/metrics`, {}, {}, lifetime);
    return response.text();
  }).catch(() => "");
  if (!text.includes("aac_limit_near")) return undefined;
  const lines = text.split("\n");
  return Object.entries(LIMITS)
    .filter(([name]) => lines.includes(`aac_limit_near{limit="${name}"} 1`))
    .map(([check, { counts, advice }]) => ({ check, message: `${counts}: near the limit.`, advice }));
}

/** What the running sidecar is near the limit of. `agent` leaves out the limits of the other agents. */
export async function checkLimits(site: Site, agent: string | undefined): Promise<Finding[]> {
  const findings = new Findings("limits");
  const stateDir = site.config.sidecar.state_dir;
  let warnings: Warning[] | undefined;
  try {
    warnings = await (stateDir ? new AdminClient(stateDir).get<Warning[]>("/v1/limits", { agent }) : fromMetrics(site));
  } catch (error) {
    // A sidecar that is not running is reported by `checkSidecar`.
    if (!(error instanceof NotRunning)) findings.add("warning", "limits", "they could not be read", messageOf(error));
  }
  if (warnings?.length === 0) findings.ok("limits", "nothing is near a limit");
  for (const { check, agent: name, message, advice = "" } of warnings ?? [])
    findings.add("warning", check, name ? `${name}: ${message}` : message, advice);
  return findings.all;
}
