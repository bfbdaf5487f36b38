import { afterAll, beforeAll, expect, test } from "bun:test";
import { mkdirSync, symlinkSync, writeFileSync } from "node:fs";
import { dirname, join } from "node:path";
import { ROOT } from "../../../scripts/compile.ts";
import { cleanUp, eventually, freePort, type Ran, run } from "../../support/binary.ts";
import { example, runShell } from "../../support/docs.ts";
import { answered, rpc, sendMessage, verdict } from "../../support/messages.ts";
import { sdkAgent } from "../../support/sdk.ts";
import { connect, post, Site } from "../../support/site.ts";
import { type Caller, keyPrincipal } from "../../support/task-agent.ts";

const PAGE = "docs/guides/existing-agents.md";
const port = freePort();
let travel: Site;
let caller: Caller;
/** The reader's project, which has the folder `travel` and the packages that the examples import. */
let project: string;

beforeAll(async () => {
  travel = await Site.init("travel", "--handler", `http://127.0.0.1:${port}/`);
  const hotel = await Site.init("hotel");
  await connect(travel, hotel);
  caller = keyPrincipal(travel, await travel.must("key", "create", "app"));
  await Promise.all([travel.start(), hotel.start(), sdkAgent(hotel.made.handler_url)]);

  project = dirname(travel.folder);
  const library = join(project, "node_modules/aac-sidecar");
  mkdirSync(library, { recursive: true });
  for (const name of ["@a2a-js", "express"])
    symlinkSync(join(ROOT, "node_modules", name), join(dirname(library), name));
  await Bun.build({ entrypoints: [join(ROOT, "src/client/index.ts")], target: "node", outdir: library });
  writeFileSync(
    join(library, "package.json"),
    JSON.stringify({ type: "module", exports: { "./agent": "./index.js" } }),
  );
});
afterAll(cleanUp);

function node(code: string): Promise<Ran> {
  const env = { NODE_EXTRA_CA_CERTS: travel.path("agent/ca.crt") };
  return run(["node", "--input-type=module"], { stdin: code, cwd: project, env });
}

const JS_AGENT = `
import { AgentCard, Message } from "@a2a-js/sdk";
import { AgentEvent, DefaultRequestHandler, InMemoryTaskStore } from "@a2a-js/sdk/server";
const card = AgentCard.fromJSON({ supportedInterfaces: [{ protocolBinding: "JSONRPC", protocolVersion: "1.0" }] });
const requestHandler = new DefaultRequestHandler(card, new InMemoryTaskStore(), {
  async execute(requestContext, bus) {
    const parts = [{ text: requestContext.context.user.userName }];
    bus.publish(AgentEvent.message(Message.fromJSON({ messageId: "m", role: "ROLE_AGENT", parts })));
  },
});`;

/** An ASGI application, and just enough of a server to run it, as CI has no Python packages. */
const PYTHON_AGENT = `
import asyncio, json
from http.server import BaseHTTPRequestHandler, HTTPServer

async def app(scope, receive, send):
    message = {"messageId": "m", "role": "ROLE_AGENT", "parts": [{"text": scope["user"].display_name}]}
    reply = {"jsonrpc": "2.0", "id": json.loads((await receive())["body"])["id"], "result": {"message": message}}
    await send({"type": "http.response.start", "status": 200})
    await send({"type": "http.response.body", "body": json.dumps(reply).encode()})

class Server(BaseHTTPRequestHandler):
    def do_POST(self):
        async def receive():
            return {"body": self.rfile.read(int(self.headers["content-length"]))}
        async def send(event):
            if "status" in event:
                self.send_response(event["status"])
                self.send_header("content-type", "application/json" if event["status"] == 200 else "text/plain")
                self.send_header("connection", "close")
                self.end_headers()
            self.wfile.write(event.get("body", b""))
        headers = [(name.lower().encode(), value.encode()) for name, value in self.headers.items()]
        scope = {"type": "http", "method": "POST", "path": self.path, "raw_path": self.path.encode(), "headers": headers}
        asyncio.run(paired(app)(scope, receive, send))

HTTPServer(("127.0.0.1", 8000), Server).serve_forever()`;

test.each([
  ["node", "agent.mjs", () => JS_AGENT + example(PAGE, "js-server")],
  ["python3", "agent.py", () => example(PAGE, "python-middleware") + PYTHON_AGENT],
])(
  "under %s, the guide's agent reads the caller and refuses whatever goes around the sidecar",
  async (program, file, code) => {
    writeFileSync(join(project, file), code().replace("8000", String(port)));
    const pid = Number((await runShell(`${program} ${file} & echo $!`, project)).stdout);
    const forged = { "x-aac-caller": "key:app", "x-aac-invoke-timestamp": String(Math.floor(Date.now() / 1000)) };
    const direct = () =>
      answered(fetch(`http://127.0.0.1:${port}/`, post(rpc("ListTasks", {}), forged))).catch(() => undefined);

    expect(verdict(await eventually(direct))).toBe("401");
    const overSdkLimit = "é".repeat(100_000);
    expect((await caller(sendMessage(overSdkLimit))).json.result.message.parts).toEqual([{ text: "key:app" }]);
    process.kill(pid);
    await eventually(async () => !(await direct()));
  },
);

test("the guide's client streams through the mirror", async () => {
  const { stdout, stderr } = await node(
    example(PAGE, "js-client").replace("http://127.0.0.1:8080", travel.made.loopback_url),
  );
  expect([stdout, stderr]).toEqual(["task\nstatusUpdate\nartifactUpdate\nstatusUpdate\n", ""]);
});

test("the manual's example verifies the card", async () => {
  const { stdout, stderr } = await node(
    example("docs/guides/tasks.md", "verify-card").replace("https://travel.example", travel.made.url),
  );
  expect([stdout, stderr]).toEqual(["verified\n", ""]);
});
