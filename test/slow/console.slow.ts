// The console's main jobs, in a real browser.
import { afterAll, beforeAll, expect, test } from "bun:test";
import type { Browser, Page } from "playwright-core";
import { cleanUp, eventually } from "../support/binary.ts";
import { openBrowser } from "../support/browser.ts";
import { consoleLink } from "../support/console.ts";
import { heard } from "../support/hosted.ts";
import { sendMessage } from "../support/messages.ts";
import { Purchasing } from "../support/purchasing.ts";

afterAll(cleanUp);

const MARKUP = '<img src=x onerror="document.title=1"><b id="planted">';

let company: Purchasing;
let browser: Browser;
let page: Page;
let link: URL;
const [requested, faults] = [new Set<string>(), [] as string[]];

beforeAll(async () => {
  [company, browser] = await Promise.all([Purchasing.start(), openBrowser()]);
  await company.order("order-1");
  link = await consoleLink(company.site);
  page = await browser.newPage();
  page.on("request", (request) => requested.add(new URL(request.url()).origin));
  page.on("pageerror", (error) => faults.push(error.message));
  page.on("console", (message) => /Content.Security.Policy/.test(message.text()) && faults.push(message.text()));
  await page.goto(link.href);
});

async function shows(selector: string, wanted: RegExp): Promise<void> {
  await page.locator(selector).filter({ hasText: wanted }).first().waitFor();
}

test("it shows the agents, the traffic, who calls whom, and each hop's budget", async () => {
  await shows("#agents li", /purchasing.*Healthy/s);
  await shows("#pairs li", /planner@northwind.example → purchasing/);
  await shows("#pairs li", /purchasing → supplier@parts.example/);
  await shows("#chains .budget", /granted 5,000 passed on 2,150 spent 400 returned 2,450/);
  await shows("#chains li li .budget", /granted 3,000 spent 2,150 returned 850/);
  expect(await page.locator("#calls rect.answered:not([height='0'])").count()).toBeGreaterThan(0);
  expect(await page.locator("#latency path.median").getAttribute("d")).toStartWith("M");
  expect(page.url()).toBe(`${link.origin}/`);
});

test("it updates by itself, and keeps what the reader folded and searched for", async () => {
  await page.locator("#chains summary").click();
  await company.order("order-2");
  await company.site.a2a(sendMessage(), { authorization: "Bearer wrong" });
  await shows("#totals", /1 refused/);
  await shows("#chains summary", /order-2/);
  expect(await page.locator("#chains details", { hasText: "order-1" }).getAttribute("open")).toBeNull();
  await page.getByRole("searchbox").fill("ORDER-1");
  await page.locator("#chains details", { hasText: "order-2" }).waitFor({ state: "detached" });
  expect(await page.locator("#chains details").count()).toBe(1);
  await page.getByRole("searchbox").fill("");
});

test.each([
  ["Approve", true],
  ["Deny", false],
])("%s decides an approval, but only after its confirmation", async (name, approve) => {
  const { id } = await company.ask(`${name} a refund?`);
  const press = (): Promise<void> =>
    page
      .locator(".approval", { hasText: `${name} a refund?` })
      .getByRole("button", { name })
      .click();
  await press();
  await shows("dialog", new RegExp(`${name} a refund`));
  await page.keyboard.press("Enter");
  expect(await company.site.must("approval", "list")).toContain(id);
  await press();
  await page.getByLabel("Comment").fill("checked");
  await page.locator("dialog").getByRole("button", { name }).click();
  const { settled } = await heard(company.site, "a2a.task.message", (payload) => payload.settled?.id === id);
  expect(settled).toMatchObject({ approve, comment: "checked" });
  await page.locator(".approval").waitFor({ state: "detached" });
});

test("an approval that ends while its dialog is open is not decided, and neither is the next", async () => {
  const first = await company.ask("First?");
  await page.locator(".approval").getByRole("button", { name: "Approve" }).click();
  await company.site.must("approval", "deny", first.id);
  const second = await company.ask("Second?");
  await shows(".approval", /Second/);
  await page.locator("dialog").getByRole("button", { name: "Approve" }).click();
  await shows("#failure", /No such approval/);
  await page.keyboard.press("Escape");
  await company.site.must("approval", "deny", second.id);
});

test("others' text stays text, and an approval for someone else has no buttons", async () => {
  await company.ask(`${MARKUP}\u202e`, ["key:cfo"]);
  await shows(".approval", /<img src=x.*\\u202e.*Waits for key:cfo/s);
  expect(await page.locator("img, #planted, .approval button").count()).toBe(0);
});

test("a task is canceled from its row", async () => {
  const { id } = await company.shop.open();
  await page.locator("#tasks li", { hasText: id }).getByRole("button", { name: "Cancel" }).click();
  await page.getByRole("button", { name: "Cancel the task" }).click();
  await company.shop.reaches(id, "CANCELED");
});

test("it fits a narrow screen, and follows the reader's colour scheme", async () => {
  await page.setViewportSize({ width: 360, height: 700 });
  expect(await page.evaluate<number>("document.documentElement.scrollWidth")).toBe(360);
  const background = (): Promise<string> => page.evaluate("getComputedStyle(document.body).backgroundColor");
  const light = await background();
  await page.emulateMedia({ colorScheme: "dark" });
  expect(await background()).not.toBe(light);
});

test("the session outlasts a reload and a restart of the sidecar, but the link works only once", async () => {
  await page.reload();
  await company.site.stop();
  await shows("#alerts", /not running/);
  await company.site.start();
  await eventually(async () => (await page.locator("#alerts").innerText()).includes("not running") === false);
  const second = await browser.newPage();
  await second.goto(link.href);
  await second.getByText("needs a link that has not been used").waitFor();
  expect(await second.locator("body").innerText()).not.toContain("purchasing");
});

test("it asked no other address for anything, and broke none of its own rules", () => {
  expect([[...requested], faults]).toEqual([[link.origin], []]);
});
