import { deepStrictEqual, equal, ok } from "node:assert/strict";
import { InvalidReply } from "../../src/a2a/reply.ts";
import { decodePredicates, encodePredicates } from "../../src/authority/predicates.ts";
import { PROOF_TYPE, verifyProof } from "../../src/authority/proof.ts";
import { checkCustody, SEAL_TYPE, Seals } from "../../src/authority/seals.ts";
import { decodeToken, encodeToken } from "../../src/authority/token.ts";
import { verifyChain } from "../../src/authority/verifier.ts";
import { decodeSegment, encodeSegment, JwsVerifier } from "../../src/identity/jws.ts";
import { OperatorError, Refusal } from "../../src/lib/errors.ts";
import { admitJson } from "../../src/lib/json/admit.ts";
import { JsonFault } from "../../src/lib/json/counter.ts";
import { newInvitationToken, readInvitationToken } from "../../src/peers/invitations.ts";
import { readPeerFile, writePeerFile } from "../../src/peers/peer-file.ts";
import { readEvents, statusEvent } from "../support/answers.ts";
import { presentedBy, rootBy, sealBy, TEN_MINUTES, withHops } from "../support/chains.ts";
import { NOW_MS } from "../support/clock.ts";
import { counted, hasDuplicateMember, type JsonShape, shapeOf } from "../support/json-reference.ts";
import { peerOf } from "../support/peers.ts";
import { newAgent, trusting, type Workload } from "../support/pki.ts";
import { requests } from "./fuzz-requests.ts";
import type { Mutator } from "./mutator.ts";

export interface Target {
  parser: string;
  /** The one type of error that the parser may throw. */
  refusesWith: abstract new (
    ...parameters: never[]
  ) => Error;
  /**
   * Makes one input, and a function that parses it and asserts that whatever was accepted deserved to be. If the
   * mutator is not damaging, the input must be valid.
   */
  next(mutator: Mutator): [input: string | Buffer, parse: () => unknown];
}

const utf8 = new TextDecoder("utf-8", { fatal: true, ignoreBOM: true });

/** Damages a JWS as text, inside one segment, as JSON, or inside its certificate and an added intermediate. */
function damageJws(mutator: Mutator, jws: string, { organization }: Workload): string {
  if (!mutator.isDamaging) return jws;
  const segments = jws.split(".");
  const index = mutator.below(3);
  const segment = segments[index] ?? "";
  const choice = mutator.below(8);
  if (choice < 2) return mutator.text(jws);
  if (choice < 5 || index === 2) return segments.with(index, mutator.encoded(segment)).join(".");
  const json = decodeSegment(segment) ?? {};
  const [leaf] = (json.x5c ?? []) as string[];
  if (!leaf || choice === 7) return segments.with(index, encodeSegment(mutator.value(json))).join(".");
  const path = choice === 5 ? [leaf] : [leaf, organization.ca.certificate.x509.raw.toString("base64")];
  const x5c = path.map((certificate) => mutator.encoded(certificate, "base64"));
  return segments.with(index, encodeSegment({ ...json, x5c })).join(".");
}

