import { randomUUID } from "node:crypto";
import { readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { run, tempFolder } from "./binary.ts";

const KEYS = {
  rsa: ["rsa:2048"],
  p256: ["ec", "-pkeyopt", "ec_paramgen_curve:P-256"],
  p384: ["ec", "-pkeyopt", "ec_paramgen_curve:P-384"],
};

export const CA = ["basicConstraints=critical,CA:TRUE", "keyUsage=critical,keyCertSign,cRLSign"];

/** The paths of a certificate and its key, made by an issuer other than our own code. */
export interface Issued {
  cert: string;
  key: string;
  /** The certificate and its intermediates, without the root. */
  chain: string;
}

/** Without an issuer, it signs itself. */
export async function issue(keyType: keyof typeof KEYS, extensions: string[], issuer?: Issued): Promise<Issued> {
  const folder = tempFolder();
  const made = { cert: join(folder, "cert.pem"), key: join(folder, "key.pem"), chain: join(folder, "chain.pem") };
  const { code, stderr } = await run([
    ...["openssl", "req", "-config", "/dev/null", "-x509", "-nodes", "-days", "90", "-subj", `/O=${randomUUID()}`],
    ...["-newkey", ...KEYS[keyType], "-keyout", made.key, "-out", made.cert],
    ...(issuer ? ["-CA", issuer.cert, "-CAkey", issuer.key] : []),
    ...extensions.flatMap((extension) => ["-addext", extension]),
  ]);
  if (code !== 0) throw new Error(stderr);
  writeFileSync(made.chain, issuer ? readFileSync(made.cert, "utf8") + readFileSync(issuer.chain, "utf8") : "");
  return made;
}

/** A server's certificate in the manner of a public CA: an RSA key, under an intermediate. */
export async function publicCertificate(names = "IP:127.0.0.1,DNS:localhost"): Promise<Issued & { root: string }> {
  const root = await issue("p384", CA);
  const extensions = [`subjectAltName=${names}`, "basicConstraints=critical,CA:FALSE", "extendedKeyUsage=serverAuth"];
  return { ...(await issue("rsa", extensions, await issue("rsa", CA, root))), root: root.cert };
}

/** A workload's certificate with the extensions that the X.509-SVID standard gives it. */
export function svid(id: string, issuer: Issued, more: string[] = []): Promise<Issued> {
  const extensions = [
    `subjectAltName=URI:${id}`,
    "basicConstraints=critical,CA:FALSE",
    "keyUsage=critical,digitalSignature,keyEncipherment,keyAgreement",
    "extendedKeyUsage=serverAuth,clientAuth",
  ];
  return issue("p256", [...extensions, ...more], issuer);
}
