// Takes pictures of the console with sample traffic: `bun test/slow/console-picture.ts FOLDER`. The README shows one.
import { writeFileSync } from "node:fs";
import { join } from "node:path";
import { cleanUp, onCleanUp, tempFolder } from "../support/binary.ts";
import { openBrowser } from "../support/browser.ts";
import { consoleLink, jsonOf } from "../support/console.ts";
import { Purchasing } from "../support/purchasing.ts";

const VIEWS = [
  ["light", 1280, "light"],
  ["dark", 1280, "dark"],
  ["narrow", 390, "light"],
] as const;

/** An hour of made-up calls, as a second audit file, since real ones would all fall into the last minute. */
function earlierCalls({ site, planner, supplier }: Purchasing): string {
  const lines = Array.from({ length: 2400 }, (_, index) => {
    const share = index / 2400;
    const kind = index % 10;
    const event =
      kind < 7
        ? { event_type: "a2a_ingress", caller: kind < 5 ? "key:webshop" : planner.id }
        : { event_type: "a2a_egress", destination: supplier.id };
    const isOutage = kind >= 7 && share > 0.56 && share < 0.6;
    const failure = isOutage
      ? "ERR_A2A_DISPATCH_FAILED"
      : index % 61 === 0 && kind < 7
        ? "ERR_RATE_LIMITED"
        : undefined;
    return JSON.stringify({
      timestamp_unix_seconds: Date.now() / 1000 - 3540 * (1 - share - 0.03 * Math.sin(share * 4 * Math.PI)),
      result: isOutage ? "failed" : failure ? "rejected" : "accepted",
      actor_spiffe_id: site.id,
      failure_code: failure,
      latency_ms:
        40 *
        Math.exp(Math.sin(index * 12.9898) + 0.25 * Math.sin(share * 17) + Math.exp(-300 * (share - 0.58) ** 2) / 2),
      ...event,
    });
  });
  const file = join(tempFolder(), "earlier.jsonl");
  writeFileSync(file, `${lines.join("\n")}\n`);
  return file;
}

try {
  const company = await Purchasing.start();
  for (const name of ["invoices", "support"]) {
    const added = await jsonOf(company.site, "agent", "add", name, "--profile", "full");
    const server = Bun.serve({
      hostname: "127.0.0.1",
      port: new URL(added.handler_url).port,
      fetch: () => new Response(),
    });
    onCleanUp(() => server.stop(true));
  }
  await company.ask("Refund 640.00 EUR to customer 20417 for a damaged delivery?");
  await company.order("order-4710");
  await company.order("order-4711");
  const link = await consoleLink(company.site, earlierCalls(company), company.supplier.path("state/audit.jsonl"));
  const page = await (await openBrowser()).newPage();
  await page.goto(link.href);
  await page.locator(".approval").waitFor();
  for (const [name, width, colorScheme] of VIEWS) {
    await page.setViewportSize({ width, height: 800 });
    await page.emulateMedia({ colorScheme });
    await page.screenshot({ path: join(process.argv[2] ?? ".", `console-${name}.png`), fullPage: true });
  }
  // The README's picture ends below the first chain.
  await page.setViewportSize({ width: 1280, height: 800 });
  const { y = 0, height = 0 } = (await page.locator("#chains details").first().boundingBox()) ?? {};
  const clip = { x: 0, y: 0, width: 1280, height: y + height + 10 };
  await page.screenshot({ path: join(process.argv[2] ?? ".", "console.png"), fullPage: true, clip });
} finally {
  await cleanUp();
}
