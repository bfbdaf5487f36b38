import { sdkOver } from "./sdk-1.ts";

export const { serve, ask } = sdkOver("HTTP+JSON");
