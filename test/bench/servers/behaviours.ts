// The benchmark's agent and the SDK server answer alike. A request whose id is "task" gets a finished task, one whose id
// is "paced" gets a stream of events, one whose id is "slow" waits, and any other gets a message at once.
export const PACED_EVENTS = 100;
export const PACE_MS = 20;
export const SLOW_MS = 2000;
