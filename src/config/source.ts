import { dirname, resolve } from "node:path";
import { type Document, isMap, isNode, isScalar, isSeq, LineCounter, parseDocument, visit } from "yaml";
import { codeOf, messageOf, OperatorError } from "../errors.ts";
import { readText } from "../json/text.ts";

export type KeyPath = readonly PropertyKey[];

export interface Problem {
  /** Empty for a fault in the YAML itself. */
  key: string;
  line: number;
  /** The cause and the fix. It never quotes a value, which may be a secret. */
  message: string;
}

export class ConfigError extends OperatorError {
  constructor(
    path: string,
    readonly problems: readonly Problem[],
  ) {
    const lines = [...problems].sort((a, b) => a.line - b.line);
    super(lines.map(({ line, key, message }) => `${path}:${line}: ${key && `${key}: `}${message}`).join("\n"));
  }
}

/** A configuration file as it was read: its values, and the line on which each stands. */
export class ConfigSource {
  readonly path: string;
  readonly value: unknown;
  /** Faults of the YAML that still leave its values readable. */
  readonly problems: Problem[] = [];
  readonly #lines = new LineCounter();
  readonly #document: Document;

  constructor(path: string) {
    this.path = resolve(path);
    this.#document = parseDocument(this.#read(), {
      lineCounter: this.#lines,
      intAsBigInt: true,
      merge: true,
      stringKeys: true,
      customTags: ["timestamp"],
      prettyErrors: false,
    });
    const faults = [...this.#document.errors, ...this.#document.warnings];
    for (const { code, message, pos } of faults) {
      if (code !== "DUPLICATE_KEY") this.#note(pos[0], `this is not valid YAML (${message}); correct it`);
    }
    if (this.problems.length > 0) throw new ConfigError(this.path, this.problems);
    this.#checkSpelling();
    try {
      this.value = this.#document.toJS();
    } catch (error) {
      throw new ConfigError(this.path, [{ key: "", line: 1, message: `${messageOf(error)}; write the value out` }]);
    }
  }

  resolve(relative: string): string {
    return resolve(dirname(this.path), relative);
  }

  /** A problem on the line of `path`, or of the nearest key above it that the file has. */
  problem(path: KeyPath, message: string): Problem {
    let node: unknown = this.#document.contents;
    let offset = 0;
    for (const step of path) {
      const pair = isMap(node) ? node.items.find(({ key }) => isScalar(key) && key.value === step) : undefined;
      node = isSeq(node) ? node.items[Number(step)] : pair?.value;
      const marker = pair?.key ?? node;
      if (!isNode(marker)) break;
      offset = marker.range?.[0] ?? offset;
    }
    return { key: path.map(String).join("."), line: this.#lineAt(offset), message };
  }

  #read(): string {
    try {
      return readText(this.path);
    } catch (error) {
      throw new OperatorError(
        codeOf(error) === "ENOENT"
          ? `${this.path} does not exist. Name a configuration with -config FILE, or make one with \`aac-sidecar init\`.`
          : `${this.path} cannot be read: ${messageOf(error)}.`,
      );
    }
  }

  /** YAML parsers disagree on repeated keys and on numbers such as 010, so neither is guessed at. */
  #checkSpelling(): void {
    visit(this.#document, {
      Map: (_, { items }) => {
        const seen = new Set<unknown>();
        for (const { key } of items) {
          if (!isScalar(key)) continue;
          if (seen.has(key.value)) this.#note(key.range?.[0], "is given twice; remove one", String(key.value));
          seen.add(key.value);
        }
      },
      Pair: (_, { key, value }) => {
        if (!isScalar(value) || typeof value.value !== "bigint" || value.source === String(value.value)) return;
        this.#note(value.range?.[0], "is not a plain decimal number; write it as one, or quote it", String(key));
      },
    });
  }

  #note(offset: number | undefined, message: string, key = ""): void {
    this.problems.push({ key, line: this.#lineAt(offset ?? 0), message });
  }

  #lineAt(offset: number): number {
    return Math.max(1, this.#lines.linePos(offset).line);
  }
}
