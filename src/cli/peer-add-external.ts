import { resolve } from "node:path";
import { CARD_PATH, OLDER_CARD_PATH } from "../a2a/card.ts";
import { BEARER_HEADER, keyHeaderNamed } from "../a2a/card-security.ts";
import { CardError, type ExternalCard } from "../a2a/external-card.ts";
import { externalDestination } from "../config/derive.ts";
import { isSecureUrl } from "../config/fields.ts";
import { readCardKey, readRoots } from "../config/file-fields.ts";
import type { Config } from "../config/load.ts";
import type { ReadCard } from "../egress/external-agents.ts";
import { type Discovered, ExternalAgents } from "../egress/external-agents.ts";
import { TokenError } from "../egress/oauth-client.ts";
import type { HttpClient } from "../http/client.ts";
import { publicPem } from "../identity/keys.ts";
import { systemClock } from "../lib/clock.ts";
import { messageOf, OperatorError } from "../lib/errors.ts";
import type { Policy } from "../store/policy-schema.ts";
import { type Input, type Option, tell, UsageError } from "./command.ts";
import { nameOption, readNamedFile } from "./context.ts";

type ExternalEntry = Policy["outside_agents"][number];

/** The options of `peer add` that go with a card URL. */
export const CARD_OPTIONS: Readonly<Record<string, Option>> = {
  "api-key-file": { value: "FILE", help: "With a card URL: the key to present, which stays in that file" },
  "api-key-header": { value: "NAME", help: "The header that carries that key (default: as the card says, or Bearer)" },
  "client-id": { value: "ID", help: "With a card URL: get tokens as this OAuth client" },
  "client-secret-file": { value: "FILE", help: "That client's secret, which stays in that file" },
  "token-url": { value: "URL", help: "Where that client gets tokens (default: as the card says now)" },
  scope: { value: "SCOPE", repeats: true, help: "A scope that it asks for (default: those that the card requires)" },
  url: { value: "URL", help: "With a card URL: where to call the agent, if its card names the wrong address" },
  "card-key-file": { value: "FILE", help: "With a card URL: the public key that must have signed the card" },
  "ca-file": { value: "FILE", help: "With a card URL: its TLS roots, if they are private" },
};

const NEEDS = {
  "api-key-header": "api-key-file",
  "client-id": "client-secret-file",
  "client-secret-file": "client-id",
  "token-url": "client-id",
  scope: "client-id",
};
const SECURE_URL = "an https:// URL, without credentials or a fragment";

/** Letters that Unicode does not decompose into a plain letter and an accent. */
const PLAIN_LETTERS: Record<string, string> = {
  ß: "ss",
  æ: "ae",
  œ: "oe",
  ø: "o",
  đ: "d",
  ð: "d",
  þ: "th",
  ł: "l",
  ı: "i",
  ħ: "h",
};

/** Reads the command line, and the files that it names. The entry has no token URL or name yet unless one was given. */
export function externalEntryOf(input: Input): ExternalEntry {
  for (const [option, needed] of Object.entries(NEEDS))
    if (input.has(option) && !input.has(needed)) throw new UsageError(`--${option} needs --${needed}.`);
  input.refuseTogether("api-key-file", "client-id");
  if (!isSecureUrl(input.arg(0)))
    throw new UsageError("A card URL must be https://, without credentials or a fragment.");
  const secure = (option: string): string | undefined =>
    input.parsed(option, SECURE_URL, (given) => (isSecureUrl(given) ? new URL(given).href : undefined));
  const file = (option: string): string | undefined =>
    input.parsed(option, "a path", (path) => (path && resolve(path)) || undefined);
  const [cardKeyFile, caFile] = [input.option("card-key-file"), input.option("ca-file")];
  const clientId = input.parsed("client-id", "the client's id", (id) => id || undefined);
  return {
    name: nameOption(input) ?? "",
    added_at: new Date().toISOString(),
    card_url: new URL(input.arg(0)).href,
    interface_url: secure("url"),
    api_key_file: file("api-key-file"),
    api_key_header: input.parsed(
      "api-key-header",
      "a header's name, such as X-Api-Key",
      (name) => keyHeaderNamed(name)?.name,
    ),
    oauth:
      clientId === undefined
        ? undefined
        : {
            client_id: clientId,
            client_secret_file: file("client-secret-file") ?? "",
            token_url: secure("token-url") ?? "",
            scope: input.options("scope").join(" ") || undefined,
          },
    card_key: cardKeyFile && publicPem(readNamedFile(cardKeyFile, readCardKey)),
    tls_cas: caFile && readNamedFile(caFile, readRoots),
  };
}

function withCardPath(base: string, path: string): string {
  const url = new URL(base);
  url.pathname = url.pathname.replace(/\/$/, path);
  return url.href;
}

/**
 * Replacing an agent by the same card keeps each setting that is not given again, so that a pinned key is never dropped
 * by omission. Another card inherits nothing, because it must not be sent the earlier agent's credential.
 */
