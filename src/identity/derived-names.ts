import type { KeyObject } from "node:crypto";
import { keyFingerprint } from "./keys.ts";

const DERIVED_SUFFIX = ".aac.internal";

/** A trust domain and tenant id that only the holder of this CA key can rightly claim. */
export function derivedNames(caKey: KeyObject): { trustDomain: string; tenantId: string } {
  const hex = keyFingerprint(caKey);
  const uuid = hex.slice(32).replace(/^(.{8})(.{4}).(.{3}).(.{3})(.{12})$/, "$1-$2-8$3-8$4-$5");
  return { trustDomain: `${hex.slice(0, 32)}${DERIVED_SUFFIX}`, tenantId: `tnt-${uuid}` };
}

/** Derived ids are version 8 UUIDs, which sets them apart from random ones. */
export function looksDerivedTenant(tenantId: string): boolean {
  return /^tnt-.{14}8/.test(tenantId);
}

export function looksDerived(trustDomain: string): boolean {
  return trustDomain.endsWith(DERIVED_SUFFIX);
}
