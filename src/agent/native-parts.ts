import { ChainStart } from "../api/native/chain-start.ts";
import { Forwarder } from "../api/native/forward.ts";
import { MAX_CONCURRENT_ARRIVALS, Receiver } from "../api/native/receive.ts";
import { ReceiptSigner, ReceiptVerifier } from "../authority/terminal-attestation.ts";
import { Invoker } from "../backends/native/backend.ts";
import { receiptCredentialOf } from "../config/credentials.ts";
import type { Config } from "../config/load.ts";
import { tenantResolver } from "../host/trust-sources.ts";
import type { SharedParts } from "./shared-parts.ts";
import type { Resources } from "./state.ts";

export function nativeParts(
  config: Config,
  resources: Resources,
  shared: SharedParts,
): { chainStart: ChainStart; receiver: Receiver } {
  const { forwards: pending, slots, revocation, preAuthBodies } = resources;
  const attestation = receiptCredentialOf(config);
  const forwarder = new Forwarder({
    ...shared,
    authorizer: () => revocation.newestGate ?? shared.authorizer,
    receipts: new ReceiptVerifier(shared.trust, tenantResolver(config, shared.trust)),
    pending,
  });
  const invoker = new Invoker({
    ...shared,
    handler: shared.handlerAt(config.sidecar.agent_invoke_url),
    receipts: attestation && new ReceiptSigner(attestation, config.tenant.id),
    timeoutMs: config.timeouts.agent_invoke_timeout_seconds * 1000,
    forwarder,
    pending,
  });
  const admission = shared.admissionTo(slots.native, MAX_CONCURRENT_ARRIVALS);
  return {
    chainStart: new ChainStart({ ...shared, preAuthBodies, invoker }),
    receiver: new Receiver({ ...shared, admission, invoker }),
  };
}
