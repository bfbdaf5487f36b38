import { statfsSync } from "node:fs";

/** This much stays free for the work that was accepted. A disk under twice this size keeps half of itself free. */
const RESERVE_BYTES = 256 * 1024 * 1024;

export interface DiskSpace {
  folder: string;
  size: number;
  free: number;
  reserve: number;
}

/** Undefined for a file system that reports no size. */
export function readDisk(folder: string): DiskSpace | undefined {
  try {
    const { blocks, bavail, bsize } = statfsSync(folder);
    const size = blocks * bsize;
    return size > 0 ? { folder, size, free: bavail * bsize, reserve: Math.min(RESERVE_BYTES, size / 2) } : undefined;
  } catch {
    // A folder that is gone fails the write that needs it, with a better error.
    return undefined;
  }
}