function credentialTargets(a: Workload, b: Workload, c: Workload): Target[] {
  const trust = trusting([a, b, c]);
  const chains = (
    [
      [a, b],
      [b, a],
    ] as const
  ).map(([first, second]) => {
    const token = withHops(
      rootBy(first),
      [first, first, `action:pay,amount_max:900,${TEN_MINUTES}`],
      [first, second, "purpose:café,task_ref:t1"],
      [second, c, "amount_max:80"],
      [c, a],
    );
    const seals = [sealBy(first, token, 2), sealBy(second, token, 3)];
    return { token, seals, presented: presentedBy(first, token) };
  });
  const [proofVerifier, sealVerifier] = [new JwsVerifier(trust, PROOF_TYPE), new JwsVerifier(trust, SEAL_TYPE)];

  const token: Target["next"] = (mutator) => {
    const original = mutator.pick(chains).presented.tokenText;
    const input = mutator.below(4) ? mutator.encoded(original) : mutator.text(original);
    const parse = async (): Promise<void> => {
      const decoded = decodeToken(input);
      if (decoded.macMatches) equal(encodeToken(decoded.token), input, "a token has a second spelling");
      // A holder can repair the MAC, which takes the damage on to the predicates. Only seals protect those.
      const repaired = mutator.below(2) ? encodeToken(decoded.token) : input;
      const { root } = (await verifyChain(repaired, trust, NOW_MS)).token;
      deepStrictEqual(root, decodeToken(original).token.root, "an altered root was accepted");
      ok(repaired !== input || input === original, "an altered token was accepted");
    };
    return [input, parse];
  };

  const proof: Target["next"] = (mutator) => {
    const { presented } = mutator.pick(chains);
    const input = damageJws(mutator, presented.proof, a);
    const parse = async (): Promise<void> => {
      await verifyProof(proofVerifier, input, presented, NOW_MS);
      equal(input, presented.proof, "an altered proof was accepted");
    };
    return [input, parse];
  };

  const seals: Target["next"] = (mutator) => {
    const chain = mutator.pick(chains);
    const index = mutator.below(2);
    const input = mutator.below(4)
      ? chain.seals.with(index, damageJws(mutator, chain.seals[index] ?? "", b)).join(",")
      : mutator.text(chain.seals.join(","));
    const parse = async (): Promise<void> => {
      const presenter = { id: c.id, isTrustedRelay: false };
      await checkCustody(chain.token, new Seals(sealVerifier, chain.token, input), presenter, NOW_MS);
      const given = input.split(",").map((seal) => seal.trim());
      deepStrictEqual(given, chain.seals, "an altered seal was accepted");
    };
    return [input, parse];
  };

  return [
    { parser: "token", refusesWith: Refusal, next: token },
    { parser: "proof", refusesWith: Refusal, next: proof },
    { parser: "seals", refusesWith: Refusal, next: seals },
  ];
}

const predicates: Target = {
  parser: "predicates",
  refusesWith: Refusal,
  next(mutator) {
    const samples = [`action:pay,amount_max:9223372036854775807,${TEN_MINUTES}`, "amount_min:0,purpose:PO #41 é"];
    const input = mutator.bytes(mutator.pick(samples)).toString();
    const parse = (): void => {
      const decoded = decodePredicates(input);
      deepStrictEqual(encodePredicates(decoded).split(",").sort(), input.split(",").sort(), "a predicate was lost");
      for (const [name, value] of decoded) {
        if (!/^(amount_m(ax|in)|valid_(from|until))$/.test(name)) continue;
        equal(BigInt.asUintN(63, BigInt(value)).toString(), value, "a limit is not a canonical 63-bit integer");
      }
    };
    return [input, parse];
  },
};

const JSON_SAMPLES = [
  '{"a":[1,-2.5e3,true,null,{"b":"x\\"y\\\\","c":{}}],"ab":"é😀:,[{","\\u0062":[[],[[]]]}',
  ' [ {"id" : 9223372036854775807 , "a":1,"b":2} , "\\\\\\\\" , 1e400 , {"__proto__":{"a":[0]}} ] ',
];

const json: Target = {
  parser: "json",
  refusesWith: JsonFault,
  next(mutator) {
    const input = mutator.bytes(mutator.pick(JSON_SAMPLES));
    const limits = mutator.isDamaging
      ? { maxBytes: 160, maxDepth: 4 + mutator.below(4), maxNodes: 10 + mutator.below(12) }
      : { maxBytes: 160, maxDepth: 8, maxNodes: 32 };
    const parse = (): void => {
      let shape: JsonShape | undefined;
      try {
        const text = utf8.decode(input);
        const value: unknown = JSON.parse(text);
        if (!hasDuplicateMember(text)) shape = shapeOf(value);
      } catch {
        // It is not JSON, so it must be refused below.
      }
      const whole = counted(input);
      if (shape) deepStrictEqual(whole, shape, "the counter disagrees with JSON.parse");
      const fits =
        shape && input.length <= limits.maxBytes && shape.nodes <= limits.maxNodes && shape.deepest <= limits.maxDepth;
      try {
        admitJson(input, limits);
      } catch (error) {
        ok(!fits, "JSON within the limits was refused");
        throw error;
      }
      ok(fits, "a body that is invalid, ambiguous or over a limit was admitted");
    };
    return [input, parse];
  },
};