export function withEarlierSettings(given: ExternalEntry, earlier: ExternalEntry | undefined): ExternalEntry {
  const cardUrls = [CARD_PATH, OLDER_CARD_PATH].map((path) => withCardPath(given.card_url, path));
  if (!earlier || !cardUrls.includes(earlier.card_url)) return given;
  const { api_key_file, api_key_header, oauth } = given.api_key_file || given.oauth ? given : earlier;
  return {
    ...given,
    api_key_file,
    api_key_header,
    oauth,
    interface_url: given.interface_url ?? earlier.interface_url,
    card_key: given.card_key ?? earlier.card_key,
    tls_cas: given.tls_cas ?? earlier.tls_cas,
    own_authority: given.own_authority ?? earlier.own_authority,
  };
}

/** Completes an entry from the agent's card, and checks that calls could be made with it. Throws `OperatorError`. */
export async function completeEntry(given: ExternalEntry, config: Config, http: HttpClient): Promise<ExternalEntry> {
  const agents = new ExternalAgents(http, systemClock);
  const entry = { ...given };
  try {
    const read = await findCard(entry, config, agents);
    const { card } = read;
    if (entry.oauth) entry.oauth = pinTokenUrl(entry.oauth, entry.card_url, card);
    const found = await agents.find(externalDestination(config, entry), read);
    entry.name ||= destinationName(card.agent.name ?? "");
    if (!entry.name) throw new OperatorError("The card's name does not make a destination name. Give one with --name.");
    describeCredential(entry, found);
    return entry;
  } catch (error) {
    if (error instanceof OperatorError) throw error;
    const problem = messageOf(error);
    if (error instanceof TokenError)
      throw new OperatorError(
        `No token was issued at ${entry.oauth?.token_url}: ${problem}.${adviceFor(problem, entry)}`,
      );
    throw new OperatorError(`The card at ${entry.card_url} cannot be used: ${problem}.${adviceFor(problem, entry)}`);
  }
}

/** Sets `entry.card_url`. A base URL stands for the card at its well-known path, or else at the older one. */
async function findCard(entry: ExternalEntry, config: Config, agents: ExternalAgents): Promise<ReadCard> {
  const base = entry.card_url;
  const oauth = entry.oauth?.token_url ? entry.oauth : undefined;
  const readAt = async (path: string): Promise<ReadCard> => {
    entry.card_url = withCardPath(base, path);
    return agents.readCard(externalDestination(config, { ...entry, oauth }));
  };
  return readAt(CARD_PATH).catch((error: unknown) => {
    const tried = entry.card_url;
    if (tried === base || !(error instanceof CardError) || error.cause !== 404) throw error;
    return readAt(OLDER_CARD_PATH).catch((older: unknown) => {
      if (!(older instanceof CardError) || older.cause !== 404) throw older;
      entry.card_url = tried;
      throw error;
    });
  });
}

function pinTokenUrl(oauth: NonNullable<ExternalEntry["oauth"]>, cardUrl: string, card: ExternalCard): typeof oauth {
  const offered = card.clientCredentials;
  const scope = oauth.scope ?? (offered?.scopes.join(" ") || undefined);
  if (oauth.token_url) return { ...oauth, scope };
  if (!offered) throw new CardError("it names no token URL for client credentials; give one with --token-url");
  const url = URL.parse(offered.tokenUrl, cardUrl);
  // Plain HTTP is for an agent on this host. A card from elsewhere must not direct the secret to a local port.
  const isLocalCard = cardUrl.startsWith("http:");
  if (!url || !isSecureUrl(url.href) || (url.protocol !== "https:" && !isLocalCard))
    throw new CardError("its token URL is not https://; give the right one with --token-url");
  return { ...oauth, scope, token_url: url.href };
}

function destinationName(cardName: string): string {
  return cardName
    .normalize("NFKD")
    .toLowerCase()
    .replace(/\p{M}/gu, "")
    .replace(/\P{ASCII}/gu, (letter) => PLAIN_LETTERS[letter] ?? " ")
    .replace(/[^a-z0-9]+/g, "-")
    .replace(/^[^a-z]+|-$/g, "")
    .slice(0, 64);
}

function describeCredential({ oauth }: ExternalEntry, { keyHeader, card }: Discovered): void {
  if (oauth) {
    const scope = oauth.scope ? ` for the scope ${oauth.scope}` : "";
    tell(`Tokens come from ${oauth.token_url}${scope}. The secret goes only there, even if the card changes.`);
  } else if (keyHeader) {
    const header = keyHeader.prefix === BEARER_HEADER.prefix ? "Authorization: Bearer" : keyHeader.name;
    tell(`The key is sent in the header ${header}. If the agent expects another, give --api-key-header.`);
  } else if (card.declaresSchemes) {
    const options = card.clientCredentials ? "--client-id and --client-secret-file" : "--api-key-file";
    tell(
      `No credential is sent, though the card offers a way to authenticate. If the agent answers 401, add it again with ${options}, and with --name and --replace.`,
    );
  }
}

function adviceFor(problem: string, { oauth, api_key_file: keyFile }: ExternalEntry): string {
  if (/UNABLE_TO_|SELF_SIGNED/.test(problem)) return " If its CA is private, name it with --ca-file.";
  if (problem.startsWith("the token URL")) return "";
  if (/API key;|HTTP 40[13]/.test(problem)) {
    if (oauth) return oauth.token_url ? " Check the scope." : " To read it with a token, give --token-url.";
    return keyFile
      ? " Check the key, or name its header with --api-key-header."
      : " Name the key's file with --api-key-file.";
  }
  return /HTTP 40[45]|not a JSON/.test(problem) ? " Give the card's URL, or a base URL that ends in /." : "";
}
