import { generateKeyPairSync, randomUUID } from "node:crypto";
import { readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { SignJWT } from "jose";
import { publicPem } from "../../src/identity/keys.ts";
import { freePort, tempFolder } from "../support/binary.ts";
import { fire, type Shot } from "../support/load.ts";
import type { Site } from "../support/site.ts";
import { tlsFilesOf } from "../support/stand-in.ts";
import { type Contender, scaled } from "./measure.ts";
import { a2aShot, launch, MEASURED_CORE, serverScript } from "./stage.ts";

/** The rivals keep no record of proofs and cache no result, so their credentials may come round again. */
const DISTINCT_CREDENTIALS = 2000;

interface Credentials {
  publicKeyFile: string;
  shot(): Shot;
}

/** A token and a proof as two JWTs, of about the sizes of ours. */
async function signedCredentials(alg: "EdDSA" | "ES256"): Promise<Credentials> {
  const { privateKey } =
    alg === "EdDSA" ? generateKeyPairSync("ed25519") : generateKeyPairSync("ec", { namedCurve: "P-256" });
  const publicKeyFile = join(tempFolder(), "public.pem");
  writeFileSync(publicKeyFile, publicPem(privateKey));
  const jwt = (filler: number): Promise<string> =>
    new SignJWT({ jti: randomUUID(), filler: "x".repeat(filler) }).setProtectedHeader({ alg }).sign(privateKey);
  const pool = await Promise.all(
    Array.from({ length: scaled(DISTINCT_CREDENTIALS) }, async () => ({
      authorization: `Bearer ${await jwt(150)}`,
      dpop: await jwt(700),
    })),
  );
  let next = 0;
  return { publicKeyFile, shot: () => a2aShot(pool[next++ % pool.length] ?? {}) };
}

/** A rival that admitted everything would be measured doing less than we do. */
async function mustRefuseForgeries(rival: Contender): Promise<Contender> {
  for (const name of ["authorization", "dpop"]) {
    const { headers, body } = rival.shot();
    if (!headers[name]) continue;
    const forged = { headers: { ...headers, [name]: `${headers[name].slice(0, -12)}${"A".repeat(12)}` }, body };
    const wasAdmitted = await fire(rival, [forged], 1).then(Boolean, () => false);
    if (wasAdmitted) throw new Error(`${rival.name} admitted a forged ${name} header.`);
  }
  return rival;
}

/** Other servers in a sidecar's place, with its certificate and its agent. */
export class Rivals {
  readonly #folder = tempFolder();
  readonly #agent: URL;

  constructor(private readonly site: Site) {
    this.#agent = new URL(site.made.handler_url ?? "");
  }

  async floor(): Promise<Contender> {
    const { publicKeyFile, shot } = await signedCredentials("EdDSA");
    const command = (port: string): string[] => [
      ...[process.execPath, serverScript("floor"), port],
      ...[...tlsFilesOf(this.site), publicKeyFile, this.#agent.href],
    ];
    return mustRefuseForgeries(await this.#start("Floor: bare Bun proxy, two checks", command, shot, 8000));
  }

  /** With `keyHeaders` it checks that API key, and otherwise two signatures. A probe with forgeries would warm it up. */
  async sdk(keyHeaders?: Record<string, string>, { isProbed = true } = {}): Promise<Contender> {
    const { publicKeyFile, shot } = await signedCredentials("EdDSA");
    const script = join(this.#folder, "sdk.mjs");
    const built = await Bun.build({ entrypoints: [serverScript("sdk")], target: "node" });
    await Bun.write(script, built.outputs[0] ?? "");
    const command = (port: string): string[] => [
      ...["env", "NODE_ENV=production", "node", script, port],
      ...[...tlsFilesOf(this.site), publicKeyFile, keyHeaders?.authorization?.slice(7) ?? ""],
    ];
    const name = `Official SDK server, ${keyHeaders ? "key check" : "two jose checks"}`;
    const server = await this.#start(name, command, keyHeaders ? () => a2aShot(keyHeaders) : shot, 4000);
    return isProbed ? mustRefuseForgeries(server) : server;
  }

  /** The SDK server, checking one bearer JWT. */
  async sdkWithJwt(): Promise<Contender> {
    const rival = await this.sdk();
    const shot = (): Shot => a2aShot({ authorization: rival.shot().headers.authorization ?? "" });
    return { ...rival, name: "Official SDK server, one jose check", shot };
  }

  /** HAProxy has no EdDSA, so it checks ES256. */
  async haproxy(): Promise<Contender> {
    const { publicKeyFile, shot } = await signedCredentials("ES256");
    const pem = this.#write("haproxy.pem", ...tlsFilesOf(this.site).map((file) => readFileSync(file, "utf8")));
    const settings = (port: string): string => `global
        nbthread 1
        maxconn 256
      listen a2a
        mode http
        timeout connect 5s
        timeout client 60s
        timeout server 60s
        bind 127.0.0.1:${port} ssl crt ${pem}
        http-request deny unless { http_auth_bearer,jwt_verify(ES256,${publicKeyFile}) -m int 1 }
        http-request deny unless { req.fhdr(dpop),jwt_verify(ES256,${publicKeyFile}) -m int 1 }
        http-reuse always
        server agent ${this.#agent.host}`;
    const command = (port: string): string[] => ["haproxy", "-f", this.#write("haproxy.cfg", settings(port))];
    return mustRefuseForgeries(await this.#start("HAProxy, two jwt_verify checks", command, shot, 8000));
  }

  nginx(keyHeaders: Record<string, string>): Promise<Contender> {
    const [cert, key] = tlsFilesOf(this.site);
    const temporary = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"].map((kind) => `${kind}_temp_path .;`);
    const settings = (port: string): string => `daemon off; master_process off; pid nginx.pid; events {}
      http {
        access_log off; keepalive_requests 1000000; ${temporary.join(" ")}
        upstream agent { server ${this.#agent.host}; keepalive 64; keepalive_requests 1000000; }
        server {
          listen 127.0.0.1:${port} ssl; ssl_certificate ${cert}; ssl_certificate_key ${key};
          ssl_protocols TLSv1.3;
          location / { proxy_pass http://agent; proxy_http_version 1.1; proxy_set_header Connection ""; }
        }
      }`;
    const command = (port: string): string[] => [
      ...["nginx", "-e", "stderr", "-p", this.#folder],
      ...["-c", this.#write("nginx.conf", settings(port))],
    ];
    return this.#start("nginx, no check", command, () => a2aShot(keyHeaders), 24_000);
  }

  #write(name: string, ...lines: string[]): string {
    const path = join(this.#folder, name);
    writeFileSync(path, `${lines.join("\n")}\n`);
    return path;
  }

  async #start(name: string, command: (port: string) => string[], shot: () => Shot, calls: number): Promise<Contender> {
    const port = freePort();
    const pid = await launch([...MEASURED_CORE, ...command(String(port))], port);
    const url = Object.assign(new URL("/a2a/v1", this.site.made.url), { port }).href;
    return { name, pid, url, ca: this.site.ca, expect: '"result"', shot, calls };
  }
}
