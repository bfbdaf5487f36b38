import { eventually } from "./binary.ts";
import type { Answered } from "./messages.ts";

/** Repeats each call, one after another, for as long as `work` runs. Gives whatever did not answer 200. */
export async function failuresDuring(
  calls: (() => Promise<Answered>)[],
  work: () => Promise<unknown>,
): Promise<string[]> {
  const failures: string[] = [];
  const counts = calls.map(() => 0);
  let isRunning = true;
  const loops = calls.map(async (call, index) => {
    for (let count = 1; isRunning; count++) {
      const { status, text } = await call().catch((error: unknown) => ({ status: 0, text: String(error) }));
      if (status !== 200) failures.push(`${status} ${text}`);
      counts[index] = count;
      await Bun.sleep(5);
    }
  });
  const twoMoreOfEach = (before = [...counts]): Promise<unknown> =>
    eventually(() => counts.every((count, index) => count > (before[index] ?? 0) + 1));
  try {
    await twoMoreOfEach();
    await work();
    await twoMoreOfEach();
  } finally {
    isRunning = false;
    await Promise.all(loops);
  }
  return failures;
}

/** Waits for a line that `act` causes, however often the log has it already. */
export async function logged(site: { log: string }, text: string, act: () => unknown): Promise<string> {
  const from = site.log.length;
  await act();
  return eventually(() =>
    site.log
      .slice(from)
      .split("\n")
      .slice(0, -1)
      .find((line) => line.includes(text)),
  );
}
