import { afterAll, describe, expect, test } from "bun:test";
import {
  appendFileSync,
  cpSync,
  existsSync,
  mkdirSync,
  readdirSync,
  readFileSync,
  rmSync,
  statSync,
  symlinkSync,
  writeFileSync,
} from "node:fs";
import { basename, join } from "node:path";
import { cleanUp, eventually, onCleanUp, type Ran, run, tempFolder } from "../support/binary.ts";
import { debianProgram } from "../support/debian.ts";
import { example, runShell } from "../support/docs.ts";
import { archiveName, INSTALLER, outputOf, releaseKeys, smallRelease } from "../support/release.ts";
import { type ServerTls, serverTls } from "../support/server-tls.ts";

afterAll(cleanUp);

const [SHELLCHECK, WGET] = [debianProgram("shellcheck"), debianProgram("wget")];
const keys = releaseKeys();
const [first, second, third] = ["1.0.0", "1.1.0", "2.0.0-rc.1"].map((version) => smallRelease(version, { keys })) as [
  string,
  string,
  string,
];

/** A prefix with a space in its name, and a configuration, so that this host's own is never the one checked. */
class Host {
  readonly folder = tempFolder();
  readonly prefix = join(this.folder, "my tools");
  readonly link = join(this.prefix, "bin", "aac-sidecar");
  readonly home = join(this.prefix, "lib", "aac-sidecar");
  readonly config = join(this.folder, "sidecar-config.yaml");

  constructor() {
    writeFileSync(this.config, "");
  }

  install(...args: string[]): Promise<Ran> {
    return run(["sh", INSTALLER, "--prefix", this.prefix, ...args], { cwd: this.folder });
  }

  async with(...releases: string[]): Promise<this> {
    for (const release of releases) await outputOf(this.install("--from", release));
    return this;
  }

  async version(): Promise<string> {
    return (await outputOf(run([this.link, "-version"]))).replace("aac-sidecar ", "");
  }

  files(): string[] {
    return readdirSync(this.folder, { recursive: true, encoding: "utf8" }).sort();
  }
}

function mirror(
  folder: string,
  answer: (file: string) => Response | undefined = () => undefined,
  tls?: ServerTls,
): string {
  const server = Bun.serve({
    hostname: "127.0.0.1",
    port: 0,
    tls: tls && { cert: tls.cert, key: tls.key },
    fetch({ url }) {
      const file = join(folder, basename(url));
      return (
        answer(basename(url)) ?? (existsSync(file) ? new Response(Bun.file(file)) : new Response(null, { status: 404 }))
      );
    },
  });
  onCleanUp(() => server.stop(true));
  return server.url.href;
}

function changed(release: string, change: (path: (file: string) => string) => void): string {
  const copy = tempFolder();
  cpSync(release, copy, { recursive: true });
  change((file) => join(copy, file));
  return copy;
}

function edit(path: string, change: (text: string) => string): void {
  writeFileSync(path, change(readFileSync(path, "utf8")));
}

describe("installing", () => {
  test.each(["sh", "bash"])(
    "piped into %s from a server, it checks the signature and links a versioned folder",
    async (shell) => {
      const host = new Host();
      const line = `curl -fsS "$1install.sh" | ${shell} -s -- --from "$1" --prefix="$2" --public-key "$3"`;
      const output = await outputOf(
        run(["sh", "-c", line, "sh", mirror(first), host.prefix, keys.publicFile], { cwd: host.folder }),
      );
      expect(output).toContain("checksum and signature verified");
      expect(await outputOf(run(["readlink", host.link]))).toEndWith("/lib/aac-sidecar/releases/1.0.0/aac-sidecar");
      expect(await host.version()).toBe("1.0.0");
    },
  );

  test("run from a release folder, it needs no --from, and says that it checked no signature", async () => {
    const host = new Host();
    const ran = run(["sh", join(first, "install.sh"), "--prefix", "my tools"], { cwd: host.folder });
    expect(await outputOf(ran)).toContain("but no signature");
    expect(await host.version()).toBe("1.0.0");
  });

  test("--version picks from a mirror of several, whose list was saved on Windows", async () => {
    const both = changed(first, (path) => {
      cpSync(join(second, archiveName("1.1.0")), path(archiveName("1.1.0")));
      edit(path("checksums.txt"), (text) =>
        `\uFEFF${text}${readFileSync(join(second, "checksums.txt"))}\n`.replaceAll("\n", "\r\n"),
      );
    });
    const host = new Host();
    expect((await host.install("--from", both)).stderr).toContain("Choose one with --version");
    for (const version of ["1.0.0", "1.1.0"]) {
      await outputOf(host.install("--from", both, "--version", `v${version}`));
      expect(await host.version()).toBe(version);
    }
  });

  test("installing the same release again repairs its executable and keeps the way back", async () => {
    const host = await new Host().with(first, second);
    writeFileSync(host.link, "damaged");
    expect(await (await host.with(second)).version()).toBe("1.1.0");
    await outputOf(host.install("--rollback"));
    expect(await host.version()).toBe("1.0.0");
  });

  test("a file that is not a link is never replaced", async () => {
    const host = new Host();
    mkdirSync(join(host.prefix, "bin"), { recursive: true });
    writeFileSync(host.link, "mine");
    expect(await host.install("--from", first)).toMatchObject({
      code: 1,
      stderr: expect.stringContaining("Move it aside"),
    });
    expect(readFileSync(host.link, "utf8")).toBe("mine");
  });
});

