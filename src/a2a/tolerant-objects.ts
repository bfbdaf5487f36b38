/**
 * The objects of a reply, as leniently as the official clients read them: a missing or empty member is not a fault.
 * Ids, spellings and enum names are checked as strictly as in a request, because ownership rests on them.
 */
import * as z from "zod";
import {
  artifactMembers,
  contentCount,
  messageMembers,
  partMembers,
  role,
  taskMembers,
  taskState,
  updateMembers,
  withoutUnsetData,
} from "./objects.ts";
import { protoList, protoObject } from "./proto.ts";

const part = protoObject({ ...partMembers, raw: z.string().optional() })
  .transform(withoutUnsetData)
  .refine((value) => contentCount(value) <= 1, "may have only one of text, raw, url and data");
const parts = protoList(part).prefault([]);

const message = protoObject({
  ...messageMembers,
  messageId: z.string().default(""),
  role: role.prefault("ROLE_UNSPECIFIED"),
  parts,
});

/** A task in no known state counts as working, so that it is still followed, and canceled when access is withdrawn. */
const status = protoObject({
  state: taskState
    .prefault("TASK_STATE_UNSPECIFIED")
    .transform((state) => (state === "TASK_STATE_UNSPECIFIED" ? "TASK_STATE_WORKING" : state)),
  message: message.optional(),
  timestamp: z.string().optional(),
}).prefault({});

const artifact = protoObject({ ...artifactMembers, artifactId: z.string().default(""), parts });

export const tolerant = {
  message,
  task: protoObject({
    ...taskMembers,
    status,
    artifacts: protoList(artifact).optional(),
    history: protoList(message).optional(),
  }),
  statusUpdate: protoObject({ ...updateMembers, status }),
  artifactUpdate: protoObject({
    ...updateMembers,
    artifact,
    append: z.boolean().optional(),
    lastChunk: z.boolean().optional(),
  }),
};
