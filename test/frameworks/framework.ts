/** What each framework's file exports. Its agent answers every message with `answerTo` of the message's text. */
export interface Framework {
  /** Resolves once the agent listens on this port of 127.0.0.1. */
  serve(port: number): Promise<unknown>;
  /** Sends `text` in each way that the framework's client has, and gives the text of each answer. */
  ask(baseUrl: string, token: string, text: string): Promise<string[]>;
}

export function answerTo(text: string): string {
  return `heard: ${text}`;
}

export function fetchWith(token: string): typeof fetch {
  return ((url: string, init?: RequestInit) => {
    const headers = new Headers(init?.headers);
    headers.set("authorization", `Bearer ${token}`);
    return fetch(url, { ...init, headers });
  }) as typeof fetch;
}

export function listen(
  app: { listen(port: number, host: string, done: () => void): unknown },
  port: number,
): Promise<void> {
  return new Promise((resolve) => app.listen(port, "127.0.0.1", resolve));
}
