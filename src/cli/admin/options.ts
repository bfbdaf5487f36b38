import type { Option } from "../command.ts";

export const AGENT_OPTION: Record<string, Option> = {
  as: { value: "NAME", help: "Only at this agent (default: every agent of the site)" },
};

export const LIMIT_OPTION: Record<string, Option> = {
  limit: { value: "N", help: "Show at most N, up to 10000 (default: 100)" },
};
