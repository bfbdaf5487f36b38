import { BINARY, background, eventually } from "./binary.ts";
import type { Json } from "./messages.ts";
import type { Site } from "./site.ts";

/** A command that goes on, with what it has printed so far. */
export interface Running {
  process: Bun.Subprocess;
  output: string;
}

export function runOn(site: Site, ...args: string[]): Running {
  const child = background([BINARY, ...args, "-config", site.made.config]);
  const running = { process: child, output: "" };
  void (async () => {
    for await (const text of child.stdout.pipeThrough(new TextDecoderStream())) running.output += text;
  })();
  return running;
}

/** Starts the console, and gives its one-time link. */
export async function consoleLink(site: Site, ...args: string[]): Promise<URL> {
  const running = runOn(site, "console", ...args);
  await eventually(() => running.output.includes("\n") || running.process.exitCode !== null);
  return new URL(running.output.trim());
}

export async function jsonOf(site: Site, ...args: string[]): Promise<Json> {
  return JSON.parse(await site.must(...args, "--json"));
}
