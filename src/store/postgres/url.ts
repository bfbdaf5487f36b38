import { isIPv4 } from "node:net";
import { isAbsolute } from "node:path";

const URL_FORM = "postgres://user:password@host:5432/database";
/** libpq's `require` and `verify-ca` check less than `verify-full`. We accept the names and make the full check. */
const TLS_MODES = ["require", "verify-ca", "verify-full"];
const PLAIN_MODES = ["disable", "allow", "prefer"];

/** Where a PostgreSQL database is, and how to sign in. It holds a password, so it is never logged. */
export interface DatabaseAddress {
  hostname: string;
  port: number;
  username: string;
  password: string;
  database: string;
  usesTls: boolean;
  /** The roots that verify the server, if they are not the system's. */
  caFile: string | undefined;
}

function decoded(parts: string[]): string[] {
  try {
    return parts.map(decodeURIComponent);
  } catch {
    return [];
  }
}

/** Reads a connection URL, or says why it cannot be used. The reason never quotes the URL, which holds a password. */
export function parseDatabaseUrl(text: string): DatabaseAddress | string {
  const url = /[\s#]/.test(text) ? null : URL.parse(text);
  const [username, password = "", database] = url ? decoded([url.username, url.password, url.pathname.slice(1)]) : [];
  if (!url || !/^postgres(ql)?:$/.test(url.protocol) || !/^[\w.:[\]-]+$/.test(url.hostname) || !username || !database)
    return `must have the form ${URL_FORM}, with the user and password percent-encoded`;
  const names = [...url.searchParams.keys()];
  if (names.some((name) => name !== "sslmode" && name !== "sslrootcert") || new Set(names).size < names.length)
    return "takes only the parameters sslmode and sslrootcert, once each; remove the others";

  const hostname = url.hostname.replace(/^\[|\]$/g, "").toLowerCase();
  const [mode, caFile] = [url.searchParams.get("sslmode"), url.searchParams.get("sslrootcert") ?? undefined];
  // A name such as 127.0.0.999 is no address, and DNS could lead it anywhere.
  const isLocal = isIPv4(hostname) ? hostname.startsWith("127.") : ["localhost", "::1"].includes(hostname);
  if (mode !== null && !TLS_MODES.includes(mode) && !(isLocal && PLAIN_MODES.includes(mode)))
    return "must use TLS unless the database is on loopback; remove sslmode, or write sslmode=verify-full";
  if (caFile !== undefined && caFile !== "system" && !isAbsolute(caFile))
    return "must give sslrootcert as an absolute path";
  const usesTls = !isLocal || caFile !== undefined || TLS_MODES.includes(mode ?? "");
  const port = Number(url.port || 5432);
  return { hostname, port, username, password, database, usesTls, caFile: caFile === "system" ? undefined : caFile };
}
