export interface Finding {
  /** What was looked at: `files`, `handler`, `peer NAME` and so on. */
  area: string;
  /** A stable name for the check. */
  check: string;
  status: "ok" | "warning" | "failed";
  message: string;
  fix?: string;
}

/** The findings of one area. Whatever is not in order must come with its fix. */
export class Findings {
  readonly all: Finding[] = [];

  constructor(private readonly area: string) {}

  ok(check: string, message: string): void {
    this.all.push({ area: this.area, check, status: "ok", message });
  }

  add(status: "warning" | "failed", check: string, message: string, fix: string): void {
    this.all.push({ area: this.area, check, status, message, fix });
  }
}
