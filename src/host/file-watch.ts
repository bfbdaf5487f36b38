import { checkSettings } from "../config/checks.ts";
import { type Chain, fileFields, type Loaded } from "../config/file-fields.ts";
import { type Config, loadConfig } from "../config/load.ts";
import type { Trust } from "../identity/trust.ts";
import type { Clock } from "../lib/clock.ts";
import { OperatorError } from "../lib/errors.ts";
import { fileStamp } from "../lib/files.ts";
import type { Log } from "../telemetry/log.ts";

/** Reading every file is costly, so files that were refused are not read at each poll. */
const RETRY_MS = 5000;

/** The certificates that run out, each with its key and the way that key is read. */
const PAIRS = [
  ["sidecar", "tls_cert_file", "tls_key_file", "tlsKey"],
  ["agent", "svid_cert_file", "svid_key_file", "signingKey"],
  ["agent", "attestation_cert_file", "attestation_key_file", "signingKey"],
] as const;

function pemOf({ content }: Loaded<Chain>): string {
  return content.map(({ pem }) => pem).join("");
}

/** `config` with one pair as it is on disk now, if that has changed. Throws if the new pair cannot be used. */
function withPair(config: Config, [section, certSetting, keySetting, keyKind]: (typeof PAIRS)[number]): Config {
  const settings = config[section] as Record<string, unknown>;
  const serving = settings[certSetting] as Loaded<Chain> | undefined;
  if (!serving) return config;
  const fields = fileFields(config.source, () => {});
  const chain = fields.chain.parse(serving.path);
  if (pemOf(chain) === pemOf(serving)) return config;
  const key = fields[keyKind].parse((settings[keySetting] as Loaded<unknown>).path);
  const next = { ...config, [section]: { ...settings, [certSetting]: chain, [keySetting]: key } };
  checkSettings(next, (isWrong, _, message) => {
    if (isWrong) throw new OperatorError(message);
  });
  return next;
}

export interface FileWatchOptions {
  config(): Config;
  /** Throws, and changes nothing, unless the configuration can take over. */
  adopt(config: Config): void;
  trust: Trust;
  log: Log;
  clock: Clock;
}

/** Takes up the files that a configuration names once they have changed and come to rest. */
export class FileWatch {
  #seen = "";
  #refused: { state: string; until: number; error: unknown } | undefined;

  constructor(private readonly options: FileWatchOptions) {}

  /** Throws while a changed file cannot be used. It is tried again, as time or other trust may mend it. */
  poll(): void {
    const { config, adopt, trust, log, clock } = this.options;
    if (!this.#haveSettled(config())) return;
    const state = `${trust.generation} ${this.#seen}`;
    if (this.#refused?.state === state && clock.elapsed() < this.#refused.until) throw this.#refused.error;
    try {
      adopt(loadConfig(config().source));
      log.info("changed certificates and keys were taken up");
    } catch (error) {
      this.#refused = { state, until: clock.elapsed() + RETRY_MS, error };
      this.#takeUpSoundPairs();
      throw error;
    }
  }

  /** One bad file must not keep another certificate from being renewed before it runs out. */
  #takeUpSoundPairs(): void {
    const { config, adopt, log } = this.options;
    for (const pair of PAIRS) {
      try {
        const next = withPair(config(), pair);
        if (next === config()) continue;
        adopt(next);
        log.info("changed certificates and keys were taken up", { setting: `${pair[0]}.${pair[1]}` });
      } catch {
        // Loading the whole configuration has already said what is wrong, or will once the first fault is mended.
      }
    }
  }

  /** A certificate and its key are replaced one after the other, so a change counts once two polls agree on it. */
  #haveSettled({ files }: Config): boolean {
    const stamps = [...files.keys()].map(fileStamp).join();
    const isSteady = stamps === this.#seen;
    this.#seen = stamps;
    return isSteady && stamps !== [...files.values()].join();
  }
}
