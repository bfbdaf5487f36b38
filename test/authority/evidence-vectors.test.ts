import { afterAll, expect, test } from "bun:test";
import { writeFileSync } from "node:fs";
import { join } from "node:path";
import vectors from "../../docs/reference/evidence-vectors.json";
import { reportEvidence } from "../../src/cli/inspect/evidence-report.ts";
import { trustOfPeerFiles } from "../../src/cli/inspect/peer-trust.ts";
import { cleanUp, tempFolder } from "../support/binary.ts";

const folder = tempFolder();
const paths = vectors.peer_files.map((file, index) => {
  writeFileSync(join(folder, `${index}.json`), JSON.stringify(file));
  return join(folder, `${index}.json`);
});
const trust = await trustOfPeerFiles(paths, vectors.now_unix_seconds * 1000);
afterAll(cleanUp);

test("the files verify, and say what the vectors expect", async () => {
  const files = Object.entries(vectors.files).map(([name, text]) => ({ name, text }));
  const { person, decider, amount_max, spent } = vectors.expected;
  const { json } = await reportEvidence(trust, files, [{ name: "request", bytes: Buffer.from(vectors.request) }]);
  expect(json).toMatchObject({
    ok: true,
    leftOut: [],
    chains: [
      {
        person: { sub: person, verified: true },
        approvals: [{ decider }],
        next: [{ limits: { amount_max }, receipts: [{ spent }] }],
      },
    ],
  });
});

test.each(vectors.changes)("a change to $replace fails at $fails", async (change) => {
  const text = vectors.files[change.file as keyof typeof vectors.files].replace(change.replace, change.with);
  const report = await reportEvidence(trust, [{ name: change.file, text }], []);
  expect([report.ok, report.text]).toEqual([false, expect.stringContaining(change.fails)]);
});
