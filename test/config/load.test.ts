import { afterAll, beforeAll, describe, expect, test } from "bun:test";
import { generateKeyPairSync } from "node:crypto";
import { readFileSync, writeFileSync } from "node:fs";
import { parse, stringify } from "yaml";
import { accessOf, classesOf } from "../../src/config/derive.ts";
import { type Config, readConfig } from "../../src/config/load.ts";
import { ConfigError } from "../../src/config/source.ts";
import { warningsOf } from "../../src/config/warnings.ts";
import { OperatorError } from "../../src/lib/errors.ts";
import { cleanUp } from "../support/binary.ts";
import { failure } from "../support/failures.ts";
import type { Json } from "../support/messages.ts";
import { VendorSite } from "../support/vendor-site.ts";

let site: VendorSite;
let clean: string;

beforeAll(async () => {
  site = await VendorSite.create("orders");
  clean = `# Notes\n${readFileSync(site.destination("partner", site).made.config, "utf8")}`;
  const pem = { type: "pkcs8", format: "pem" } as const;
  const { privateKey } = generateKeyPairSync("ed25519");
  writeFileSync(site.path("locked.key"), privateKey.export({ ...pem, cipher: "aes-128-cbc", passphrase: "p" }));
  writeFileSync(site.path("p384.key"), generateKeyPairSync("ec", { namedCurve: "P-384" }).privateKey.export(pem));
  writeFileSync(site.path("short.secret"), `${"s".repeat(31)}\n`);
});
afterAll(cleanUp);

function load(content: string | Buffer): Config {
  writeFileSync(site.made.config, content);
  return readConfig(site.made.config);
}

/** The clean file with values set by dotted key. Undefined removes one. */
function withValues(values: Record<string, unknown>): string {
  const settings = parse(clean);
  for (const [key, value] of Object.entries(values)) {
    const steps = key.split(".");
    const block = steps
      .slice(0, -1)
      .reduce((at, step) => Object.assign(at, { [step]: at[step] ?? {} })[step], settings);
    block[steps.at(-1) ?? ""] = value;
  }
  return stringify(settings);
}

const refusalOf = (content: string | Buffer): Promise<OperatorError> => failure(OperatorError, () => load(content));
const EGRESS = "a2a.egress_idempotency";
const TENANT = "tnt-00000000-0000-4000-8000-000000000001";
const skill = { id: "a", name: "A", description: "Two\nlines", tags: ["t"] };

describe.each(["", '"'])("a time between %p marks", (quote) => {
  const withTime = (time: string): string =>
    withValues({ "sidecar.state_dir": "state", "sidecar.new_state_until": "TIME" }).replace(
      "TIME",
      quote + time + quote,
    );

  test.each(["2027-01-31T18:00:00Z", "2027-01-31T20:00:00+02:00", "2027-01-31 18:00:00+00:00"])(
    "%s is read",
    (time) => {
      expect(load(withTime(time)).sidecar.new_state_until).toBe(Date.UTC(2027, 0, 31, 18));
    },
  );

  test.each(["2027-01-31T18:00:00", "2027-01-31", "2027-02-31T18:00:00Z"])("%s is refused", async (time) => {
    expect((await refusalOf(withTime(time))).message).toContain(
      "new_state_until: is not valid; give a time with its zone",
    );
  });
});

