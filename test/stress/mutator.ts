const EDGE_BYTES = [0x00, 0x01, 0x0a, 0x0d, 0x20, 0x22, 0x2c, 0x3a, 0x5c, 0x7f, 0x80, 0xc3, 0xed, 0xff];
const FRAGMENTS = [
  ...["{", "}", "[", "]", '"', ",", ":", "\\", "\\u0061", "\\ud800", "null", "-0", "1e999", "9223372036854775808"],
  ...['"a":1,', '"__proto__":{},', "\r\n", "\n\n", "data:", "\ufeff", "é", "/*", "/../", "=", ".", "amount_max:1,"],
].map((text) => Buffer.from(text));
const ODD_VALUES: unknown[] = [null, true, 0, -1, 1.5, 2 ** 53, "", "none", "\ud800", [], {}, [[]], { toString: 1 }];

/** Seeded choices and damage. The same seed makes the same choices. */
export class Mutator {
  #state: number;

  /** With `isDamaging` false it only chooses, and gives every input back as it was. */
  constructor(
    seed: number,
    readonly isDamaging = true,
  ) {
    this.#state = seed >>> 0;
  }

  /** Mulberry32. */
  below(bound: number): number {
    this.#state = (this.#state + 0x6d2b79f5) | 0;
    let mixed = Math.imul(this.#state ^ (this.#state >>> 15), this.#state | 1);
    mixed ^= mixed + Math.imul(mixed ^ (mixed >>> 7), mixed | 61);
    return Math.floor((((mixed ^ (mixed >>> 14)) >>> 0) / 2 ** 32) * bound);
  }

  pick<T>(items: readonly T[]): T {
    return items[this.below(items.length)] as T;
  }

  /** One edit half of the time, otherwise up to four. An edit may happen to change nothing. */
  bytes(original: Uint8Array | string): Buffer {
    let bytes: Buffer = Buffer.from(original);
    if (!this.isDamaging) return bytes;
    for (let edits = this.below(2) ? 1 : 2 + this.below(3); edits > 0; edits--) bytes = this.#edit(bytes);
    return bytes;
  }

  /** Bytes are read as Latin-1, as those of a header are. */
  text(original: string): string {
    return this.bytes(original).toString("latin1");
  }

  /** Damages what base64 text encodes, so that the damage gets past the decoder. */
  encoded(original: string, encoding: "base64" | "base64url" = "base64url"): string {
    return this.bytes(Buffer.from(original, encoding)).toString(encoding);
  }

  /** Removes, retypes, wraps or damages one value somewhere inside JSON. */
  value(original: unknown): unknown {
    if (!this.isDamaging) return original;
    const entries = typeof original === "object" && original !== null ? Object.entries(original) : [];
    if (entries.length === 0 || this.below(16) === 0) {
      if (typeof original === "string" && this.below(2)) return this.text(original);
      return this.below(8) ? this.pick(ODD_VALUES) : [original];
    }
    const index = this.below(entries.length);
    const [name, item] = entries[index] as [string, unknown];
    const choice = this.below(8);
    if (choice === 0) entries.splice(index, 1);
    else if (choice === 1) entries.push([this.text(name), item]);
    else entries[index] = [name, this.value(item)];
    return Array.isArray(original) ? entries.map(([, one]) => one) : Object.fromEntries(entries);
  }

  chunks(bytes: Uint8Array): Uint8Array[] {
    const cuts = Array.from({ length: this.below(5) }, () => this.below(bytes.length + 1)).sort((a, b) => a - b);
    return [0, ...cuts].map((start, index) => bytes.subarray(start, cuts[index]));
  }

  #edit(bytes: Buffer): Buffer {
    const at = this.below(bytes.length + 1);
    const splice = (removed: number, inserted: Uint8Array = Buffer.alloc(0)): Buffer =>
      Buffer.concat([bytes.subarray(0, at), inserted, bytes.subarray(at + removed)]);
    switch (this.below(8)) {
      case 0:
      case 1:
        return splice(1, Buffer.of((bytes[at] ?? 0) ^ (1 << this.below(8))));
      case 2:
        return splice(1, Buffer.of(this.pick(EDGE_BYTES)));
      case 3:
        return splice(0, Buffer.of(this.below(256)));
      case 4:
        return splice(0, this.pick(FRAGMENTS));
      case 5:
        return splice(1 + this.below(16));
      case 6: {
        const from = this.below(bytes.length);
        return splice(0, bytes.subarray(from, from + 1 + this.below(64)));
      }
      default:
        return splice(this.below(2) ? bytes.length : 1);
    }
  }
}
