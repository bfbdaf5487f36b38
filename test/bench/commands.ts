import { MEASURED_CORE } from "./stage.ts";

/** The processor time of one run of a command, in milliseconds. It must succeed and print `expected`. */
export async function cpuMsOf(command: readonly string[], expected: string): Promise<number> {
  const child = Bun.spawn([...MEASURED_CORE, ...command], { stderr: "pipe" });
  const [stdout, stderr, code] = await Promise.all([child.stdout.text(), child.stderr.text(), child.exited]);
  const usage = child.resourceUsage();
  if (code !== 0 || !usage || !stdout.includes(expected)) throw new Error(`${command.join(" ")}: ${stdout}${stderr}`);
  return Number(usage.cpuTime.total) / 1000;
}
