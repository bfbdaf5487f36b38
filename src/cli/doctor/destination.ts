import { randomUUID } from "node:crypto";
import { agentAsHuman } from "../../authority/human.ts";
import { Issuer } from "../../authority/issuer.ts";
import type { Authorizer } from "../../authz/authorizer.ts";
import { agentNameOf } from "../../config/agent-config.ts";
import { identityOf } from "../../config/derive.ts";
import { DeliveryFailure, deliver } from "../../egress/delivery.ts";
import { ExternalAgents } from "../../egress/external-agents.ts";
import { longestLived, parseCertificates } from "../../identity/certificate.ts";
import { trustDomainOf } from "../../identity/spiffe.ts";
import { systemClock } from "../../lib/clock.ts";
import { messageOf } from "../../lib/errors.ts";
import type { AacDestination, Destination, ExternalDestination } from "../../peers/destination.ts";
import { isClosed } from "../../peers/directions.ts";
import { addedAgents } from "../../store/policy-agents.ts";
import type { Direction } from "../../store/policy-schema.ts";
import { shellWord } from "../command.ts";
import type { Site } from "../context.ts";
import { checkExpiry } from "./certificates.ts";
import { type Finding, Findings } from "./finding.ts";
import { checkClock, NOT_A_MESSAGE, networkFix, type Probed, probe, withinTime } from "./probe.ts";

const HEADERS = { "content-type": "application/json", "a2a-version": "1.0" };
const ADD_US = "Run `aac-sidecar peer export`, and have its operator add that file with `aac-sidecar peer add`";

/** The peer could keep the probe's token, so it grants nothing useful. No later caveat can change these predicates. */
const PROBE_TERMS = {
  predicates: new Map([
    ["action", "aac-sidecar-doctor"],
    ["amount_max", "0"],
  ]),
  validForMs: 60_000,
};

