import { Sidecar } from "../client/sidecar.ts";
import { loopbackUrlOf } from "../config/derive.ts";
import type { Config } from "../config/load.ts";
import { OperatorError } from "../lib/errors.ts";

/** Long enough for a sidecar that was started a moment ago. */
const RETRY_MS = 3000;

/** The client with which a command sends through the running sidecar, as its agent would. */
export function sendingSidecar(config: Config): Sidecar {
  if (!config.a2a?.egress_idempotency) {
    throw new OperatorError(
      "This sidecar only receives. Add a2a.continuation_authority and a2a.egress_idempotency to send.",
    );
  }
  const secret = config.sidecar.agent_invoke_auth?.secret_file.content;
  return new Sidecar({ url: loopbackUrlOf(config), secret, retryForMs: RETRY_MS });
}
