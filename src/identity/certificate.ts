import { type KeyObject, X509Certificate } from "node:crypto";
import {
  Boolean as AsnBoolean,
  type AsnType,
  BitString,
  Constructed,
  fromBER,
  Integer,
  ObjectIdentifier,
  OctetString,
  Primitive,
} from "asn1js";
import { RecentMap } from "../lib/recent-map.ts";

const BASIC_CONSTRAINTS = "2.5.29.19";
const KEY_USAGE = "2.5.29.15";
const EXTENDED_KEY_USAGE = "2.5.29.37";
const SUBJECT_ALT_NAME = "2.5.29.17";
const NAME_CONSTRAINTS = "2.5.29.30";
const CONTEXT_CLASS = 3;
const URI_TAG = 6;
const EXTENSIONS_TAG = 3;

/** Ed25519, ECDSA and RSA PKCS #1 with SHA-256, SHA-384 or SHA-512. */
const STRONG_SIGNATURE = /^(1\.3\.101\.112|1\.2\.840\.10045\.4\.3\.[234]|1\.2\.840\.113549\.1\.1\.1[123])$/;

function decode(bytes: Uint8Array): AsnType {
  return fromBER(bytes, { parseEmbedded: false }).result;
}

function children(node: AsnType | undefined): AsnType[] {
  return node instanceof Constructed ? node.valueBlock.value : [];
}

function hasTag(node: AsnType, tag: number): boolean {
  return node.idBlock.tagClass === CONTEXT_CLASS && node.idBlock.tagNumber === tag;
}

function oid(node: AsnType | undefined): string {
  return node instanceof ObjectIdentifier ? node.getValue() : "";
}

/** An X.509 certificate, with the facts that path validation needs and `node:crypto` does not expose. */
export class Certificate {
  readonly x509: X509Certificate;
  readonly notBefore: number;
  readonly notAfter: number;
  readonly stronglySigned: boolean;
  readonly isCa: boolean;
  /** How many CAs may stand between this one and a leaf (RFC 5280 §4.2.1.9). */
  readonly maxPathLength: number;
  readonly maySign: boolean;
  readonly mayIssue: boolean;
  /** Whether its key usage expressly has `keyCertSign` or `cRLSign`. */
  readonly hasAuthorityUsage: boolean;
  readonly mayAuthenticateClient: boolean;
  readonly uris: readonly string[];
  /** The OID of a name constraint, or of a critical extension that we do not enforce (RFC 5280 §4.2). */
  readonly unenforcedExtension: string | undefined;

  /** Takes one certificate, as PEM text or DER bytes. */
  constructor(encoded: string | Uint8Array) {
    this.x509 = new X509Certificate(encoded);
    this.notBefore = Date.parse(this.x509.validFrom);
    this.notAfter = Date.parse(this.x509.validTo);
    const [body, algorithm] = children(decode(this.x509.raw));
    this.stronglySigned = STRONG_SIGNATURE.test(oid(children(algorithm)[0]));

    const extensions = new Map<string, AsnType>();
    for (const extension of children(children(children(body).find((node) => hasTag(node, EXTENSIONS_TAG)))[0])) {
      const fields = children(extension);
      const [id, value] = [oid(fields[0]), fields.at(-1)];
      if (extensions.has(id) || !(value instanceof OctetString)) throw new Error("an extension is malformed");
      extensions.set(id, decode(value.valueBlock.valueHexView));
      const critical = fields[1] instanceof AsnBoolean && fields[1].getValue();
      const enforced = [BASIC_CONSTRAINTS, KEY_USAGE, EXTENDED_KEY_USAGE, SUBJECT_ALT_NAME].includes(id);
      if ((critical && !enforced) || id === NAME_CONSTRAINTS) this.unenforcedExtension = id;
    }

    const [ca, pathLength] = children(extensions.get(BASIC_CONSTRAINTS));
    this.isCa = ca instanceof AsnBoolean && ca.getValue();
    this.maxPathLength = pathLength instanceof Integer ? pathLength.valueBlock.valueDec : Number.POSITIVE_INFINITY;

    // RFC 5280 §4.2.1.3: 0x80 is digitalSignature, 0x04 is keyCertSign, and 0x02 is cRLSign.
    const usage = extensions.get(KEY_USAGE);
    const usageBits = usage instanceof BitString ? (usage.valueBlock.valueHexView[0] ?? 0) : 0;
    this.maySign = !usage || (usageBits & 0x80) !== 0;
    this.mayIssue = !usage || (usageBits & 0x04) !== 0;
    this.hasAuthorityUsage = (usageBits & 0x06) !== 0;

    // RFC 5280 §4.2.1.12: the OIDs are clientAuth and anyExtendedKeyUsage.
    const purposes = extensions.get(EXTENDED_KEY_USAGE);
    this.mayAuthenticateClient =
      !purposes || children(purposes).some((node) => ["1.3.6.1.5.5.7.3.2", "2.5.29.37.0"].includes(oid(node)));

    this.uris = children(extensions.get(SUBJECT_ALT_NAME)).flatMap((name) =>
      hasTag(name, URI_TAG) && name instanceof Primitive
        ? [Buffer.from(name.valueBlock.valueHexView).toString("latin1")]
        : [],
    );
  }

  get pem(): string {
    return this.x509.toString();
  }

  /** Undefined if the key is damaged or of an unknown kind, which does not keep a certificate from parsing. */
  get publicKey(): KeyObject | undefined {
    try {
      return this.x509.publicKey;
    } catch {
      return undefined;
    }
  }

  isIssuedBy({ x509, publicKey }: Certificate): boolean {
    return this.x509.issuer === x509.subject && publicKey !== undefined && this.x509.verify(publicKey);
  }
}

/** Decoding is slow, and a site has its CA's certificate in several files. A `Certificate` never changes. */
const decoded = new RecentMap<Certificate>(16);

function certificateIn(block: string): Certificate {
  const certificate = decoded.get(block) ?? new Certificate(block);
  decoded.set(block, certificate);
  return certificate;
}

/** Every certificate in a PEM file, in order. Throws if there is none, or if one is cut short. */
export function parseCertificates(pem: string): [Certificate, ...Certificate[]] {
  let certificates: Certificate[];
  try {
    certificates = pem
      .split(/(?=-----BEGIN CERTIFICATE-----)/)
      .flatMap((block) => (block.startsWith("-----BEGIN CERTIFICATE-----") ? [certificateIn(block)] : []));
  } catch {
    throw new Error("it holds a damaged certificate; copy the file again");
  }
  const [first, ...rest] = certificates;
  if (!first) throw new Error("it holds no PEM certificate; supply one");
  return [first, ...rest];
}

/** The CA that expires last. A trust domain stays usable until then. */
export function longestLived(authorities: readonly Certificate[]): Certificate | undefined {
  return authorities.toSorted((a, b) => b.notAfter - a.notAfter)[0];
}
