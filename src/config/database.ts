import type { DatabaseAddress } from "../store/postgres/url.ts";
import type { Loaded } from "./file-fields.ts";

/** The two settings that can name the database. At most one is given. */
interface DatabaseSettings {
  database_url?: DatabaseAddress | undefined;
  database_url_file?: Loaded<DatabaseAddress> | undefined;
}

/** Undefined for a site that keeps its state in SQLite. */
export function databaseOf(sidecar: DatabaseSettings): DatabaseAddress | undefined {
  return sidecar.database_url ?? sidecar.database_url_file?.content;
}