describe("a vendor's file loads", () => {
  test("as the unary profile, open to everyone trusted, with nothing to warn of", () => {
    const config = load(clean);
    expect([config.a2a?.profile, config.access, warningsOf(config)]).toEqual(["unary", undefined, []]);
    expect(config.trust_anchors.directory).toBe(site.path("trust-anchors"));
  });

  // biome-ignore format: one case a line
  test.each<[string, Json]>([
    ["without a2a", { a2a: undefined }],
    ["for a receiver without a root key", { "tenant.signing_key_file": undefined, classes_of_action: {}, destinations: {} }],
    ["without its optional blocks", { state_store: undefined, timeouts: undefined, "agent.attestation_key_file": undefined, "agent.attestation_cert_file": undefined }],
    ["with trust from a control plane", { trust_anchors: { source: "control_plane", control_plane_url: "https://trust.example", tenant_ids: [TENANT], refresh_interval: "5m" }, spiffe_bundles: { source: "control_plane", control_plane_url: "https://trust.example", trust_domains: ["a.example"] } }],
    ["with Valkey", { replay_protection: { backend: "valkey", deployment_profile: "ha-retained-write-safe", url: "valkeys://u:p%40ss@valkey.example:6379/0", connect_timeout_ms: 100, operation_timeout_ms: 50, max_connections: 32, cold_start_quarantine_seconds: 120 } }],
    ["with all that dev_mode allows", { "sidecar.dev_mode": true, "sidecar.loopback_bind_address": "0.0.0.0", "sidecar.agent_invoke_auth": undefined, a2a: undefined, spiffe_bundles: undefined, replay_protection: { backend: "memory" }, workload_projection: { source: "static", static_workloads: { "spiffe://a.example/b": TENANT } } }],
    ["with fractional timeouts", { "timeouts.cross_org_dispatch_timeout_seconds": 1.001 }],
    ["with a wildcard class audience", { "classes_of_action.default.audience_self": "spiffe://orders.example/agents/*" }],
    ["with a card that has blank keys", { "a2a.agent_card": { name: null, provider: null, skills: [{ ...skill, examples: null }] } }],
    ["at the edge of each bound", { "a2a.deadline_seconds": 60, "destinations.partner.timeout_ms": 60_000, [`${EGRESS}.retention_seconds`]: 120, [`${EGRESS}.max_reserved_cached_bytes_per_pair`]: 262_236 }],
  ])("%s", (_, values) => {
    expect<string>(load(withValues(values)).agent.spiffe_id).toBe(site.id);
  });

  test("with a 63-bit amount intact", () => {
    const config = load(withValues({ "classes_of_action.default.predicates.amount_max": 2n ** 63n - 1n }));
    expect(classesOf(config).get("default")?.predicates.get("amount_max")).toBe("9223372036854775807");
  });

  test.each<[string, unknown]>([
    ["sidecar.telemetry.central_forward", { control_plane_url: "https://api.example", api_key_file: "key" }],
    ["workload_projection", { source: "control_plane", control_plane_url: "https://api.example" }],
    ["sidecar.agent_invoke_context.include_full_prior_payloads", true],

    ["trust_anchors.control_plane_url", "https://trust.example"],
    ["replay_protection.url", "valkeys://u:p@valkey.example"],
    ["a2a.ai_label", "A robot wrote this."],
    ["a2a.tasks.max_open_per_caller", 5],
    ["access.rules", [{ peer: "destination:partner", action: "allow" }]],
    ["access.rules", [{ peer: "key:ci", action: "allow", direction: "outbound" }]],
  ])("with a warning that %s has no effect", (key, value) => {
    expect(warningsOf(load(withValues({ [key]: value })))).toEqual([expect.stringContaining(key)]);
  });
});

test("an access block whose lines are all commented out admits nobody new", () => {
  expect(accessOf(load(`${clean}access:\n  # discoverable: true\n`))).toMatchObject({
    filterMode: "whitelist",
    discoverable: false,
  });
});

test.each([
  ["destination:partner", undefined, "outbound"],
  ["destination:partner", "inbound", "outbound"],
  ["key:ci", "outbound", "both"],
])("a block on %s with direction %p would not hold, and is refused", async (peer, direction, holds) => {
  const blocking = (way: string | undefined): string =>
    withValues({ "access.rules": [{ peer, action: "block", direction: way }] });
  expect((await refusalOf(blocking(direction))).message).toMatch(/:\d+: access\.rules\.0\.peer: .*direction/);
  expect(warningsOf(load(blocking(holds)))).toEqual([]);
});

