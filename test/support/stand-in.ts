import { readFileSync } from "node:fs";
import { createServer, type RequestListener } from "node:http";
import { createServer as createTlsServer } from "node:https";
import { onCleanUp } from "./binary.ts";
import type { Site } from "./site.ts";

export function tlsFilesOf(site: Site): [cert: string, key: string] {
  return [site.path("sidecar/server.crt"), site.path("sidecar/server.key")];
}

/** Takes the place of a site's sidecar or of its agent, with a server that checks nothing and is free to misbehave. */
export async function standIn(site: Site, part: "sidecar" | "agent", listener: RequestListener): Promise<void> {
  const [cert, key] = tlsFilesOf(site).map((file) => readFileSync(file));
  const server = part === "agent" ? createServer(listener) : createTlsServer({ cert, key }, listener);
  const { port } = new URL(part === "agent" ? (site.made.handler_url ?? "") : site.made.url);
  onCleanUp(() => server.close().closeAllConnections());
  await new Promise<void>((resolve) => server.listen(Number(port), "127.0.0.1", resolve));
}
