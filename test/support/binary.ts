import { mkdtempSync, rmSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";

export { freePort } from "./ports.ts";

/** The compiled executable, which `bun run test` builds first. */
export const BINARY = process.env.AAC_SIDECAR_BINARY ?? join(import.meta.dir, "../../dist/aac-sidecar");

export interface Ran {
  code: number;
  stdout: string;
  stderr: string;
}

export interface RunOptions {
  stdin?: string;
  cwd?: string;
  env?: Record<string, string>;
}

const cleanups: (() => unknown)[] = [];

/** Runs `cleanup` at the next `cleanUp`, after those that were registered later. */
export function onCleanUp(cleanup: () => unknown): void {
  cleanups.push(cleanup);
}

/** Stops every process and server, and removes every folder, that the helpers made. Pass it to `afterAll`. */
export async function cleanUp(): Promise<void> {
  for (const cleanup of cleanups.splice(0).reverse()) await cleanup();
}

export function tempFolder(): string {
  const folder = mkdtempSync(join(tmpdir(), "aac-test-"));
  onCleanUp(() => rmSync(folder, { recursive: true, force: true }));
  return folder;
}

export async function run(command: string[], { stdin = "", cwd, env }: RunOptions = {}): Promise<Ran> {
  const child = Bun.spawn(command, { cwd, env: { ...process.env, ...env }, stdin: Buffer.from(stdin), stderr: "pipe" });
  onCleanUp(() => child.kill("SIGKILL"));
  const [stdout, stderr, code] = await Promise.all([child.stdout.text(), child.stderr.text(), child.exited]);
  return { code, stdout, stderr };
}

export function cli(args: string[], options?: RunOptions): Promise<Ran> {
  return run([BINARY, ...args], options);
}

/** Polls until `read` gives something truthy. The limit only turns a hang into a failure; it measures nothing. */
export async function eventually<T>(read: () => T | Promise<T>, limitMs = 20_000): Promise<NonNullable<T>> {
  for (const deadline = performance.now() + limitMs; performance.now() < deadline; await Bun.sleep(10)) {
    const value = await read();
    if (value) return value;
  }
  throw new Error(`This never came true: ${read}`);
}

/** Waits until a plain HTTP server answers at `url`, with any status. */
export async function untilListening(url: string): Promise<void> {
  await eventually(() => fetch(url).catch(() => undefined));
}

/** Starts a program that runs until `cleanUp`. */
export function background(command: string[], { cwd, env }: RunOptions = {}): Bun.Subprocess<"ignore", "pipe", "pipe"> {
  const child = Bun.spawn(command, { cwd, env: { ...process.env, ...env }, stderr: "pipe" });
  onCleanUp(() => {
    child.kill("SIGKILL");
    return child.exited;
  });
  return child;
}