describe("one mistake gives one problem, at its key, with a fix:", () => {
  // biome-ignore format: one case a line
  const mistakes: [key: string, value: unknown, says: string, reportedAt?: string][] = [
    ["colour", "red", "is not a setting"],
    ["sidecar.loopbak_port", 1, "loopback_port"],
    ["schema_version", "2.0", "1.0"],
    ["sidecar.external_port", 65_536, "1 to 65535"],
    ["sidecar.external_port", "9443", "without quotes"],
    ["sidecar.dev_mode", "false", "without quotes"],
    ["sidecar.dev_mode", "yEs", "true or false"],
    ["sidecar.loopback_bind_address", "0.0.0.0", "dev_mode"],
    ["sidecar.tls_key_file", undefined, "together with sidecar.tls_cert_file"],
    ["sidecar.tls_key_file", "pki/terminal.key", "matching pair", "sidecar.tls_cert_file"],
    ["sidecar.tls_ca_file", "", "a path"],
    ["sidecar.tls_ca_file", "pki", "is a folder"],
    ["sidecar.agent_invoke_auth", undefined, "32 bytes", "sidecar.agent_invoke_auth.secret_file"],
    ["sidecar.agent_invoke_auth.secret_file", "short.secret", "31 bytes"],
    ["sidecar.agent_invoke_url", "127.0.0.1:8000", "http://"],
    ["sidecar.telemetry.sink", "audit.jsonl", "absolute path"],
    ["tenant.id", "acme", "tnt-"],
    ["tenant.signing_key_algorithm", "es256", "give ed25519"],
    ["tenant.signing_key_file", "pki/workload.key", "its own"],
    ["tenant.signing_key_file", "locked.key", "unencrypted"],
    ["tenant.signing_key_file", "p384.key", "P-256"],
    ["agent.spiffe_id", "spiffe://orders.example/*", "exact SPIFFE ID"],
    ["agent.svid_cert_file", "absent.crt", "does not exist"],
    ["agent.svid_cert_file", "pki/terminal.crt", "matching pair"],
    ["agent.attestation_cert_file", undefined, "together with"],
    ["signers", { tenant: { provider: "azure-key-vault" } }, "not supported"],
    ["state_store.cold", null, "not supported"],
    ["spiffe_bundles", undefined, "which CAs"],
    ["trust_anchors.directory", undefined, "name the folder"],
    ["replay_protection.deployment_profile", undefined, "give basic"],
    ["replay_protection.deployment_profile", "standalone-reference", "basic"],
    ["replay_protection.memory_max_entries", 1_000_001, "1000000"],
    ["timeouts.agent_invoke_timeout_seconds", 0, "seconds"],
    ["timeouts.cross_org_dispatch_timeout_seconds", 61, "at most 60000", "destinations.partner.timeout_ms"],
    ["classes_of_action.default.valid_for", 600, "duration"],
    ["classes_of_action.default.audience_self", "spiffe://other.example/*", "does not cover"],
    ["classes_of_action.default.predicates.valid_until", 1, "use valid_for"],
    ["classes_of_action.default.predicates.colour", "red", "registered"],
    ["classes_of_action.default.predicates.amount_max", 9.5, "whole number"],
    ["classes_of_action.default.predicates.purpose", "a,b", "comma"],
    ["destinations.partner.audience_pattern", "spiffe://partner.example/*", "exact SPIFFE ID"],
    ["destinations.partner.url", "https://user:hunter2@partner.example/a2a/v1", "without credentials"],
    ["destinations.partner.timeout_ms", 60_001, "a2a.deadline_seconds"],
    ["destinations.partner.class_of_action", "other", "not in classes_of_action"],
    ["a2a.public_base_url", "https://orders.example/a2a/v1", "without /a2a/v1"],
    ["a2a.public_base_url", "http://orders.example", "https://"],
    ["a2a.local_handler_url", "http://127.0.0.1:8000/", "/a2a/v1"],
    ["a2a.max_request_body_bytes", undefined, "whole number"],
    ["a2a.deadline_seconds", 61, "1 to 60"],
    ["a2a.max_concurrent_requests", 0, "at least 1"],
    ["a2a.max_json_nesting_depth", 33, "1 to 32"],
    ["a2a.max_json_nodes", 10_001, "10000"],
    ["a2a.profile", "full", "needs a folder", "sidecar.state_dir"],
    ["a2a.continuation_authority", undefined, "both sending blocks"],
    [EGRESS, undefined, "both sending blocks"],
    [`${EGRESS}.state_file`, "egress.db", "absolute path"],
    [`${EGRESS}.retention_seconds`, 119, "120 to 86400"],
    [`${EGRESS}.max_cached_response_body_bytes`, 262_235, "at least 262236"],
    [`${EGRESS}.max_reserved_cached_bytes_per_pair`, 262_235, "at least 262236"],
    ["a2a.agent_card.version", 2.3, "in quotes"],
    ["a2a.agent_card.name", "é".repeat(65), "128 bytes"],
    ["a2a.agent_card.name", "a\tb", "one line"],
    ["a2a.agent_card.icon_url", "http://orders.example/i.png", "https://"],
    ["a2a.agent_card.capabilities", {}, "is not a setting"],
    ["a2a.agent_card.skills", [], "1 to 32"],
    ["a2a.agent_card.skills", [skill, skill], "rename"],
    ["a2a.agent_card.skills", [{ ...skill, input_modes: ["image/png"] }], "text/plain", "a2a.agent_card.skills.0.input_modes.0"],
    ["access.rate_limits.total", "600", "60/m"],
  ];
  for (const [key, value, says, reportedAt = key] of mistakes) {
    test(`${key}: ${JSON.stringify(value)?.slice(0, 40) ?? "left out"}`, async () => {
      const { problems, message } = await failure(ConfigError, () => load(withValues({ [key]: value })));
      expect(problems).toEqual([{ key: reportedAt, line: expect.any(Number), message: expect.stringContaining(says) }]);
      expect(message).not.toContain("hunter2");
    });
  }
});

