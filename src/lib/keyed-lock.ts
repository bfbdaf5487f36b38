/** The tasks to which this process is delivering a message. */
export class TaskLocks {
  readonly #holders = new Map<string, symbol>();

  /** Undefined if it is held. Releasing twice does not free the next holder's lock. */
  take(id: string): (() => void) | undefined {
    if (this.#holders.has(id)) return undefined;
    const holder = Symbol();
    this.#holders.set(id, holder);
    return () => {
      if (this.#holders.get(id) === holder) this.#holders.delete(id);
    };
  }
}
