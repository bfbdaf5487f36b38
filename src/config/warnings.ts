import { capabilitiesOf } from "../a2a/capabilities.ts";
import { misdirectedKind } from "../peers/peers.ts";
import { ineffectiveSettings } from "./ineffective.ts";
import type { Config } from "./load.ts";
import { DEFAULT_LABEL, DEFAULT_MAX_OPEN } from "./schema.ts";

const MISDIRECTED = {
  key: "only calls us, so an outbound rule does nothing; remove it",
  destination: "covers only our calls to it; give direction: outbound, and name its SPIFFE ID for its calls to us",
};

/** Warnings about settings that are valid, but are unsafe or have no effect. */
export function warningsOf(config: Config): string[] {
  const { sidecar, workload_projection, trust_anchors, spiffe_bundles, replay_protection, a2a, access } = config;
  const notHosted = capabilitiesOf(a2a?.profile).hostsTasks ? undefined : a2a;
  const warnings: [unknown, string][] = [
    [
      !sidecar.tls_cert_file && !sidecar.dev_mode,
      "the external listener serves plain HTTP; keep it behind a proxy that ends TLS, or set sidecar.tls_cert_file",
    ],
    [sidecar.dev_mode, "sidecar.dev_mode is on; turn it off in production"],
    [
      sidecar.telemetry.keep_files && !sidecar.state_dir,
      "sidecar.telemetry.keep_files does nothing, as the audit file is rotated only with sidecar.state_dir",
    ],
    [
      a2a?.tasks.max_bytes_per_organization && !capabilitiesOf(a2a.profile).openTasks,
      "a2a.tasks.max_bytes_per_organization limits nothing with profile: unary, which stores no task; remove it",
    ],
    [
      sidecar.telemetry.central_forward,
      "sidecar.telemetry.central_forward is not carried out, as its protocol is not public; events go only to the sink",
    ],
    [
      workload_projection?.source === "control_plane",
      "workload_projection's lookup is not carried out, as its protocol is not public; a receipt's tenant comes from static_workloads, a peer file or the bundle's publisher",
    ],
    [!spiffe_bundles, "there is no spiffe_bundles block, so only peers added with `peer add` can call"],

    ...Object.entries({ trust_anchors, spiffe_bundles }).map(([kind, trust]): [unknown, string] =>
      trust?.source === "filesystem"
        ? [trust.control_plane_url, `${kind}.control_plane_url is not polled with source: filesystem; remove one`]
        : [trust?.directory, `${kind}.directory is not read with source: control_plane; remove one`],
    ),
    [
      replay_protection.backend === "memory" && replay_protection.url,
      "replay_protection.url is not used with backend: memory, so replicas do not share proofs; set backend: valkey",
    ],
    [
      sidecar.agent_invoke_context?.include_full_prior_payloads,
      "sidecar.agent_invoke_context.include_full_prior_payloads adds nothing, as each arrival is delivered alone",
    ],
    [
      a2a && !notHosted && a2a.repeat_window !== undefined,
      "a2a.repeat_window changes nothing with profile: hosted, where a repeat gets its task for as long as that is kept; remove it",
    ],
    [
      a2a?.shared_contexts && !capabilitiesOf(a2a.profile).vendorContract,
      "a2a.shared_contexts applies only with profile: unary; remove it",
    ],
    [notHosted && notHosted.ai_label !== DEFAULT_LABEL, "a2a.ai_label applies only with profile: hosted; remove it"],
    [
      notHosted && notHosted.tasks.max_open_per_caller !== DEFAULT_MAX_OPEN,
      "a2a.tasks.max_open_per_caller limits nothing without profile: hosted; remove it",
    ],
    ...(access?.rules ?? []).map(({ peer, direction }): [unknown, string] => {
      const kind = misdirectedKind(peer, direction);
      return [kind, `access.rules: ${peer} ${kind && MISDIRECTED[kind]}`];
    }),
  ];
  return [...warnings.flatMap(([applies, warning]) => (applies ? [warning] : [])), ...ineffectiveSettings(config)];
}
