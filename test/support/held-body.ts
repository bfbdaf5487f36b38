import { type Answered, answered, asBytes } from "./messages.ts";
import { post, type Site } from "./site.ts";

export interface HeldBody {
  answer: Promise<Answered>;
  /** Sends the last byte. */
  finish(): Promise<Answered>;
}

/** Posts all but the last byte of a body, with no declared length, to a site's external listener. */
export function holdBody(site: Site, path: string, value: unknown, headers: Record<string, string> = {}): HeldBody {
  const bytes = asBytes(value);
  const { promise: released, resolve: release } = Promise.withResolvers<void>();
  const body = new ReadableStream({
    start: (stream) => stream.enqueue(bytes.subarray(0, -1)),
    async pull(stream) {
      await released;
      stream.enqueue(bytes.subarray(-1));
      stream.close();
    },
  });
  const answer = answered(site.fetch(path, { ...post("", headers), body }));
  return {
    answer,
    finish() {
      release();
      return answer;
    },
  };
}
