import { newKeyId, newKeySecret } from "../../src/authn/api-keys.ts";
import { updatePolicyFile } from "../../src/store/policy.ts";
import { asBytes } from "../support/messages.ts";
import { Site } from "../support/site.ts";
import { type Contender, compare, scaled } from "./measure.ts";
import { Rivals } from "./rivals.ts";
import { a2aShot, inbound, newKey, siteWithAgent, startPinned, TEXT } from "./stage.ts";

const MANY = 10_000;

/** A running receiver that trusts `caller`. */
export async function receiverFor(caller: Site, name: string, ...flags: string[]): Promise<Site> {
  const site = await siteWithAgent(name, ...flags);
  await site.add(caller);
  await startPinned(site);
  return site;
}

function verifiedCalls(name: string, caller: Site, site: Site): Contender {
  return inbound(name, site, () => a2aShot(caller.credentials(site)));
}

/** A program that is not installed is left out, and named. */
export function ifInstalled(program: string, start: () => Promise<Contender>): Promise<Contender[]> {
  if (Bun.which(program)) return start().then((rival) => [rival]);
  console.error(`${program} is not on the PATH, so it is not measured.`);
  return Promise.resolve([]);
}

export async function verified(): Promise<void> {
  const caller = await Site.init("caller");
  const site = await receiverFor(caller, "receiver");
  const rivals = new Rivals(site);
  const path = "/v1/agent/receive";
  const native: Contender = {
    ...inbound("aac-sidecar, native delivery", site, () => ({
      headers: { ...caller.credentials(site, { path }), "content-type": "application/json" },
      body: asBytes({ text: TEXT }),
    })),
    url: site.made.url + path,
    expect: '"PASSED"',
  };
  await compare("Verified calls", [
    verifiedCalls("aac-sidecar, A2A", caller, site),
    native,
    await rivals.floor(),
    await rivals.sdk(),
    ...(await ifInstalled("haproxy", () => rivals.haproxy())),
  ]);
}

export async function keys(): Promise<void> {
  const site = await siteWithAgent("receiver");
  const key = await newKey(site);
  await startPinned(site);
  const rivals = new Rivals(site);
  await compare("Calls with an API key", [
    inbound("aac-sidecar", site, () => a2aShot(key), 16_000),
    await rivals.sdk(key),
    ...(await ifInstalled("nginx", () => rivals.nginx(key))),
  ]);
}

export async function rules(): Promise<void> {
  const caller = await Site.init("caller");
  const [few, many] = [await receiverFor(caller, "few"), await receiverFor(caller, "many")];
  await updatePolicyFile(many.path("state"), (policy) => {
    for (let index = 1; index < scaled(MANY); index++) {
      const [id, created_at] = [newKeyId(), new Date().toISOString()];
      policy.keys.push({ id, name: `k${index}`, sha256: newKeySecret(id).sha256, scopes: ["send"], created_at });
      const action = index % 2 ? "allow" : "block";
      policy.rules.push({ peer: `spiffe://org${index}.example/*`, action, direction: "inbound" });
    }
  });
  const [fewKey, manyKey] = [await newKey(few), await newKey(many)];
  await compare("Verified calls, by the size of the policy", [
    verifiedCalls("One rule and one key", caller, few),
    verifiedCalls("10,000 rules and 10,000 keys", caller, many),
  ]);
  await compare("Calls with an API key, by the size of the policy", [
    inbound("One rule and one key", few, () => a2aShot(fewKey), 16_000),
    inbound("10,000 rules and 10,000 keys", many, () => a2aShot(manyKey), 16_000),
  ]);
}