describe("a file as it was saved", () => {
  const settingsOf = ({ source, files, ...settings }: Config): string =>
    JSON.stringify(settings, (key, value) => (key === "content" ? undefined : value));

  test.each<[string, (text: string) => string]>([
    ["CRLF", (text) => text.replaceAll("\n", "\r\n")],
    ["CR", (text) => text.replaceAll("\n", "\r")],
    ["a byte order mark", (text) => `\ufeff${text}`],
    ["spaces and blank lines at the ends", (text) => `${text.replaceAll("\n", "  \n")}\n \n`],
    ["no last line break", (text) => text.trimEnd()],
    ["document markers", (text) => `---\n${text}...\n`],
    ["JSON", (text) => JSON.stringify(parse(text), null, "\t")],
  ])("with %s reads as the clean one", (_, save) => {
    expect(settingsOf(load(save(clean)))).toBe(settingsOf(load(clean)));
  });

  // biome-ignore format: one case a line
  test.each<[string, string, (text: string) => string | Buffer]>([
    ["as UTF-16", "save it as UTF-8", (text) => Buffer.from(`\ufeff${text}`, "utf16le")],
    ["as Latin-1", "save it as UTF-8", (text) => Buffer.from(`# café\n${text}`, "latin1")],
    ["empty", "holds no settings", () => ""],
    ["with a tab", "indented with a tab", (text) => text.replace("  key_id", "\tkey_id")],
    ["with a no-break space", "no-break", (text) => text.replace("key_id: ", "key_id:\u00a0")],
    ["with curly quotes", "curly quotes", (text) => text.replace('"1.0"', "“1.0”")],
    ["in a Markdown fence", "Markdown fence", (text) => `\`\`\`yaml\n${text}\`\`\`\n`],
    ["with a key twice", ":4: sidecar.log_level: is given twice", (text) => text.replace("sidecar:", "sidecar:\n  log_level: info").replace(/\n( {2}loopback_port)/, "\n  log_level: info\n$1").replace("# Notes\n", "")],
    ["with a leading zero", "a2a.deadline_seconds: is not a plain decimal", (text) => text.replace("deadline_seconds: 60", "deadline_seconds: 060")],
    ["with a secret that YAML stumbles on", "in quotes", (text) => `${text}password: *hunter2\n`],
  ])("%s is refused with its cause", async (_, cause, save) => {
    const { message } = await refusalOf(save(clean));
    expect(message).toContain(cause);
    expect(message).not.toContain("hunter2");
  });
});
