import type { KeyObject } from "node:crypto";
import { JWKS_PATH, withBareScopes } from "../../a2a/card.ts";
import { cardJwk, signCard } from "../../a2a/card-signature.ts";
import { cardFor, cardReaderOf } from "../../a2a/dialects/v03-card.ts";
import { jsonResponse } from "../../http/responses.ts";
import { keyFingerprint, sha256 } from "../../identity/keys.ts";
import { type Clock, unixSeconds } from "../../lib/clock.ts";
import type { JsonObject } from "../../lib/json/admit.ts";

const CACHE_CONTROL = "public, max-age=300";
export const CARD_VARIES_BY = "User-Agent, A2A-Version";

export interface CardContent {
  card: JsonObject;
  /** The origin that the card names, where its keys are too. */
  baseUrl: string;
  /** Each one signs the card. There are two while the key is being rotated. */
  signingKeys: readonly KeyObject[];
}

interface Served {
  body: string;
  etag: string;
}

/** A Go program sends this User-Agent unless it sets its own, and the Go SDK does not. */
function isGoClient({ headers }: Request): boolean {
  return headers.get("user-agent")?.startsWith("Go-http-client/") === true;
}

/** The card or its keys, as the client behind `request` can read them. */
export async function cardDocument(
  { card, baseUrl, signingKeys }: CardContent,
  document: "card" | "keys",
  request: Request,
): Promise<JsonObject> {
  if (document === "keys") return { keys: await Promise.all(signingKeys.map(cardJwk)) };
  const form = isGoClient(request) ? withBareScopes(card) : card;
  const signed = signingKeys.length > 0 ? await signCard(form, signingKeys, baseUrl + JWKS_PATH) : form;
  const reader = cardReaderOf(request);
  // The Go form is for A2A 1.0, so it gains no members of 0.3 that its signature would not cover.
  return cardFor(isGoClient(request) && reader === "unknown" ? "1.0" : reader, signed);
}

function served(document: unknown): Served {
  const body = JSON.stringify(document);
  return { body, etag: `"${sha256(body).slice(0, 32)}"` };
}

/** One version of the Agent Card and its keys. It is signed when it is first asked for. */
export class PublishedCard {
  readonly #identity: string;
  #modifiedAt: number;
  readonly #documents = new Map<string, Promise<Served>>();

  constructor(
    private readonly content: CardContent,
    clock: Clock,
  ) {
    this.#identity = JSON.stringify([content.card, content.signingKeys.map((key) => keyFingerprint(key))]);
    this.#modifiedAt = unixSeconds(clock) * 1000;
  }

  /** A reload that changes nothing keeps the earlier one, and so its validators. */
  orUnchanged(earlier: PublishedCard | undefined): PublishedCard {
    if (!earlier) return this;
    if (earlier.#identity === this.#identity) return earlier;
    // A date counts whole seconds, and must tell two versions of one second apart.
    this.#modifiedAt = Math.max(this.#modifiedAt, earlier.#modifiedAt + 1000);
    return this;
  }

  async respond(document: "card" | "keys", request: Request): Promise<Response> {
    const { headers } = request;
    const variant = `${document} ${isGoClient(request)} ${cardReaderOf(request)}`;
    const built = this.#documents.get(variant) ?? cardDocument(this.content, document, request).then(served);
    this.#documents.set(variant, built);
    const { body, etag } = await built;
    const validators = {
      vary: CARD_VARIES_BY,
      etag,
      "last-modified": new Date(this.#modifiedAt).toUTCString(),
      "cache-control": CACHE_CONTROL,
    };
    const tags = headers.get("if-none-match")?.split(",");
    const isCurrent = tags
      ? tags.some((tag) => ["*", etag, `W/${etag}`].includes(tag.trim()))
      : Date.parse(headers.get("if-modified-since") ?? "") >= this.#modifiedAt;
    return isCurrent ? new Response(null, { status: 304, headers: validators }) : jsonResponse(body, 200, validators);
  }
}