/** The HTML standard's reading of a whole stream, plus an unfinished last event. */
function referenceEvents(stream: string): string[] {
  const events: string[][] = [[]];
  for (const line of stream.replace(/^\ufeff/, "").split(/\r\n|\r|\n/)) {
    if (line === "") events.push([]);
    else if (line === "data" || line.startsWith("data:")) events.at(-1)?.push(line.slice(5).replace(/^ /, ""));
  }
  return events.map((lines) => lines.join("\n")).filter(Boolean);
}

const SSE_SAMPLES = ["\n", "\r\n", "\r"].map((end) =>
  [
    ": a comment, as a keep-alive is",
    "id: 7",
    `data: ${statusEvent("é😀")}`,
    "",
    "event: update",
    `data:${statusEvent("two").replace(",", `,${end}data: `)}`,
    end,
  ].join(end),
);

const sse: Target = {
  parser: "sse",
  refusesWith: InvalidReply,
  next(mutator) {
    const input = mutator.bytes(mutator.pick(SSE_SAMPLES));
    const parse = async (): Promise<void> => {
      const events = await readEvents(mutator.chunks(input));
      const read = events.map(({ bytes }) => utf8.decode(bytes));
      // Only an event that holds no A2A may be skipped.
      const expected = referenceEvents(utf8.decode(input)).filter((data) => /"(jsonrpc|result|taskId)"/.test(data));
      deepStrictEqual(read, expected, "an event was lost, invented or changed");
      const isOurs = events.every(({ result }) => result.statusUpdate?.taskId === "t1");
      ok(isOurs, "an event about another task was passed on");
    };
    return [input, parse];
  },
};

function peerFiles(agents: readonly Workload[]): Target {
  const files = agents.map((agent) => writePeerFile(peerOf(agent), agent));
  const texts = files.map((file) => JSON.stringify(file, null, 2));
  return {
    parser: "peer file",
    refusesWith: OperatorError,
    next(mutator) {
      const index = mutator.below(files.length);
      const file = files[index] ?? {};
      const choice = mutator.below(16);
      let input: string;
      if (choice === 0)
        input = JSON.stringify({
          ...file,
          signature: damageJws(mutator, String(file.signature), mutator.pick(agents)),
        });
      else if (choice < 8) input = JSON.stringify(mutator.value(file));
      else input = mutator.bytes(texts[index] ?? "").toString();
      const parse = async (): Promise<void> => {
        let value: unknown;
        try {
          value = JSON.parse(input);
        } catch {
          // Text that is not JSON reaches the reader as no file at all.
        }
        await readPeerFile(value, NOW_MS);
        deepStrictEqual(value, file, "an altered peer file was accepted");
      };
      return [input, parse];
    },
  };
}

/** The token is not signed: an altered secret matches no invitation, and an altered pin no inviter. */
function invitationTokens(agent: Workload): Target {
  const { text } = newInvitationToken([
    peerOf(agent, { tls_cas: agent.organization.ca.certificate.pem }),
    peerOf(agent),
  ]);
  const [prefix, body] = [text.slice(0, 6), text.slice(6)];
  return {
    parser: "invitation token",
    refusesWith: OperatorError,
    next(mutator) {
      const damage = mutator.pick([
        () => mutator.text(text),
        () => prefix + mutator.encoded(body),
        () => prefix + encodeSegment(mutator.value(decodeSegment(body))),
      ]);
      const input = damage();
      const parse = (): void => {
        const { secret, pin, agents, tls_cas } = readInvitationToken(input);
        ok(secret.length === 43 && pin.length === 64 && agents.length > 0, "a token with a part missing was read");
        for (const { url, tls } of agents) {
          equal(`https://${new URL(url).host}`, url, "an address is not an https origin");
          ok(tls === undefined || tls_cas[tls], "an agent's TLS roots are missing");
        }
      };
      return [input, parse];
    },
  };
}

export async function fuzzTargets(): Promise<Target[]> {
  const [a, b, c] = await Promise.all([newAgent("a.example"), newAgent(undefined, "ES256"), newAgent("c.example")]);
  return [...credentialTargets(a, b, c), predicates, json, sse, requests, invitationTokens(a), peerFiles([a, b])];
}
