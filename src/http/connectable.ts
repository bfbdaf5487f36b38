import { networkErrorName } from "./client.ts";

/** Connects to a URL's host and hangs up, so that no request is sent. Resolves to why that failed, if it did. */
export async function connectionFault(url: URL, timeoutMs: number): Promise<string | undefined> {
  const { createConnection } = await import("node:net");
  const port = Number(url.port) || (url.protocol === "https:" ? 443 : 80);
  return new Promise((resolve) => {
    const socket = createConnection({ host: url.hostname.replace(/^\[|\]$/g, ""), port, timeout: timeoutMs });
    const end = (fault?: string): void => {
      socket.destroy();
      resolve(fault);
    };
    socket.on("connect", () => end());
    socket.on("timeout", () => end("timeout"));
    socket.on("error", (error) => end(networkErrorName(error)));
  });
}
