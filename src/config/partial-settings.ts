import type { Settings } from "./schema.ts";
import type { KeyPath } from "./source.ts";

/** The settings that passed the schema. One that did not is absent, and its error has already been reported. */
export type PartialSettings = { [Section in keyof Settings]?: Partial<Settings[Section]> };

/** Reports `message` at `key` if `isWrong`, unless that key or one of `related` is already reported. */
export type Refuse = (isWrong: unknown, key: string | KeyPath, message: string, ...related: string[]) => void;
