import { type ConnectOptions, type HttpClient, type HttpRequest, networkErrorName } from "../../http/client.ts";
import { codeOf } from "../../lib/errors.ts";
import { Lifetime } from "../../lib/lifetime.ts";
import type { Findings } from "./finding.ts";

const TIMEOUT_MS = 10_000;
/** Clock skew at which proofs and pairing signatures are refused, and at which `doctor` starts to warn. */
const SKEW_SECONDS = { refused: 30, worrying: 10 };

/** A body that no JSON parser accepts, so that nothing can take it for a message. */
export const NOT_A_MESSAGE = Buffer.from("aac-sidecar doctor");

export interface Probed {
  status: number;
  /** How far the server's clock is ahead of ours, if it sent a `Date`. */
  skewSeconds: number | undefined;
  /** What the request's `faultOf` found wrong with the answer. */
  fault?: string;
}

/** Runs one exchange within the time that `doctor` allows it, and drops whatever is left of its answer. */
export async function withinTime<T>(exchange: (lifetime: Lifetime) => Promise<T>): Promise<T> {
  const lifetime = new Lifetime().endAfter(TIMEOUT_MS, () => Object.assign(new Error(), { code: "ETIMEDOUT" }));
  try {
    return await exchange(lifetime);
  } finally {
    lifetime.end(new Error("the probe has ended"));
  }
}

/** Resolves to the name of the network error if there is no answer. */
export function probe(
  http: HttpClient,
  url: string,
  connect: ConnectOptions,
  request: HttpRequest & { faultOf?(response: Response): Promise<string | undefined> } = {},
): Promise<Probed | string> {
  return withinTime(async (lifetime) => {
    try {
      const response = await http.request(url, connect, request, lifetime);
      const { status, headers } = response;
      // The header is written just before the answer leaves, and drops the fraction of its second.
      const skew = Math.trunc((Date.parse(headers.get("date") ?? "") + 500 - Date.now()) / 1000);
      return { status, skewSeconds: Number.isNaN(skew) ? undefined : skew, fault: await request.faultOf?.(response) };
    } catch (error) {
      return codeOf(lifetime.reason) ?? networkErrorName(error);
    }
  });
}

/** What to do about a network error. `trustFix` says how this server's CA comes to be trusted. */
export function networkFix(name: string, trustFix: string): string {
  const fixes: [RegExp, string][] = [
    [/ENOTFOUND|EAI_AGAIN/, "Correct the host name, or this host's DNS."],
    [/ECONNREFUSED/, "Nothing listens there. Have it started, or correct the port."],
    [/ALTNAME/, "Its certificate is for another name. Call it by that name, or have the certificate reissued."],
    [/CERT_HAS_EXPIRED/, `Its certificate or CA has expired. Have its operator renew it. If it is the CA: ${trustFix}`],
    [/CERT_NOT_YET_VALID/, "Its certificate is not valid yet. Check the clocks of both hosts."],
    [/CERT|ISSUER|SIGNATURE|INVALID_CA/, `Its certificate is from a CA that is not trusted. ${trustFix}`],
    [/PROXY/, "The proxy refused the connection. Check the destination's proxy setting and the proxy's rules."],
  ];
  const other =
    "Check the URL's scheme and port, and any firewall. Behind a corporate proxy, set the destination's proxy.";
  return fixes.find(([pattern]) => pattern.test(name))?.[1] ?? other;
}

export function checkClock(findings: Findings, { skewSeconds }: Probed): void {
  if (skewSeconds === undefined) {
    findings.add("warning", "clock", "it does not say its time", "Check that both hosts run NTP.");
    return;
  }
  const size = Math.abs(skewSeconds);
  const message =
    size <= 1 ? "its clock agrees with ours" : `its clock is ${size} s ${skewSeconds > 0 ? "ahead of" : "behind"} ours`;
  const fix = `Turn on NTP on both hosts (timedatectl set-ntp true). Calls fail beyond ${SKEW_SECONDS.refused} s.`;
  if (size < SKEW_SECONDS.worrying) findings.ok("clock", message);
  else findings.add(size < SKEW_SECONDS.refused ? "warning" : "failed", "clock", message, fix);
}
