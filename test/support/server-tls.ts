import { createAuthority, generateKey, issueLeaf, privatePem, startingAt } from "../../src/identity/issue.ts";

/** PEM text. */
export interface ServerTls {
  ca: string;
  cert: string;
  key: string;
}

/** A server certificate from a CA of its own. */
export async function serverTls(hosts: readonly string[] = ["127.0.0.1", "localhost"]): Promise<ServerTls> {
  const validity = startingAt(Date.now(), 86_400_000);
  const [ca, key] = [await createAuthority(generateKey("ES256"), validity), generateKey("ES256")];
  return { ca: ca.certificate.pem, cert: (await issueLeaf(ca, key, { hosts }, validity)).pem, key: privatePem(key) };
}
