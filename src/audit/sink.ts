import { closeSync, fstatSync, openSync, readSync, type Stats, write, writeSync } from "node:fs";
import { promisify } from "node:util";
import { codeOf, messageOf, OperatorError } from "../lib/errors.ts";
import type { Log } from "../telemetry/log.ts";
import type { AuditRotation } from "./rotation.ts";

const STDOUT = 1;
const NEWLINE = Buffer.from("\n");
const RETRY_MS = 200;
const RETRY_ROTATION_MS = 60_000;
const BLOCKED_AFTER_MS = 2000;
export const MAX_BACKLOG_BYTES = 8 * 1024 * 1024;

const writeLater = promisify(write);

/** A full disk or a power cut can leave half a line. If that cannot be ruled out, a blank line is the lesser harm. */
function endsInMidLine(path: string, { size }: Stats): boolean {
  if (size === 0) return false;
  const last = Buffer.alloc(1);
  let fd: number | undefined;
  try {
    fd = openSync(path, "r");
    return readSync(fd, last, 0, 1, size - 1) === 1 && !last.equals(NEWLINE);
  } catch {
    return true;
  } finally {
    if (fd !== undefined) closeSync(fd);
  }
}

/**
 * Writes whole lines to a file or a pipe, one write for each turn of the event loop. Lines that cannot be written
 * wait in a bounded backlog, and the sink counts as failing until that has gone out.
 */
export class LineSink {
  failing = false;
  #fd = STDOUT;
  #isFile = false;
  #inode: number | undefined;
  #isTorn = false;
  #lines = "";
  #waiting: PromiseWithResolvers<boolean> | undefined;
  #flushing: Promise<void> | undefined;
  #reopen = false;
  #dropped = 0;
  /** The size of the file, if nobody else changes it. */
  #bytes = 0;
  #rotateNotBefore = 0;

  /** `target` is `stdout` or a path. */
  constructor(
    private readonly target: string,
    private readonly log: Log,
    private readonly rotation?: AuditRotation,
  ) {
    try {
      this.#open();
    } catch (error) {
      throw new OperatorError(`sidecar.telemetry.sink: ${messageOf(error)}. Name a file that this user may write.`);
    }
  }

  /** How much waits to be written. */
  get backlogBytes(): number {
    return this.#lines.length;
  }

  /** Resolves to whether the lines reached the sink. */
  append(lines: string): Promise<boolean> {
    if (this.#lines.length < MAX_BACKLOG_BYTES) this.#lines += lines;
    else {
      this.#dropped++;
      return Promise.resolve(false);
    }
    this.#flushing ??= this.#flush();
    if (this.failing) return Promise.resolve(false);
    this.#waiting ??= Promise.withResolvers();
    return this.#waiting.promise;
  }

  /** Follows a file that log rotation has moved. */
  reopen(): void {
    this.#reopen = true;
    this.#flushing ??= this.#flush();
  }

  async close(): Promise<void> {
    const { promise: gaveUp, resolve } = Promise.withResolvers<void>();
    const timer = setTimeout(resolve, BLOCKED_AFTER_MS);
    await Promise.race([this.#flushing, gaveUp]);
    clearTimeout(timer);
  }

  #open(): void {
    const previous = this.#fd;
    if (this.target !== "stdout") this.#fd = openSync(this.target, "a", 0o600);
    if (previous !== STDOUT) closeSync(previous);
    const stats = fstatSync(this.#fd);
    this.#isFile = stats.isFile();
    // In the same file, half a line is ours, and its rest is still to come.
    if (stats.ino !== this.#inode)
      this.#isTorn = this.#isFile && this.#fd !== STDOUT && endsInMidLine(this.target, stats);
    this.#inode = stats.ino;
    this.#bytes = stats.size;
  }

  async #flush(): Promise<void> {
    await new Promise(setImmediate);
    do {
      const waiting = this.#waiting;
      let bytes = Buffer.from(this.#lines);
      this.#waiting = undefined;
      this.#lines = "";
      // A pipe may block, so it is written off the event loop and watched.
      const watch = this.#isFile ? undefined : setTimeout(() => this.#fail("it is blocked", waiting), BLOCKED_AFTER_MS);
      do {
        try {
          if (this.#reopen) this.#reopenNow();
          if (this.#isTorn) bytes = Buffer.concat([NEWLINE, bytes]);
          this.#isTorn = false;
          const written = this.#isFile ? writeSync(this.#fd, bytes) : (await writeLater(this.#fd, bytes)).bytesWritten;
          bytes = bytes.subarray(written);
          this.#bytes += written;
        } catch (error) {
          const busy = codeOf(error) === "EAGAIN";
          if (!busy) this.#fail(messageOf(error), waiting);
          await Bun.sleep(busy ? 1 : RETRY_MS);
        }
      } while (bytes.length > 0);
      clearTimeout(watch);
      waiting?.resolve(true);
      if (this.#isFile && this.#fd !== STDOUT && this.rotation?.isDue(this.#bytes)) this.#rotate(this.rotation);
    } while (this.#lines || this.#reopen);
    if (this.failing) this.log.info("the audit sink works again", { events_dropped: this.#dropped });
    this.failing = false;
    this.#dropped = 0;
    this.#flushing = undefined;
  }

  /** Runs between two writes, so that no line is divided between files. */
  #rotate(rotation: AuditRotation): void {
    if (performance.now() < this.#rotateNotBefore) return;
    try {
      rotation.rotate(this.#fd, this.#bytes, () => this.#open());
    } catch (error) {
      this.#rotateNotBefore = performance.now() + RETRY_ROTATION_MS;
      this.#bytes = fstatSync(this.#fd).size;
      this.log.warn("the audit file was not rotated, and will be tried again", { cause: messageOf(error) });
    }
  }

  #reopenNow(): void {
    this.#reopen = false;
    try {
      this.#open();
    } catch (error) {
      this.log.error("the audit file could not be reopened, so the old one stays in use", { cause: messageOf(error) });
    }
  }

  #fail(cause: string, waiting: PromiseWithResolvers<boolean> | undefined): void {
    if (!this.failing) this.log.error("the audit sink fails, so calls are refused until it works again", { cause });
    this.failing = true;
    waiting?.resolve(false);
    this.#waiting?.resolve(false);
    this.#waiting = undefined;
  }
}
