import { Refusal } from "../../src/lib/errors.ts";

type Type<E> = abstract new (...parameters: never[]) => E;

/** The error that `work` throws. The test fails if there is none, or if it is of another type. */
export async function failure<E>(type: Type<E>, work: () => unknown): Promise<E> {
  try {
    await work();
  } catch (error) {
    if (error instanceof type) return error;
    throw error;
  }
  throw new Error(`expected a ${type.name}, but nothing was thrown`);
}

/** The code with which `work` is refused, followed by the detail if there is one. */
export async function refusal(work: () => unknown): Promise<string> {
  const { code, detail } = await failure(Refusal, work);
  return detail === null ? code : `${code}: ${detail}`;
}
