import { loadConfig } from "../config/load.ts";
import { ConfigSource } from "../config/source.ts";
import { Host } from "../host/host.ts";
import { systemClock } from "../lib/clock.ts";
import { messageOf } from "../lib/errors.ts";
import { Log } from "../telemetry/log.ts";
import type { Command } from "./command.ts";
import { MIGRATION_OPTIONS, migrationFlags, untilStopped } from "./context.ts";

export const serve: Command = {
  options: {
    ...MIGRATION_OPTIONS,
    "new-state": { help: "Start although state that the site once had is lost. Give it only once" },
    version: { help: "Print the version" },
  },
  async run(input) {
    process.umask(0o077);
    const flags = migrationFlags(input);
    const config = loadConfig(new ConfigSource(input.configPath), { isStarting: true });
    const log = new Log(config.sidecar.log_level, systemClock);
    // The sidecar keeps running if its stderr is closed.
    process.stderr.on("error", () => {});
    process.on("unhandledRejection", (error) => log.error("background work failed", { cause: messageOf(error) }));
    const stopped = untilStopped();
    const host = await Host.open(config, { ...flags, newState: input.has("new-state"), log, clock: systemClock });
    process.on("SIGHUP", () => host.reload());
    try {
      await host.start();
      Bun.unsafe.setJITPolicy(1);
      log.info("stopping", { signal: await stopped });
    } finally {
      await host.stop();
    }
  },
};
