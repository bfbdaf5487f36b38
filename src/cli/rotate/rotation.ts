import type { KeyObject } from "node:crypto";
import type { Config } from "../../config/load.ts";

/** A running sidecar takes up a changed file within this time. */
export const UPTAKE_MS = 1500;

/**
 * `start` makes the new key, and `leaked` also ends the old one at once. Where others must first learn the new key,
 * `activate` starts using it, and `retire` ends the old one.
 */
export type Step = "start" | "activate" | "retire" | "leaked";

/** One run of `rotate`. */
export interface Rotation {
  step: Step;
  site: Config;
  /** The agents whose own keys are replaced. */
  agents: readonly Config[];
  nowMs: number;
  /** Reads the CA's key. Throws `OperatorError` if it is missing. */
  caKey(): KeyObject;
}

export interface Rotated {
  /** The files that were written or removed. */
  files: string[];
  /** What the operator does next. */
  next: string;
}
