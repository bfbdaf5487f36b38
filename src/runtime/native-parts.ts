import type { Config } from "../config/load.ts";
import { ChainStart } from "../native/chain-start.ts";
import { Forwarder } from "../native/forwarder.ts";
import { Invoker } from "../native/invoker.ts";
import { ReceiptSigner, ReceiptVerifier } from "../native/receipt.ts";
import { MAX_CONCURRENT_ARRIVALS, Receiver } from "../native/receive.ts";
import { receiptCredentialOf } from "./credentials.ts";
import type { Resources } from "./resources.ts";
import type { SharedParts } from "./shared-parts.ts";
import { tenantResolver } from "./trust-sources.ts";

export function nativeParts(
  config: Config,
  resources: Resources,
  shared: SharedParts,
): { chainStart: ChainStart; receiver: Receiver } {
  const { forwards: pending, slots, watchlist, lobby } = resources;
  const attestation = receiptCredentialOf(config);
  const forwarder = new Forwarder({
    ...shared,
    gate: () => watchlist.newestGate ?? shared.gate,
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
    chainStart: new ChainStart({ ...shared, lobby, invoker }),
    receiver: new Receiver({ ...shared, admission, invoker }),
  };
}
