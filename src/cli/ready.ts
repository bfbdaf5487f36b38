import * as z from "zod";
import { ConfigSource } from "../config/source.ts";
import { HttpClient } from "../http/client.ts";
import { OperatorError } from "../lib/errors.ts";
import type { Command } from "./command.ts";
import { probe } from "./doctor/probe.ts";

/** Only the port is read, so that a key file that is being replaced does not make a serving sidecar look unready. */
const addressSchema = z.object({
  sidecar: z.object({
    loopback_port: z.coerce.number().default(8080),
  }),
});

/** For probes that run inside the container, whose image has no curl. */
export const ready: Command = {
  async run(input) {
    const source = new ConfigSource(input.configPathWithoutState);
    const address = addressSchema.safeParse(source.value).data;
    if (!address) throw new OperatorError(`${source.path} gives no loopback port. Run \`aac-sidecar check\`.`);
    const url = `http://127.0.0.1:${address.sidecar.loopback_port}/readyz`;
    const answer = await probe(new HttpClient(), url, {});
    if (typeof answer === "string") throw new OperatorError(`${url} does not answer (${answer}). Start the sidecar.`);
    if (answer.status !== 200)
      throw new OperatorError(`${url} answers HTTP ${answer.status}. The sidecar's log says why.`);
    input.result({ ready: true }, "The sidecar is ready.");
  },
};
