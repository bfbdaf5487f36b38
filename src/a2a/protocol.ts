/** The ways to speak A2A, best first: 1.0 over JSON-RPC, 1.0 over HTTP+JSON, and 0.3 over JSON-RPC. */
export const PROTOCOLS = ["1.0", "1.0-rest", "0.3"] as const;
export type Protocol = (typeof PROTOCOLS)[number];
