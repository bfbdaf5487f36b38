import type { KeyObject } from "node:crypto";
import { SignJWT } from "jose";
import { cardJwk } from "../a2a/card-signature.ts";
import { v03TaskOf } from "../a2a/dialects/v03-write.ts";
import type { Task } from "../a2a/objects.ts";
import type { Audit } from "../audit/audit.ts";
import type { Actor, PushEvent } from "../audit/events.ts";
import type { Authorizer } from "../authz/authorizer.ts";
import { splitOwner } from "../authz/principal.ts";
import { ChosenContextIds } from "../authz/private-contexts.ts";
import { mayNotify } from "../authz/webhooks.ts";
import { type ConnectOptions, type HttpClient, networkErrorName } from "../http/client.ts";
import { sha256 } from "../identity/keys.ts";
import { type Clock, DAY_MS, unixSeconds } from "../lib/clock.ts";
import { parseExact } from "../lib/json/exact.ts";
import { jsonBytes } from "../lib/json/text.ts";
import type { Lifetime } from "../lib/lifetime.ts";
import type { OwnershipStore } from "../store/ownership.ts";
import type { Notification, PushOutbox } from "../store/push-outbox.ts";
import type { RowLease, RowLeases } from "../store/row-leases.ts";
import { type JobKind, withinJob } from "./leased-jobs.ts";

const TIMEOUT_MS = 15_000;
const FIRST_RETRY_MS = 500;
const LONGEST_RETRY_MS = 300_000;
const GIVE_UP_MS = DAY_MS;
const DOUBT_RETRY_MS = 5000;
const SIGNATURE_SECONDS = 300;
/** A webhook with a long queue yields its turn after this many notifications. */
const PER_TURN = 100;
/** These statuses refuse the body itself. Repeating it would only hold up the notifications behind it. */
const BODY_REFUSED = [400, 413, 415, 422];

/** How notifications are sent under the current configuration. */
export interface PushSettings {
  allowedOrigins: ReadonlySet<string>;
  connect: ConnectOptions;
  /** The card's key, the agent's public URL, and where the key is published. */
  signer: { key: KeyObject; issuer: string; jwksUrl: string };
}

export interface PushSenderContext {
  authorizer: Authorizer;
  audit: Audit;
  auditEvents: { actor: Actor };
  ownership: OwnershipStore;
  pushSettings: PushSettings | undefined;
}

/** Delivers a webhook's notifications one at a time, in order, and each at least once. */
export class PushSender implements JobKind {
  readonly name = "delivering a push notification";
  readonly atOnce = 32;
  readonly atOncePerOwner = 8;
  readonly leases: RowLeases;

  constructor(
    private readonly outbox: PushOutbox,
    private readonly context: () => PushSenderContext,
    private readonly http: HttpClient,
    private readonly clock: Clock,
  ) {
    this.leases = outbox.leases;
  }

  async run(lease: RowLease, lifetime: Lifetime): Promise<void> {
    const { outbox, clock } = this;
    let notification = await outbox.next(lease);
    for (let sent = 0; notification; sent++) {
      const { authorizer, audit, ownership, pushSettings: settings } = this.context();
      const { webhook, failures, createdAt, id } = notification;
      if (lifetime.reason || sent >= PER_TURN) return outbox.postpone(lease, failures, 0);
      if (!authorizer.endsRefusedTasks || !audit.writable) return outbox.postpone(lease, failures, FIRST_RETRY_MS);
      const isAllowed = settings?.allowedOrigins.has(new URL(webhook.config.url).origin);
      const mayNotifyAt = (timeMs: number): boolean => mayNotify(authorizer, lease.owner, webhook, timeMs);
      if (!settings || !isAllowed || !mayNotifyAt(outbox.time.earliest(GIVE_UP_MS))) {
        await this.#audit(lease, notification, "dropped", isAllowed ? "access_withdrawn" : "origin_not_allowed");
        return outbox.discard(lease);
      }
      // The key has expired only if the clock is right, so the notifications are neither sent nor dropped yet.
      if (!mayNotifyAt(clock.now())) return outbox.postpone(lease, failures, DOUBT_RETRY_MS);

      const shown = {
        ...notification,
        body: await new ChosenContextIds(ownership, lease.owner).inText(notification.body),
      };
      const outcome = await withinJob(lifetime, clock, TIMEOUT_MS, (step) => this.#post(settings, shown, step));
      const isDelivered = typeof outcome === "number" && outcome >= 200 && outcome < 300;
      const problem = isDelivered ? undefined : typeof outcome === "number" ? `HTTP ${outcome}` : outcome;
      if (problem && !BODY_REFUSED.includes(outcome as number) && createdAt > outbox.time.cutoff(GIVE_UP_MS)) {
        if (lifetime.reason) return outbox.postpone(lease, failures, 0);
        if (failures === 0) await this.#audit(lease, notification, "retrying", problem);
        return outbox.postpone(lease, failures + 1, Math.min(FIRST_RETRY_MS * 2 ** failures, LONGEST_RETRY_MS));
      }
      await this.#audit(lease, notification, isDelivered ? "delivered" : "dropped", problem);
      notification = await outbox.next(lease, id);
    }
  }

  /** Resolves to the webhook's HTTP status, or to what went wrong before there was one. */
  async #post(settings: PushSettings, notification: Notification, lifetime: Lifetime): Promise<number | string> {
    const { url, token, authentication } = notification.webhook.config;
    const [body, contentType] =
      notification.webhook.protocol === "0.3"
        ? [jsonBytes(v03TaskOf((parseExact(notification.body) as { task: Task }).task)), "application/json"]
        : [Buffer.from(notification.body), "application/a2a+json"];
    const headers: Record<string, string> = {
      "content-type": contentType,
      "aac-push-signature": await this.#signature(settings, notification, body),
    };
    if (token) headers["x-a2a-notification-token"] = token;
    if (authentication?.credentials) headers.authorization = `${authentication.scheme} ${authentication.credentials}`;
    try {
      return (await this.http.request(url, settings.connect, { headers, body }, lifetime)).status;
    } catch (error) {
      return lifetime.reason ? "no answer in time" : networkErrorName(error);
    }
  }

  async #signature({ signer }: PushSettings, { id, taskId, webhook }: Notification, body: Uint8Array): Promise<string> {
    const now = unixSeconds(this.clock);
    return new SignJWT({ task_id: taskId, request_body_sha256: sha256(body) })
      .setProtectedHeader({
        alg: "ES256",
        typ: "aac-push+jwt",
        kid: (await cardJwk(signer.key)).kid,
        jku: signer.jwksUrl,
      })
      .setIssuer(signer.issuer)
      .setAudience(webhook.config.url)
      .setJti(id)
      .setIssuedAt(now)
      .setExpirationTime(now + SIGNATURE_SECONDS)
      .sign(signer.key);
  }

  /** A webhook's path or query may be a secret, so the event names only its origin. */
  async #audit(
    { owner }: RowLease,
    { taskId, webhook }: Notification,
    step: PushEvent["step"],
    problem?: string,
  ): Promise<void> {
    await this.context().audit.record({
      event_type: "push",
      result: problem ? "failure" : "success",
      step,
      ...this.context().auditEvents.actor,
      caller: splitOwner(owner)[0],
      task_id: taskId,
      destination: new URL(webhook.config.url).origin,
      failure_detail: problem,
    });
  }
}
