import { nextLoopIteration } from "../../lib/event-loop.ts";
import { fileStamp } from "../../lib/files.ts";
import type { SqliteDatabase } from "./database.ts";

/** Database files that stay unchanged until `thaw` is called. New commits go only to their logs. */
export interface Frozen {
  /** The `fileStamp` of each file. Whoever copies a file compares it afterwards, to know that the copy is whole. */
  stamps: string[];
  thaw(): void;
}

/**
 * Makes each database's main file hold all that is committed, so that another process can copy it. This process must
 * not, because closing any descriptor of a file drops SQLite's lock on it. The files of one group, such as an agent's
 * working state and its outcomes, are frozen at the same moment. A database that is closing is left out.
 */
export async function freeze(groups: readonly (readonly SqliteDatabase[])[]): Promise<Frozen> {
  const stamps: string[] = [];
  const thaws: (() => void)[] = [];
  const thaw = (): void => {
    for (const one of thaws.splice(0)) one();
  };
  // Each database keeps its turn until the last has had its own, so no commit falls between two of them.
  const freezeTogether = async ([database, ...others]: readonly SqliteDatabase[]): Promise<void> =>
    database?.checkpoint(() => {
      thaws.push(database.pauseCheckpoints());
      stamps.push(fileStamp(database.path as string));
      return freezeTogether(others);
    });
  try {
    for (const group of groups) {
      await freezeTogether(group);
      await nextLoopIteration();
    }
    return { stamps, thaw };
  } catch (error) {
    thaw();
    throw error;
  }
}