describe.each(["curl", "wget"])("with %s", (tool) => {
  test("a redirect to plain HTTP is followed only if a key will verify what comes", async () => {
    const [host, tools, tls] = [new Host(), tempFolder(), await serverTls()];
    const others = readdirSync("/usr/bin").filter((name) => name !== "curl" && name !== "wget");
    for (const name of others) symlinkSync(join("/usr/bin", name), join(tools, name));
    symlinkSync(tool === "wget" ? WGET : (Bun.which("curl") as string), join(tools, tool));
    const env = {
      PATH: tools,
      CURL_CA_BUNDLE: join(tools, "ca.pem"),
      WGETRC: join(tools, "wgetrc"),
      no_proxy: "127.0.0.1",
    };
    writeFileSync(env.CURL_CA_BUNDLE, tls.ca);
    writeFileSync(env.WGETRC, `ca_certificate = ${env.CURL_CA_BUNDLE}\n`);

    const plain = mirror(first);
    const redirect = (file: string): Response => Response.redirect(plain + file, 302);
    const [direct, downgrading, onward] = [
      mirror(first, undefined, tls),
      mirror(first, redirect, tls),
      mirror(first, redirect),
    ];
    const install = async (url: string, ...more: string[]): Promise<Ran> => {
      expect(url).toMatch(/^https?:\/\/127\.0\.0\.1:\d+\/$/);
      expect((await fetch(`${url}checksums.txt`, { tls: { ca: tls.ca } })).status).toBe(200);
      return run(["sh", INSTALLER, "--prefix", host.prefix, "--from", url, ...more], { cwd: host.folder, env });
    };
    for (const url of [downgrading, onward]) {
      expect(await install(url)).toMatchObject({ code: 1, stderr: expect.stringContaining("could not be fetched") });
    }
    expect(existsSync(host.link)).toBe(false);
    expect(await outputOf(install(direct))).toContain("Installed");
    expect(await outputOf(install(downgrading, "--public-key", keys.publicFile))).toContain("signature verified");
  });
});

