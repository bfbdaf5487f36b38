/** @returns {string} The name of the npm package that holds Bun for this host. */
export function hostRuntime() {
  const report = /** @type {{ header: { glibcVersionRuntime?: string } }} */ (process.report.getReport());
  const isMusl = process.platform === "linux" && !report.header.glibcVersionRuntime;
  return `@oven/bun-${process.platform}-${process.arch === "arm64" ? "aarch64" : process.arch}${isMusl ? "-musl" : ""}`;
}
