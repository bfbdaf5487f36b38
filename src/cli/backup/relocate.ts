import { existsSync } from "node:fs";
import { dirname, isAbsolute, join, relative, resolve } from "node:path";
import { type Document, isCollection, parseDocument } from "yaml";
import { ConfigSource } from "../../config/source.ts";
import { replaceFile } from "../../lib/files.ts";
import { isObject } from "../../lib/json/admit.ts";
import { readText } from "../../lib/json/text.ts";
import type { Policy } from "../../store/policy-schema.ts";
import { nameInBackup, pathSettingsIn } from "./paths.ts";

/** Points a restored site's settings at its own files. Otherwise it would share the state of the site that it copies. */
export class Relocation {
  /** One line for each setting that was changed. */
  readonly changes: string[] = [];

  constructor(
    /** Where the site was when it was backed up. */
    private readonly origin: string,
    /** Where its files are while they are being restored. */
    private readonly staging: string,
    /** Where they will be. */
    private readonly target: string,
  ) {}

  /** Rewrites the configuration file `name`, only if one of its paths would lead out of the restored folder. */
  configuration(name: string): void {
    const file = join(this.staging, name);
    const document = parseDocument(readText(file), { intAsBigInt: true, merge: true });
    const before = this.changes.length;
    for (const { keys, path } of pathSettingsIn(new ConfigSource(file).value)) {
      // A device, such as /dev/stdout, is in no backup.
      if (/^\/dev\/(std|fd\/|null$)|^\/proc\//.test(path)) continue;
      const place = nameInBackup(this.origin, resolve(this.origin, dirname(name), path));
      if (!isAbsolute(path) && join(dirname(name), path).replace(/\/$/, "") === (place || ".")) continue;
      const moved = relative(dirname(file), join(this.staging, place)) || ".";
      // A setting that comes from an alias has no node of its own, so its block is written out first.
      for (let depth = 1; depth < keys.length; depth++) this.#expandAlias(document, keys.slice(0, depth));
      document.setIn(keys, moved);
      this.changes.push(`${name}: ${keys.join(".")} was ${path}, and is now ${moved}`);
    }
    if (this.changes.length > before) replaceFile(file, document.toString({ lineWidth: 0 }), 0o600);
  }

  /** The policy names files by their absolute paths. */
  policy(policy: Policy): void {
    for (const { keys, path } of pathSettingsIn(policy)) {
      const place = nameInBackup(this.origin, path);
      const holder = keys.slice(0, -1).reduce<unknown>((at, key) => (at as Record<string, unknown>)[key], policy);
      if (isObject(holder) && existsSync(join(this.staging, place)))
        holder[String(keys.at(-1))] = join(this.target, place);
    }
  }

  #expandAlias(document: Document, keys: readonly (string | number)[]): void {
    if (isCollection(document.getIn(keys))) return;
    const value = keys.reduce((at, key) => at[key], document.toJS());
    document.setIn(keys, document.createNode(value));
  }
}
