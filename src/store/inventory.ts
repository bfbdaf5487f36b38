import {
  accessSync,
  closeSync,
  constants,
  existsSync,
  mkdirSync,
  openSync,
  readdirSync,
  rmSync,
  statSync,
} from "node:fs";
import { basename, dirname, join } from "node:path";
import { codeOf } from "../lib/errors.ts";
import { syncDirectory } from "../lib/files.ts";

/** It begins with a dot, so that `rm state/*` leaves it. */
export const INVENTORY_FOLDER = ".inventory";
/** Every release's `init` has written this file beside the configuration, and the vendor's tools do not. */
const MADE_BY_INIT = "sidecar/.gitignore";
/** The state folder that `init` makes holds at least one of these for the rest of its life. */
const NEVER_ALL_ABSENT = [".gitignore", INVENTORY_FOLDER, "policy.json", "working.sqlite", "database-id"];
const UNWRITABLE = ["EROFS", "EACCES", "EPERM"];

/** The name of a part of one agent's state. `agent` is undefined for the site's first. */
export function agentItem(part: "working" | "outcomes" | "schema", agent: string | undefined): string {
  return agent === undefined ? part : `${part}@${agent}`;
}

/** False for a file that this user may not look for, which is not lost. Reading it then gives the right error. */
export function isAbsent(path: string): boolean {
  try {
    return !statSync(path, { throwIfNoEntry: false });
  } catch {
    return false;
  }
}

/** Empty also where the folder is another user's, as the site's own folder may be. */
function itemsIn(folder: string | undefined): string[] {
  try {
    return folder ? readdirSync(folder).filter((name) => !name.startsWith(".")) : [];
  } catch (error) {
    if (["ENOENT", "ENOTDIR", "EACCES"].includes(codeOf(error) ?? "")) return [];
    throw error;
  }
}

function write(folder: string, items: ReadonlySet<string>): void {
  const missing = items.difference(new Set(itemsIn(folder)));
  if (missing.size === 0) return;
  if (mkdirSync(folder, { recursive: true, mode: 0o700 })) syncDirectory(dirname(folder));
  for (const item of missing) closeSync(openSync(join(folder, item), "a", 0o600));
  syncDirectory(folder);
}

/**
 * The parts of its state that a site has had, which tells one that was lost from one that was never made. Each item is
 * an empty file, so that processes can add items without a lock. The inventory is in the state folder. A site that
 * `init` made has a copy beside its configuration, which is read if the first is gone.
 */
export class Inventory {
  readonly isMadeByInit: boolean;
  readonly #inside: string;
  readonly #outside: string | undefined;
  /** Whether the state folder is the one that `init` made. */
  readonly #isInitsFolder: boolean;
  /** The items as this process last wrote them. */
  #known = new Set<string>();

  constructor(
    readonly stateDir: string,
    configPath?: string,
  ) {
    const site = dirname(configPath ?? "");
    this.isMadeByInit = configPath !== undefined && existsSync(join(site, MADE_BY_INIT));
    this.#inside = join(stateDir, INVENTORY_FOLDER);
    this.#outside = configPath && this.isMadeByInit ? join(site, INVENTORY_FOLDER, basename(configPath)) : undefined;
    this.#isInitsFolder = this.isMadeByInit && stateDir === join(site, "state");
  }

  items(): Set<string> {
    const inside = itemsIn(this.#inside);
    if (inside.length > 0) return new Set(inside);
    // Release 0.1.0 kept no inventory, but wrote these files only once both of its databases existed.
    const hasRun =
      this.isMadeByInit && !this.#has("database-id") && ["audited-policy.json", "working.sqlite"].some(this.#has);
    const outside = itemsIn(this.#outside);
    return new Set(outside.length === 0 && hasRun ? ["working", "outcomes"] : outside);
  }

  /** Whether this process has seen the item. It reads no file. */
  knows(item: string): boolean {
    return this.#known.has(item);
  }

  /** Whether the folder that `init` made is gone or emptied, where no copy of the inventory can say that it held nothing. */
  get isFolderLost(): boolean {
    return (
      this.#isInitsFolder &&
      NEVER_ALL_ABSENT.every((name) => isAbsent(join(this.stateDir, name))) &&
      !this.#canWriteOutside()
    );
  }

  /** Call it once the parts exist. It also brings the two copies into line. */
  add(...items: string[]): void {
    if (items.every((item) => this.#known.has(item))) return;
    const all = new Set([...this.items(), ...this.#known, ...items]);
    write(this.#inside, all);
    this.#changeOutside((folder) => write(folder, all));
    this.#known = all;
  }

  forget(items: readonly string[]): void {
    const kept = this.items().difference(new Set(items));
    const remove = (folder: string): void => {
      for (const item of items) rmSync(join(folder, item), { force: true });
    };
    // The item `folder` keeps the inventory from being empty, which would make the other copy count again.
    write(this.#inside, kept.add("folder"));
    remove(this.#inside);
    this.#changeOutside(remove);
    this.#known = this.#known.intersection(kept);
  }

  readonly #has = (name: string): boolean => existsSync(join(this.stateDir, name));

  #canWriteOutside(): boolean {
    try {
      accessSync(this.#outside ?? "", constants.W_OK);
      return true;
    } catch {
      return false;
    }
  }

  /** A service or a container may see the site's folder as read-only. */
  #changeOutside(change: (folder: string) => void): void {
    try {
      if (this.#outside) change(this.#outside);
    } catch (error) {
      if (!UNWRITABLE.includes(codeOf(error) ?? "")) throw error;
    }
  }
}
