import { isObject } from "../lib/json/admit.ts";
import { jsonBytes } from "../lib/json/text.ts";

/**
 * Removes the oldest messages from the tasks in a reply's `result`, in place, until its JSON is `excess` bytes shorter or
 * no history is left. In a page, the last task loses its messages first.
 */
export function shortenHistory(result: unknown, excess: number): void {
  if (!isObject(result)) return;
  const tasks: unknown[] = Array.isArray(result.tasks) ? result.tasks : [result.task ?? result];
  let left = excess;
  for (const task of tasks.toReversed()) {
    if (!isObject(task) || !Array.isArray(task.history)) continue;
    let count = 0;
    while (left > 0 && count < task.history.length) left -= jsonBytes(task.history[count++]).length;
    task.history.splice(0, count);
  }
}
