import { once } from "node:events";
import { serveStdio } from "@modelcontextprotocol/server/stdio";
import { AMOUNT_RULE, parseAmount } from "../authority/amounts.ts";
import { OperatorError } from "../lib/errors.ts";
import { AS_OPTION, actingConfig } from "./agent-options.ts";
import type { Command } from "./command.ts";
import { untilStopped } from "./context.ts";
import { Allowance } from "./mcp/allowance.ts";
import { Conversations } from "./mcp/conversations.ts";
import { mcpServer } from "./mcp/tools.ts";
import { sendingSidecar } from "./running-sidecar.ts";

export const mcp: Command = {
  options: {
    ...AS_OPTION,
    "amount-max": { value: "N", help: "The most that the model may spend in total, in minor units (default: 0)" },
    class: { value: "NAME", help: "The class of action of its messages (default: each destination's)" },
  },
  async run(input) {
    const allowance = new Allowance(input.parsed("amount-max", AMOUNT_RULE, parseAmount) ?? 0n);
    const config = actingConfig(input);
    const className = input.option("class");
    if (className !== undefined && !Object.hasOwn(config.classes_of_action, className))
      throw new OperatorError("--class names no class of action. Give one from classes_of_action.");
    // The SDK may build more than one server while it negotiates a version, and all must share the allowance.
    const conversations = new Conversations(sendingSidecar(config), allowance, className);
    const server = serveStdio(() => mcpServer(conversations));
    await Promise.race([once(process.stdin, "end"), untilStopped()]);
    await server.close();
  },
};
