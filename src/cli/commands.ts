import type { Command } from "./command.ts";

export interface Entry {
  summary: string;
  /** Each command is loaded only when it runs, so that the sidecar starts with none of the others. */
  load(): Promise<Command>;
}

function entry<Name extends string>(summary: string, module: () => Promise<Record<Name, Command>>, name: Name): Entry {
  return { summary, load: async () => (await module())[name] };
}

/** The empty name runs the sidecar. */
export const COMMANDS: ReadonlyMap<string, Entry> = new Map([
  ["", entry("Run the sidecar", () => import("./serve.ts"), "serve")],
  ["demo", entry("Watch two organizations' agents talk, with no set-up", () => import("./demo.ts"), "demo")],
  ["init", entry("Make keys, certificates and a configuration", () => import("./init.ts"), "init")],
  ["echo", entry("Run a sample agent at the handler's address", () => import("./echo.ts"), "echo")],
  ["send", entry("Send a message through the running sidecar", () => import("./send.ts"), "send")],
  ["mcp", entry("Let a model call the destinations, as an MCP server", () => import("./mcp.ts"), "mcp")],
  ["check", entry("Validate the configuration without starting", () => import("./check.ts"), "check")],
  ["agent add", entry("Add an agent to the site, which serves it at once", () => import("./agent-add.ts"), "agentAdd")],
  ["agent list", entry("Show the site's agents", () => import("./agent.ts"), "agentList")],
  [
    "agent remove",
    entry("End an agent's calls for good, and keep its data", () => import("./agent.ts"), "agentRemove"),
  ],
  ["ready", entry("Exit with 0 if the running sidecar is ready for calls", () => import("./ready.ts"), "ready")],
  ["peer export", entry("Print this agent's public peer file", () => import("./peer.ts"), "peerExport")],
  [
    "peer add",
    entry("Add a peer to call or be called by, from its file or card URL", () => import("./peer-add.ts"), "peerAdd"),
  ],
  ["peer list", entry("Show each peer, and whether calls are allowed", () => import("./peer.ts"), "peerList")],
  ["peer remove", entry("Withdraw a peer's trust and destination", () => import("./peer.ts"), "peerRemove")],
  ["peer allow", entry("Allow calls with a peer", () => import("./rules.ts"), "peerAllow")],
  ["peer block", entry("Refuse calls with a peer, and end those in progress", () => import("./rules.ts"), "peerBlock")],
  ["suspend", entry("Refuse every call, and end those in progress", () => import("./rules.ts"), "suspend")],
  ["resume", entry("End a suspension", () => import("./rules.ts"), "resume")],
  ["key create", entry("Make an API key", () => import("./key.ts"), "keyCreate")],
  ["key list", entry("Show the API keys", () => import("./key.ts"), "keyList")],
  ["key rotate", entry("Give a key a new secret, keeping its tasks", () => import("./key.ts"), "keyRotate")],
  ["key revoke", entry("Revoke a key, and end its calls and open tasks", () => import("./key.ts"), "keyRevoke")],
  ["invite create", entry("Make a one-time invitation", () => import("./invite.ts"), "inviteCreate")],
  [
    "invite accept",
    entry("Accept an invitation, connecting both sides", () => import("./invite-accept.ts"), "inviteAccept"),
  ],
  ["invite list", entry("Show the invitations", () => import("./invite.ts"), "inviteList")],
  ["invite revoke", entry("Revoke a pending invitation", () => import("./invite.ts"), "inviteRevoke")],
  ["status", entry("Show what the running sidecar is doing", () => import("./status.ts"), "status")],
  ["console", entry("Serve a live web page about the running sidecar", () => import("./console.ts"), "consoleCommand")],
  ["task list", entry("Show the tasks of every caller", () => import("./task.ts"), "taskList")],
  ["task show", entry("Show one task", () => import("./task.ts"), "taskShow")],
  ["task cancel", entry("Cancel one task", () => import("./task.ts"), "taskCancel")],
  ["approval list", entry("Show the approvals that are waiting", () => import("./approval.ts"), "approvalList")],
  ["approval approve", entry("Approve as the operator", () => import("./approval.ts"), "approvalApprove")],
  ["approval deny", entry("Deny as the operator", () => import("./approval.ts"), "approvalDeny")],
  ["backup", entry("Write the site's keys, settings and state to one archive", () => import("./backup.ts"), "backup")],
  ["restore", entry("Make a site from a backup, in a new folder", () => import("./restore.ts"), "restore")],
  [
    "state import",
    entry("Copy this replica's state into PostgreSQL", () => import("./state-import.ts"), "stateImport"),
  ],
  ["doctor", entry("Find what would fail calls, and how to fix it", () => import("./doctor.ts"), "doctor")],
  ["renew", entry("Reissue init's certificates before they expire", () => import("./renew.ts"), "renew")],
  ["rotate", entry("Replace a key, or withdraw one that leaked", () => import("./rotate.ts"), "rotate")],
  ["audit", entry("Filter audit files, or draw who delegated what", () => import("./audit.ts"), "audit")],
  ["evidence", entry("Print the signed records of a task", () => import("./evidence.ts"), "evidence")],
  [
    "inspect",
    entry("Explain and verify evidence, a token, a proof or a receipt", () => import("./inspect.ts"), "inspect"),
  ],
]);
