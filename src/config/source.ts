import { dirname, resolve } from "node:path";
import { type Document, isMap, isNode, isPair, isScalar, isSeq, LineCounter, parseDocument, visit } from "yaml";
import { codeOf, messageOf, OperatorError } from "../lib/errors.ts";
import { readText } from "../lib/json/text.ts";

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

/** A value without quotes that YAML reads as a date, with the text that it was read from. */
export class Timestamp extends Date {
  constructor(
    date: Date,
    readonly text: string | undefined,
  ) {
    super(date);
  }
}

const YAML_OPTIONS: Parameters<typeof parseDocument>[1] = {
  intAsBigInt: true,
  merge: true,
  stringKeys: true,
  customTags: ["timestamp"],
  prettyErrors: false,
};

/** Mistakes that editors and web pages put into YAML and that are hard to see, each with its hint. */
const HIDDEN_MISTAKES: readonly [RegExp, string][] = [
  [/^ *\t/, "is indented with a tab, where YAML needs spaces"],
  [/[\u00a0\u2000-\u200b\u202f\ufeff]/, "has a no-break or invisible space, so type it again"],
  [/[\u2018\u2019\u201c\u201d]/, "has curly quotes, where YAML needs straight ones"],
  [/^```/, "is a Markdown fence, so remove it"],
];

/** The parser ends some messages with the offending text, which may be a secret. */
function withoutQuotation(message: string): string {
  return message.replace(/: .*$/s, "");
}

/** A configuration file as it was read: its values, and the line on which each stands. */
export class ConfigSource {
  readonly path: string;
  readonly value: unknown;
  /** Faults of the YAML that still leave its values readable. */
  readonly problems: Problem[] = [];
  readonly #lines = new LineCounter();
  readonly #text: string;
  /** Parsed again if a problem must be located. It is large, and a site may keep a thousand of these files. */
  #document: Document | undefined;

  constructor(path: string) {
    this.path = resolve(path);
    // YAML counts a lone CR as a line break. The parser does not, and would read the next line as part of a comment.
    this.#text = this.#read().replace(/\r(?!\n)/g, "\n");
    const document = parseDocument(this.#text, { ...YAML_OPTIONS, lineCounter: this.#lines });
    const faults = [...document.errors, ...document.warnings];
    for (const { code, message, pos } of faults) {
      if (code !== "DUPLICATE_KEY")
        this.#note(pos[0], `this is not valid YAML (${withoutQuotation(message)}); correct it`);
    }
    if (this.problems.length > 0) throw new ConfigError(this.path, this.problems);
    if (!isMap(document.contents)) {
      throw new OperatorError(
        `${this.path} holds no settings. Name a configuration, or make one with \`aac-sidecar init\`.`,
      );
    }
    this.#refuseAmbiguities(document);
    visit(document, {
      Scalar: (_, node) => {
        if (node.value instanceof Date) node.value = new Timestamp(node.value, node.source);
      },
    });
    try {
      this.value = document.toJS();
    } catch (error) {
      const message = `${withoutQuotation(messageOf(error))}; write the value out, in quotes if it starts with *`;
      throw new ConfigError(this.path, [{ key: "", line: 1, message }]);
    }
  }

  resolve(relative: string): string {
    return resolve(dirname(this.path), relative);
  }

  /** A problem on the line of `path`, or of the nearest key above it that the file has. */
  problem(path: KeyPath, message: string): Problem {
    this.#document ??= parseDocument(this.#text, YAML_OPTIONS);
    let node: unknown = this.#document.contents;
    let offset = 0;
    for (const step of path) {
      const pair = isMap(node) ? node.items.find(({ key }) => isScalar(key) && key.value === step) : undefined;
      node = isSeq(node) ? node.items[Number(step)] : pair?.value;
      const marker = pair?.key ?? node;
      if (!isNode(marker)) break;
      offset = marker.range?.[0] ?? offset;
    }
    return this.#problemAt(offset, message, path.map(String).join("."));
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

  /** YAML parsers disagree on repeated keys and on numbers such as 010, so both are refused. */
  #refuseAmbiguities(document: Document): void {
    const keyOf = (above: readonly unknown[], key: unknown): string =>
      [...above.filter(isPair).map((pair) => pair.key), key].join(".");
    visit(document, {
      Map: (_, { items }, above) => {
        const seen = new Set<unknown>();
        for (const { key } of items) {
          if (!isScalar(key)) continue;
          if (seen.has(key.value)) this.#note(key.range?.[0], "is given twice; remove one", keyOf(above, key));
          seen.add(key.value);
        }
      },
      Pair: (_, { key, value }, above) => {
        if (!isScalar(value) || typeof value.value !== "bigint" || value.source === String(value.value)) return;
        this.#note(value.range?.[0], "is not a plain decimal number; write it as one, or quote it", keyOf(above, key));
      },
    });
  }

  #note(offset: number | undefined, message: string, key = ""): void {
    this.problems.push(this.#problemAt(offset ?? 0, message, key));
  }

  #problemAt(offset: number, message: string, key: string): Problem {
    const line = Math.max(1, this.#lines.linePos(offset).line);
    const text = this.#text.slice(this.#lines.lineStarts[line - 1], this.#lines.lineStarts[line]);
    const hint = HIDDEN_MISTAKES.find(([pattern]) => pattern.test(text.replace(/ #.*/s, "")))?.[1];
    return { key, line, message: hint ? `${message} (this line ${hint})` : message };
  }
}
