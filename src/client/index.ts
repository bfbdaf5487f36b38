export { type CallContext, type ChainContext, type IncomingCall, PairingError, verifyCall } from "./context.ts";
export { SidecarError } from "./loopback.ts";
export { localToken, pairingSecret } from "./pairing.ts";
export { A2aError, type MessageOptions, type SendOptions, Sidecar, type SidecarOptions, spent } from "./sidecar.ts";
export type * from "./types.ts";
