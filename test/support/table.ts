/** Prints rows as a Markdown table under a heading. The first row names the columns. */
export function printTable(title: string, rows: readonly (readonly string[])[]): void {
  const [names = [], ...rest] = rows;
  const widths = names.map((_, column) => Math.max(...rows.map((row) => row[column]?.length ?? 0)));
  const line = (cells: readonly string[]): string =>
    `| ${widths.map((width, column) => (cells[column] ?? "").padEnd(width)).join(" | ")} |`;
  const rule = widths.map((width) => "-".repeat(width));
  console.log(`\n## ${title}\n\n${[names, rule, ...rest].map(line).join("\n")}`);
}

export function figure(value: number, decimals = 0): string {
  return value.toLocaleString("en-US", { minimumFractionDigits: decimals, maximumFractionDigits: decimals });
}
