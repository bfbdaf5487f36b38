import type { Outcome } from "../../a2a/duplicate.ts";
import type { Principal } from "../../authz/principal.ts";
import type { Call } from "../../http/call.ts";
import { messageOf, Refusal } from "../../lib/errors.ts";
import type { ReceivedMessages } from "../../store/received-messages.ts";
import type { Log } from "../../telemetry/log.ts";

const LOOK_AGAIN_MS = 100;

export interface RepeatWindow {
  messages: ReceivedMessages;
  windowMs: number;
}

/** The first copy of a message. Its repeats wait until it ends, which it does at the latest with its call. */
export class FirstCopy {
  /** Whether the agent may have acted on it. Unless that is so at its end, a repeat is delivered. */
  mayHaveActed = false;
  #hasEnded = false;

  private constructor(
    private readonly window: RepeatWindow,
    private readonly key: Buffer,
    private readonly organization: string,
    private readonly releaseCopies: () => void,
    private readonly log: Log,
  ) {}

  /** Waits while another copy is running. If one was delivered, it gives that one's first reply, if that is known. */
  static async claim(
    window: RepeatWindow,
    key: Buffer,
    { call, principal }: { call: Call; principal: Principal },
    log: Log,
  ): Promise<FirstCopy | { reply: Outcome | undefined }> {
    const { messages, windowMs } = window;
    const { lifetime } = call;
    const releaseCopies = await messages.copies.acquire(key.toString("latin1"), lifetime);
    try {
      for (;;) {
        const earlier = await messages.claim(key, windowMs + lifetime.remainingMs);
        if (earlier.is === "new") break;
        if (earlier.is === "delivered") {
          releaseCopies();
          return earlier;
        }
        await lifetime.sleep(LOOK_AGAIN_MS);
      }
    } catch (error) {
      releaseCopies();
      // Another copy may be with the agent, so this one must not say that nothing was done.
      call.acted ||= lifetime.reason !== undefined;
      throw error;
    }
    const first = new FirstCopy(window, key, principal.organization, releaseCopies, log);
    call.defer(() => first.end());
    return first;
  }

  /** Nobody waits for the write. If it is lost, a repeat is told that the outcome is unknown. */
  end(reply?: Outcome): void {
    if (this.#hasEnded) return;
    this.#hasEnded = true;
    const { messages, windowMs } = this.window;
    (this.mayHaveActed ? messages.finish(this.key, windowMs, this.organization, reply) : messages.forget(this.key))
      .catch((error: unknown) =>
        this.log.warn("the end of a message could not be stored", { cause: messageOf(Refusal.from(error).cause) }),
      )
      .finally(this.releaseCopies);
  }
}
