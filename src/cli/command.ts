import { existsSync, statSync, writeSync } from "node:fs";
import { join } from "node:path";
import { codeOf } from "../lib/errors.ts";
import { printable } from "../lib/printable.ts";
import { becomeOwnerOf, becomeSiteOwner } from "./site-owner.ts";

const LOCAL_CONFIG = "sidecar-config.yaml";
const VENDOR_CONFIG = "/etc/aac/sidecar-config.yaml";

/** The command line is wrong, as opposed to the command having been refused. */
export class UsageError extends Error {}

export interface Option {
  /** What its value is called in the help. Without one it is a switch. */
  value?: string;
  help: string;
  repeats?: boolean;
}

export interface Command {
  /** Its arguments as the help shows them: `NAME`, `[NAME]` if optional, `NAME...` if it repeats. */
  arguments?: readonly string[];
  options?: Readonly<Record<string, Option>>;
  /** Resolves to the exit status, or to nothing for 0. Throws `OperatorError` or `UsageError`. */
  run(input: Input): Promise<number | undefined> | Promise<void>;
}

/** Writes synchronously, because the process exits as soon as a command ends. A closed pipe is not an error. */
function write(fd: number, text: string): boolean {
  for (let bytes = Buffer.from(text); bytes.length > 0; ) {
    try {
      bytes = bytes.subarray(writeSync(fd, bytes));
    } catch (error) {
      if (codeOf(error) === "EPIPE") return false;
      if (codeOf(error) !== "EAGAIN") throw error;
      Bun.sleepSync(1);
    }
  }
  return true;
}

/** Prints a command's result on stdout. */
export function print(text: string): void {
  printToReader(text);
}

/** Like `print`, for a command that goes on until nobody reads its output. Returns whether someone still does. */
export function printToReader(text: string): boolean {
  return write(1, `${printable(text)}\n`);
}

/** Prints a reason or a next step on stderr. */
export function tell(text: string): void {
  write(2, `${printable(text)}\n`);
}

/** Rows in aligned columns, under a heading. A heading with no rows under it gives the empty string. */
export function table(heading: readonly string[], rows: readonly (readonly string[])[]): string {
  return rows.length > 0 ? columns([heading, ...rows]) : "";
}

export function columns(rows: readonly (readonly string[])[]): string {
  const cells = rows.map((row) => row.map((cell) => cell.replace(/\s+/g, " ")));
  const widths = (cells[0] ?? []).map((_, column) =>
    cells.reduce((most, row) => Math.max(most, row[column]?.length ?? 0), 0),
  );
  return cells
    .map((row) =>
      row
        .map((cell, column) => cell.padEnd(widths[column] ?? 0))
        .join("  ")
        .trimEnd(),
    )
    .join("\n");
}

/** Quotes one word of a shell command that we print for the user to run. */
export function shellWord(text: string): string {
  return /^[\w@%+=:,./-]+$/.test(text) ? text : `'${text.replaceAll("'", "'\\''")}'`;
}

/** The configuration file at `path`, which may name the file or its folder. */
export function configAt(path: string): string {
  return existsSync(path) && statSync(path).isDirectory() ? join(path, LOCAL_CONFIG) : path;
}

/** A parsed command line. */
export class Input {
  #configPath: string | undefined;

  constructor(
    readonly args: readonly string[],
    private readonly values: Readonly<Record<string, string | boolean | (string | boolean)[] | undefined>>,
  ) {}

  /**
   * The configuration's path. When run as root, reading this permanently drops privileges to the site's owner. A command
   * must first read the files that its arguments name, because that user may not be allowed to.
   */
  get configPath(): string {
    return this.#dropPrivileges(becomeSiteOwner);
  }

  /** Like `configPath`, for a command that never touches the state: root drops only to the configuration's owner. */
  get configPathWithoutState(): string {
    return this.#dropPrivileges(becomeOwnerOf);
  }

  /** The path is chosen once, because the default could resolve to another file after privileges are dropped. */
  #dropPrivileges(become: (path: string) => void): string {
    this.#configPath ??= this.#findConfig();
    become(this.#configPath);
    return this.#configPath;
  }

  #findConfig(): string {
    const given = this.option("config");
    if (given !== undefined) return configAt(given);
    return existsSync(LOCAL_CONFIG) || !existsSync(VENDOR_CONFIG) ? LOCAL_CONFIG : VENDOR_CONFIG;
  }

  /** An argument that the command declares as required. */
  arg(index: number): string {
    return this.args[index] ?? "";
  }

  option(name: string): string | undefined {
    return this.options(name).at(-1);
  }

  options(name: string): string[] {
    return [this.values[name]].flat().filter((value) => typeof value === "string");
  }

  has(name: string): boolean {
    return this.values[name] !== undefined;
  }

  /** An option's value as `parse` reads it. If that gives nothing, the usage error says what was `expected`. */
  parsed<T>(name: string, expected: string, parse: (text: string) => T | undefined): T | undefined {
    const given = this.option(name);
    const value = given === undefined ? undefined : parse(given);
    if (given !== undefined && value === undefined) throw new UsageError(`--${name} takes ${expected}.`);
    return value;
  }

  /** Throws a usage error if more than one of these options is given. */
  refuseTogether(...names: string[]): void {
    const [one, other] = names.filter((name) => this.has(name));
    if (other) throw new UsageError(`--${one} does not go with --${other}.`);
  }

  choice<const Values extends readonly string[]>(name: string, values: Values): Values[number] | undefined {
    return this.parsed(name, values.join(" or "), (given) => values.find((value) => value === given));
  }

  /** Prints the result: `value` with `--json`, and otherwise `text`. */
  result(value: unknown, text: string): void {
    if (this.has("json")) print(JSON.stringify(value, null, 2));
    else if (text) print(text);
  }
}
