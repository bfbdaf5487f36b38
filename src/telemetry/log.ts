import type { Clock } from "../lib/clock.ts";
import { oneLine } from "../lib/printable.ts";

export const LOG_LEVELS = ["debug", "info", "warn", "error"] as const;
export type LogLevel = (typeof LOG_LEVELS)[number];

type Fields = Record<string, string | number | boolean | null | undefined>;

/** The operator's log: one line per entry. Messages are ours; anything from outside goes in a field, quoted. */
export class Log {
  #threshold: { level: LogLevel };
  #agent: string | undefined;

  constructor(
    level: LogLevel,
    private readonly clock: Clock,
    private readonly output: (line: string) => void = (line) => process.stderr.write(line),
  ) {
    this.#threshold = { level };
  }

  get level(): LogLevel {
    return this.#threshold.level;
  }

  set level(level: LogLevel) {
    this.#threshold.level = level;
  }

  /** A log whose lines name an added agent. It shares this one's level. */
  forAgent(name: string | undefined): Log {
    const log = new Log(this.level, this.clock, this.output);
    [log.#threshold, log.#agent] = [this.#threshold, name];
    return log;
  }

  debug(message: string, fields?: Fields): void {
    this.#write("debug", message, fields);
  }

  info(message: string, fields?: Fields): void {
    this.#write("info", message, fields);
  }

  warn(message: string, fields?: Fields): void {
    this.#write("warn", message, fields);
  }

  error(message: string, fields?: Fields): void {
    this.#write("error", message, fields);
  }

  #write(level: LogLevel, message: string, fields: Fields = {}): void {
    if (LOG_LEVELS.indexOf(level) < LOG_LEVELS.indexOf(this.level)) return;
    let line = `${new Date(this.clock.now()).toISOString()} ${level.toUpperCase()} ${message}`;
    for (const [name, value] of Object.entries({ ...fields, agent: this.#agent ?? fields.agent })) {
      if (value !== undefined && value !== null) line += ` ${name}=${JSON.stringify(value)}`;
    }
    this.output(`${oneLine(line)}\n`);
  }
}
