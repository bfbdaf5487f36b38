import { type Browser, chromium } from "playwright-core";
import { onCleanUp } from "./binary.ts";

/** The installed Chromium or Chrome, without its own network traffic. `CHROMIUM` names one that is not on the path. */
export async function openBrowser(): Promise<Browser> {
  const names = ["chromium", "chromium-browser", "google-chrome"];
  const executablePath = process.env.CHROMIUM ?? names.map((name) => Bun.which(name)).find(Boolean);
  if (!executablePath) throw new Error("These tests need Chromium. Install it, or set CHROMIUM to its path.");
  const args = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"];
  const browser = await chromium.launch({ executablePath, args });
  onCleanUp(() => browser.close());
  return browser;
}