describe("cut short", () => {
  test("the script does nothing, wherever its download ends", async () => {
    const script = readFileSync(INSTALLER, "latin1");
    const [start, end] = [script.indexOf("\n{") + 1, script.lastIndexOf("}")];
    const isCut = (at: number): boolean => script[at - 1] === "\n" || Math.abs(at - start) < 20 || at > end - 150;
    const cuts = Array.from({ length: end + 1 }, (_, at) => at).filter(isCut);
    const host = new Host();
    // With no programs to find, any command that did run would complain.
    const loop = `for at in ${cuts.join(" ")}; do head -c $at "$1" | PATH= /bin/sh -s -- --from "$2" --prefix "$3"; done`;
    const { stdout, stderr } = await run(["sh", "-c", loop, "sh", INSTALLER, first, host.prefix], { cwd: host.folder });
    const complaints = stderr.trim().split("\n");
    expect(complaints.length).toBeGreaterThanOrEqual(cuts.filter((at) => at > start).length);
    expect(complaints.filter((line) => !/syntax error|unexpected EOF|: `/i.test(line))).toEqual([]);
    expect([stdout, host.files()]).toEqual(["", ["sidecar-config.yaml"]]);
  });

  test("killed in mid-download, it leaves the old version, keeps others out meanwhile, and runs again", async () => {
    const host = await new Host().with(first);
    let isDownloading = false;
    const url = mirror(second, (file) => {
      isDownloading = file.endsWith(".tar.gz");
      return isDownloading
        ? new Response(new ReadableStream({ start: (stream) => stream.enqueue("half") }))
        : undefined;
    });
    const child = Bun.spawn(["sh", INSTALLER, "--prefix", host.prefix, "--from", url], { detached: true });
    await eventually(() => isDownloading);
    const rival = await host.install("--from", third);
    process.kill(-child.pid, "SIGKILL");
    await child.exited;
    expect(rival.stderr).toContain("Another install.sh is at work");
    expect(await host.version()).toBe("1.0.0");
    expect(await (await host.with(second)).version()).toBe("1.1.0");
    expect(readdirSync(host.home).sort()).toEqual(["install.sh", "previous", "releases"]);
  });
});

describe("a refused upgrade changes nothing", () => {
  const archive = archiveName("1.1.0");
  const signed = ["--public-key", keys.publicFile];
  const forged = changed(smallRelease("1.1.0", { says: "forged" }), (path) =>
    cpSync(join(second, "checksums.txt.sig"), path("checksums.txt.sig")),
  );
  const cutOff = (file: string): Response | undefined =>
    file === archive ? new Response(readFileSync(join(second, file)).subarray(0, 999)) : undefined;

  test.each<[string, string[], number, string]>([
    [
      "a changed archive",
      ["--from", changed(second, (path) => appendFileSync(path(archive), "x"))],
      1,
      "does not match its checksum",
    ],
    ["half an archive", ["--from", mirror(second, cutOff)], 1, "does not match its checksum"],
    [
      "a missing archive",
      ["--from", mirror(changed(second, (path) => rmSync(path(archive))))],
      1,
      "could not be fetched",
    ],
    ["no checksums", ["--from", tempFolder()], 1, "checksums.txt could not be fetched"],
    ["a login page for checksums", ["--from", mirror(second, () => new Response("<html>"))], 1, "lists no archive"],
    ["new checksums under the old signature", ["--from", forged, ...signed], 1, "signature on checksums.txt is not by"],
    ["another's signature", ["--from", second, "--public-key", releaseKeys().publicFile], 1, "is not by"],
    ["no signature", ["--from", smallRelease("1.1.0"), ...signed], 1, "checksums.txt.sig could not be fetched"],
    ["a key that is none", ["--from", second, "--public-key", INSTALLER], 1, "PEM public key"],
    ["an empty --public-key", ["--from", second, "--public-key", ""], 2, "needs a value"],
    [
      "plain HTTP to a name that is not a known loopback one",
      ["--from", mirror(second).replace("127.0.0.1", "127.1")],
      1,
      "plain HTTP",
    ],
    ["another version than was asked for", ["--from", second, "--version", "1.2.0"], 1, "That source has: 1.1.0"],
    ["an executable of another version", ["--from", forged], 1, "holds aac-sidecar forged"],
    ["another build of the installed version", ["--from", smallRelease("1.0.0", { says: "x" })], 1, "another build"],
    ["a missing --config", ["--from", second, "--config", "absent.yaml"], 1, "absent.yaml is not a file"],
    [
      "a --config folder with no configuration",
      ["--from", second, "--config", "my tools"],
      1,
      "tools/sidecar-config.yaml is not",
    ],
    ["a second --from", ["--from", first, `--from=${second}`], 2, "--from is given twice"],
    ["no source", [], 2, "Give --from"],
    ["an unknown option", ["--from", second, "--force"], 2, "no option --force"],
    ["a rollback with nothing before", ["--rollback"], 1, "no earlier version"],
  ])("%s", async (_, args, code, message) => {
    const host = await new Host().with(first);
    const before = host.files();
    expect(await host.install(...args)).toEqual({ code, stdout: "", stderr: expect.stringContaining(message) });
    expect([await host.version(), host.files()]).toEqual(["1.0.0", before]);
  });

  test.each([0, 1, 2])(
    "configuration %i of three, given as files and a folder, now or in an earlier run",
    async (at) => {
      const [host, folder] = [new Host(), tempFolder()];
      const files = ["a b.yaml", "sidecar-config.yaml", "c.yaml"].map((name) => join(folder, name));
      for (const [index, file] of files.entries()) writeFileSync(file, index === at ? "not 1.1.0" : "");
      const options = ["--config", join(folder, "a b.yaml"), `--config=${folder}/`, "--config", join(folder, "c.yaml")];
      const refusal = { code: 1, stderr: expect.stringContaining(`refuses ${files[at]},`) };
      expect(await host.install("--from", second, ...options)).toMatchObject(refusal);
      await outputOf(host.install("--from", first, ...options));
      expect(await host.install("--from", second)).toMatchObject(refusal);
      // A new list takes the place of the one that was remembered.
      await outputOf(host.install("--from", first, "--config", host.config));
      await outputOf(host.install("--from", second));
      expect(await host.version()).toBe("1.1.0");
    },
  );

  test("a configuration that the new version refuses, named in an earlier run", async () => {
    const [host, config] = [new Host(), join(tempFolder(), "site.yaml")];
    writeFileSync(config, "not 1.1.0");
    await outputOf(host.install("--from", first, "--config", config));
    const before = host.files();
    expect(await host.install("--from", second)).toMatchObject({
      code: 1,
      stderr: expect.stringMatching(`refuses ${config}.*or pass --no-check`),
    });
    expect([await host.version(), host.files()]).toEqual(["1.0.0", before]);
    await outputOf(host.install("--from", second, "--no-check"));
    expect(await host.version()).toBe("1.1.0");
  });
});

describe("going back", () => {
  test("two versions are kept, and the installed script rolls between them unless `check` refuses", async () => {
    const host = await new Host().with(first, second, third);
    expect(readdirSync(join(host.home, "releases")).sort()).toEqual(["1.1.0", "2.0.0-rc.1"]);
    const rollBack = async (): Promise<[number, string]> => {
      const { code } = await run(["sh", join(host.home, "install.sh"), "--prefix", host.prefix, "--rollback"], {
        cwd: host.folder,
      });
      return [code, await host.version()];
    };
    expect(await rollBack()).toEqual([0, "1.1.0"]);
    expect(await rollBack()).toEqual([0, "2.0.0-rc.1"]);
    writeFileSync(host.config, "not 1.1.0");
    expect(await rollBack()).toEqual([1, "2.0.0-rc.1"]);
  });

  test("another installer's release is rolled back to without being run, and outlives --uninstall", async () => {
    const host = new Host();
    const theirs = join(host.home, "releases", "0.5.2");
    for (const folder of [theirs, join(host.prefix, "bin")]) mkdirSync(folder, { recursive: true });
    writeFileSync(join(theirs, "aac-sidecar"), '#!/bin/sh\n[ "$1" = -version ] && echo theirs', { mode: 0o755 });
    symlinkSync("../lib/aac-sidecar/releases/0.5.2/aac-sidecar", host.link);
    expect(await (await host.with(first)).version()).toBe("1.0.0");
    await outputOf(host.install("--rollback"));
    await outputOf(host.install("--uninstall"));
    expect([await host.version(), readdirSync(join(host.home, "releases"))]).toEqual(["theirs", ["0.5.2"]]);
  });

  test("--uninstall leaves only what was not ours", async () => {
    const host = await new Host().with(first, second);
    await outputOf(host.install("--uninstall"));
    expect(host.files()).toEqual(["my tools", "my tools/bin", "my tools/lib", "sidecar-config.yaml"]);
    expect((await host.install("--uninstall")).stderr).toContain("Nothing is installed");
  });
});

test("the shell scripts are clean under shellcheck", async () => {
  const launcher = join(INSTALLER, "../packaging/npm/aac-sidecar");
  expect(await run([SHELLCHECK, "--shell=sh", INSTALLER, launcher])).toEqual({ code: 0, stdout: "", stderr: "" });
});

test("the manual's certbot hook copies the keys to a folder outside the service's own, and gives it neither", async () => {
  const root = tempFolder();
  const lineage = join(root, "letsencrypt/live/orders.example.com");
  for (const folder of [lineage, join(root, "aac")]) mkdirSync(folder, { recursive: true });
  for (const name of ["fullchain.pem", "privkey.pem"]) writeFileSync(join(lineage, name), name);
  const hook = example("docs/start/install.md", "certbot")
    .replaceAll("/etc/", `${root}/`)
    .replaceAll("-o root -g aac-sidecar", `-o ${process.getuid?.()} -g ${process.getgid?.()}`);
  await outputOf(runShell(hook, root, { RENEWED_LINEAGE: lineage }));
  const modes = ["aac-tls", "aac-tls/privkey.pem"].map((name) => statSync(join(root, name)).mode & 0o777);
  expect([modes, readdirSync(join(root, "aac"))]).toEqual([[0o750, 0o640], []]);
});
