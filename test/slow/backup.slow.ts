import { afterAll, test } from "bun:test";
import { backUpUnderLoad } from "../support/backups.ts";
import { cleanUp } from "../support/binary.ts";

afterAll(cleanUp);

test("twenty backups taken under load all restore whole", () => backUpUnderLoad(20), 600_000);
