// The Kubernetes guide's manifests fit their schemas, and the sidecar that they describe starts and passes its probes.
import { afterAll, beforeAll, describe, expect, test } from "bun:test";
import { mkdirSync, readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { parse, parseAllDocuments, stringify } from "yaml";
import { BINARY, background, cleanUp, cli, eventually, freePort, run, tempFolder } from "../support/binary.ts";
import { example, page, runShell } from "../support/docs.ts";
import { created, type Files, issuedFor, mountVolume, unknownFields } from "../support/kubernetes.ts";
import type { Json } from "../support/messages.ts";
import { PostgresServer } from "../support/postgres.ts";

const GUIDE = "docs/guides/kubernetes.md";

let postgres: PostgresServer;
let tenantId: string;
/** The Secrets and ConfigMaps that the guide's commands make, by name. */
let madeByCommands: [string, Files][];

beforeAll(async () => {
  const home = tempFolder();
  const [init = "", ...kubectl] = (example(GUIDE, "keys") + example(GUIDE, "replicas")).trim().split("\n");
  postgres = await PostgresServer.start();
  writeFileSync(join(home, "database-url.txt"), `${await postgres.createDatabase()}\n`);
  expect(await runShell(init, home)).toMatchObject({ code: 0 });
  tenantId = parse(readFileSync(join(home, "orders/sidecar-config.yaml"), "utf8")).tenant.id;
  madeByCommands = kubectl.map((line) => created(line, home));
});
afterAll(cleanUp);

function objectsIn(file: string): Json[] {
  return parseAllDocuments(page(`docs/guides/kubernetes/${file}`)).map((document) => document.toJS());
}

/** Every Secret and ConfigMap that exists once the manifest is applied. */
async function sourcesOf(objects: Json[]): Promise<Map<string, Files>> {
  const sources = new Map(madeByCommands);
  for (const { kind, metadata, data, spec } of objects) {
    if (kind === "ConfigMap") sources.set(metadata.name, data);
    if (kind !== "Certificate") continue;
    const issuer = objects.find((one) => one.kind === "Issuer" && one.metadata.name === spec.issuerRef.name);
    const caFolder = tempFolder();
    mountVolume(caFolder, sources.get(issuer.spec.ca.secretName) ?? {});
    sources.set(spec.secretName, await issuedFor(spec, caFolder));
  }
  return sources;
}

test("the validation notices a wrong type and a misspelt field", () => {
  const workload = objectsIn("deployment.yaml").at(-1);
  expect(unknownFields({ ...workload, spec: { ...workload.spec, replica: 3 } })).toEqual(["Deployment.spec.replica"]);
  expect(() => unknownFields({ ...workload, spec: { ...workload.spec, replicas: "3" } })).toThrow("must be integer");
});

describe.each(["pod.yaml", "deployment.yaml"])("%s", (file) => {
  const objects = objectsIn(file);
  const { selector, template, volumeClaimTemplates = [] } = objects.at(-1).spec;
  const [[sidecar], [agent]] = [template.spec.containers, template.spec.initContainers];
  const settings = parse(objects[0].data["sidecar-config.yaml"]);

  test("fits the schemas, and has no field that they lack", () => {
    expect(objects.flatMap(unknownFields)).toEqual([]);
  });

  test("takes no empty state until its date is replaced", () => {
    expect(Date.parse(settings.sidecar.new_state_until)).toBeLessThan(Date.now());
  });

  test("sends the Service and the kubelet to the external listener, and gives the agent no key", () => {
    const service = objects.find(({ kind }) => kind === "Service").spec;
    expect([service.selector, selector.matchLabels]).toEqual([template.metadata.labels, template.metadata.labels]);
    const names = [service.ports[0].targetPort, sidecar.startupProbe.httpGet.port, sidecar.livenessProbe.httpGet.port];
    for (const name of names)
      expect(sidecar.ports).toContainEqual({ name, containerPort: settings.sidecar.external_port });
    expect(settings.sidecar.external_bind_address ?? "0.0.0.0").toBe("0.0.0.0");
    expect(agent.volumeMounts.map(({ name }: Json) => name)).toEqual(["agent"]);
  });

  test("has a configuration that passes check, and a sidecar whose probes tell the truth", async () => {
    const [root, sources] = [tempFolder(), await sourcesOf(objects)];
    const volumes = [...template.spec.volumes, ...volumeClaimTemplates.map(({ metadata }: Json) => metadata)];
    for (const { name, mountPath } of sidecar.volumeMounts) {
      const { secret, configMap } = volumes.find((volume) => volume.name === name);
      const source = secret?.secretName ?? configMap?.name;
      if (source) mountVolume(root + mountPath, sources.get(source) ?? {}, secret?.defaultMode);
      else mkdirSync(root + mountPath, { recursive: true });
    }
    // Only the values that the guide has you replace, the root of the paths and the addresses differ from what a Pod would read.
    const config = join(root, "etc/aac/sidecar-config.yaml");
    const port = freePort();
    const addresses = { external_bind_address: "127.0.0.1", external_port: port, loopback_port: freePort() };
    const local = {
      ...settings,
      sidecar: { ...settings.sidecar, ...addresses, new_state_until: new Date(Date.now() + 3_600_000).toISOString() },
      tenant: { ...settings.tenant, id: tenantId },
    };
    writeFileSync(config, stringify(local).replace(/ \//g, ` ${root}/`));
    expect(JSON.parse((await cli(["check", "--json", "-config", config])).stdout)).toEqual({
      ok: true,
      errors: [],
      warnings: [],
    });

    const statusOf = async ({ httpGet: { scheme, path } }: Json): Promise<number> => {
      const asKubelet = { headers: { host: `10.1.2.3:${port}` }, tls: { rejectUnauthorized: false } };
      return (await fetch(`${scheme.toLowerCase()}://127.0.0.1:${port}${path}`, asKubelet)).status;
    };
    const isReady = async (): Promise<boolean> => (await statusOf(sidecar.readinessProbe).catch(() => 0)) === 200;
    expect(await isReady()).toBe(false);
    background([BINARY, "-config", config]);
    await eventually(isReady);
    expect((await run([BINARY, "ready", "-config", config])).code).toBe(0);
    expect([await statusOf(sidecar.startupProbe), await statusOf(sidecar.livenessProbe)]).toEqual([200, 200]);
    expect(JSON.parse((await cli(["peer", "export", "-config", config])).stdout).tls_cas).toBeString();

    if (!settings.sidecar.database_url_file) return;
    await postgres.crash();
    await eventually(async () => !(await isReady()));
    expect(await statusOf(sidecar.livenessProbe)).toBe(200);
    const metrics = await (await fetch(`http://127.0.0.1:${addresses.loopback_port}/metrics`)).text();
    expect(metrics.match(/^aac_(audit_writable|outbox_notifications) /gm)).toEqual(["aac_audit_writable "]);
  });
});
