import type { Overview } from "../../host/admin/documents.ts";
import { OperatorError } from "../../lib/errors.ts";
import type { AdminClient } from "../admin/client.ts";
import { FOLLOW_MS, type Followed } from "../audit/follow.ts";
import { merged } from "../audit/read.ts";
import { Activity } from "./activity.ts";

/** What the console knows of a site: the sidecar's newest overview, and the activity in the audit events. */
export class SiteWatch {
  readonly activity = new Activity();
  isConnected = true;

  private constructor(
    public overview: Overview,
    private readonly sources: readonly Followed[],
  ) {}

  /** Whether events from before the oldest known one were left out. */
  get isPartial(): boolean {
    return this.sources.some((source) => source.isPartial);
  }

  /** Throws if the sidecar is not running. Later, it connects again whenever the sidecar has restarted. */
  static async open(admin: AdminClient, sources: readonly Followed[]): Promise<SiteWatch> {
    const stream = await admin.stream("/v1/watch");
    const first = (await stream.next()).value?.at(-1);
    if (!first) throw new OperatorError("The sidecar stopped before it answered. See its log.");
    const watch = new SiteWatch(JSON.parse(first), sources);
    void watch.#takeOverviews(admin, stream);
    await watch.#takeEvents();
    return watch;
  }

  /** Reads new audit events for ever. It rejects if a file can no longer be read. */
  async follow(): Promise<never> {
    for (;;) {
      await Bun.sleep(FOLLOW_MS);
      await this.#takeEvents();
    }
  }

  async #takeEvents(): Promise<void> {
    for await (const batch of merged(this.sources, () => true)) {
      const now = Date.now();
      for (const event of batch) this.activity.add(event, now);
    }
  }

  async #takeOverviews(admin: AdminClient, first: AsyncGenerator<string[]>): Promise<void> {
    for await (const lines of admin.reconnecting("/v1/watch", first)) {
      this.isConnected = lines !== undefined;
      if (lines) this.overview = JSON.parse(lines.at(-1) as string);
    }
  }
}
