import { renameSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { tempFolder } from "./binary.ts";
import { debianLibrary } from "./debian.ts";
import type { Site } from "./site.ts";

/** The wall clock of a compiled sidecar, which a test sets through libfaketime. Its monotonic clock stays true. */
export class FakeWallClock {
  readonly #file = join(tempFolder(), "offset");

  constructor(private readonly site: Site) {}

  /** Takes a difference from the true time, such as `+3d` or `-5m`. */
  set(offset: string): void {
    writeFileSync(`${this.#file}.new`, `${offset}\n`);
    renameSync(`${this.#file}.new`, this.#file);
  }

  async start(offset = "+0"): Promise<void> {
    const library = debianLibrary("libfaketime", "faketime/libfaketimeMT.so.1");
    this.set(offset);
    const faked = { FAKETIME_TIMESTAMP_FILE: this.#file, FAKETIME_NO_CACHE: "1", FAKETIME_DONT_FAKE_MONOTONIC: "1" };
    await this.site.start({ env: { LD_PRELOAD: library, NO_FAKE_STAT: "1", ...faked } });
    if (this.site.log.includes("cannot be preloaded"))
      throw new Error(`${library}, which steps the clock, does not load.`);
  }
}