function refusalFix(refusal: string, self: string): string {
  const fixes: [RegExp, string][] = [
    [/ERR_DPOP_TIME|ERR_TOKEN_EXPIRED|receiver's clock/, "Turn on NTP on both hosts."],
    [/ERR_UNKNOWN_TENANT_KEY/, `${ADD_US}, using --direction inbound.`],
    [
      /ERR_ROOT_SIGNATURE_INVALID|ERR_DPOP_CHAIN/,
      `Run \`aac-sidecar renew\`. If that is not it: ${ADD_US} --name NAME --replace.`,
    ],
    [
      /ERR_ACCESS_DENIED/,
      `Have its operator run \`aac-sidecar peer allow ${self} --direction inbound\`, or end a suspension.`,
    ],
    [
      /ERR_RECIPIENT_NOT_AUTHORIZED/,
      "Another agent answers there. Correct the URL or audience_pattern, or add its new peer file.",
    ],
    [/ERR_DPOP_HTU/, "Call it at the address on its Agent Card, or have its operator correct a2a.public_base_url."],
  ];
  return fixes.find(([pattern]) => pattern.test(refusal))?.[1] ?? "Have its operator run `aac-sidecar doctor`.";
}

/** One destination: what we hold about it, whether it can be reached, and whether it would take our call. */
export class DestinationCheck {
  private readonly findings: Findings;
  /** Tells the operator how to update our copy of this destination's CA. */
  readonly #updateAdvice: string;

  constructor(
    private readonly site: Site,
    private readonly authorizer: Authorizer,
    private readonly destination: Destination,
  ) {
    const { name, kind } = destination;
    this.findings = new Findings(`peer ${name}`);
    if (name in site.config.destinations) this.#updateAdvice = `Put its current CA in destinations.${name}.ca_file.`;
    else if (kind === "outside")
      this.#updateAdvice = `Add it again with \`aac-sidecar peer add URL --name ${name} --replace\`, naming its CA.`;
    else
      this.#updateAdvice = `Get a new peer file from it, and run \`aac-sidecar peer add FILE --name ${name} --replace\`.`;
  }

  async run(): Promise<Finding[]> {
    if (this.destination.kind === "aac") this.#checkOurTrust(this.destination);
    // A peer that we may not call is not contacted either.
    if (this.#isAllowed("outbound")) await this.#contact();
    return this.findings.all;
  }

  async #contact(): Promise<void> {
    const { destination, findings } = this;
    const isSidecar = destination.kind === "aac";
    const url = isSidecar ? destination.url : destination.cardUrl;
    const { origin, protocol } = new URL(url);
    const answer = await probe(
      this.site.http,
      url,
      destination.connect,
      isSidecar ? { headers: HEADERS, body: NOT_A_MESSAGE } : {},
    );
    if (typeof answer === "string") {
      findings.add(
        "failed",
        "reach",
        `${origin} cannot be reached (${answer})`,
        networkFix(answer, this.#updateAdvice),
      );
      return;
    }
    findings.ok(
      "reach",
      `${origin} answers ${protocol === "https:" ? "with a trusted TLS certificate" : "without TLS"}`,
    );
    if (isSidecar) {
      checkClock(findings, answer);
      await this.#checkTheirTrust(destination, answer);
    } else await this.#checkCard(destination);
  }

  #isAllowed(direction: Direction): boolean {
    const { authorizer, destination } = this;
    const isInbound = direction === "inbound" && destination.kind === "aac";
    const party = isInbound
      ? authorizer.workloadParty(destination.terms.audience)
      : authorizer.destinationParty(destination);
    const { allowed, reason, step } = authorizer.verdict(direction, party);
    const command =
      step === 1 ? "resume" : `peer allow ${shellWord(party.name)} --direction ${direction}${this.#forHint()}`;
    const calls = `calls ${isInbound ? "from" : "to"} it`;
    if (allowed) return true;
    const entry = this.site.policy.peers.find(({ peer }) => peer.spiffe_id === party.name);
    if (step === 5 && entry && isClosed(entry, direction, authorizer.agent))
      this.findings.ok(direction, `it was added without ${direction} calls, so our rules refuse ${calls}`);
    else {
      const fix = `If that is not meant, run \`aac-sidecar ${command}\`.`;
      this.findings.add("warning", direction, `our rules refuse ${calls} (${reason})`, fix);
    }
    return false;
  }

  /** On a site with several agents, a command that grants access must say which it is for. */
  #forHint(): string {
    return addedAgents(this.site.policy).length > 0 ? ` --for ${agentNameOf(this.site.config)}` : "";
  }

  #checkOurTrust({ terms, connect, tenantId }: AacDestination): void {
    const { findings, site } = this;
    const domain = trustDomainOf(terms.audience);
    const ca = longestLived(site.trust.authorities(domain));
    const tenant = tenantId ?? site.trust.tenantOf(domain);
    const fix = tenantId
      ? this.#updateAdvice
      : "Add its peer file, or put its CA in spiffe_bundles and its root key in trust_anchors.";
    if (ca) checkExpiry(findings, "our copy of its CA", ca, fix);
    const tlsCa = tenantId && connect.ca ? longestLived(parseCertificates(connect.ca)) : undefined;
    if (tlsCa && tlsCa.pem !== ca?.pem) checkExpiry(findings, "our copy of its TLS CA", tlsCa, this.#updateAdvice);
    if (!ca)
      findings.add("warning", "inbound", `we have no CA for ${domain}, so we refuse its calls and receipts`, fix);
    else if (tenant && site.trust.rootKeys(tenant).length === 0) {
      findings.add("warning", "inbound", `we have no root key of ${tenant}, so we refuse chains that it starts`, fix);
    } else if (this.#isAllowed("inbound")) findings.ok("inbound", "we trust it, and our rules let it call us");
  }

  /**
   * A sidecar authenticates and admits a caller before it reads the body. So real credentials with a body that is not
   * JSON get as far as the parser, and never to the agent.
   */
  async #checkTheirTrust({ url, connect, terms }: AacDestination, anonymous: Probed): Promise<void> {
    const { findings } = this;
    const { config, http } = this.site;
    const { id: tenantId, key_id: keyId = "", signing_key_file: root } = config.tenant;
    if (anonymous.status !== 401 && anonymous.status !== 403) {
      const message = `it answers a call without credentials with HTTP ${anonymous.status}, where a sidecar says 401`;
      const fix = "Check the destination's URL and path, and that the sidecar behind any proxy is running.";
      findings.add(anonymous.status === 400 || anonymous.status === 422 ? "warning" : "failed", "trust", message, fix);
      return;
    }
    if (!root) {
      const message = "whether it trusts us cannot be tried, as we start no chains";
      findings.add("warning", "trust", message, "Have its operator run `aac-sidecar doctor`.");
      return;
    }
    const identity = identityOf(config);
    const issuer = new Issuer({ tenantId, keyId, rootKey: root.content, identity, clock: systemClock });
    const grant = issuer.delegate(
      issuer.mint({ ...PROBE_TERMS, audience: identity.id }, agentAsHuman(identity.id)),
      { ...PROBE_TERMS, audience: terms.audience },
      new Map([["task_ref", `doctor-${randomUUID()}`]]),
    );
    const headers = { ...HEADERS, ...issuer.present(grant, url) };
    try {
      await withinTime((lifetime) =>
        deliver(http, { url, connect, headers, body: NOT_A_MESSAGE, isSidecar: true, lifetime }),
      );
    } catch (error) {
      if (!(error instanceof DeliveryFailure && (error.status === 400 || error.status === 422))) {
        const refusal = messageOf(error).replace(/: [A-Z].*/, "");
        findings.add("failed", "trust", `it would not take our call: ${refusal}`, refusalFix(refusal, identity.id));
        return;
      }
    }
    findings.ok("trust", "it trusts us, and its rules let us call it");
  }

  async #checkCard(destination: ExternalDestination): Promise<void> {
    try {
      await new ExternalAgents(this.site.http, systemClock).find(destination);
      this.findings.ok("card", "its Agent Card can be used");
    } catch (error) {
      const fix = "Check the destination's card_url, card_key_file and api_key_file or oauth with its operator.";
      this.findings.add("failed", "card", `its Agent Card cannot be used: ${messageOf(error)}`, fix);
    }
  }
}
