const UUID = /^(?:urn:uuid:)?\{?([0-9a-f]{32})\}?$/;
const PLAIN_UUID = /^[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}$/;
const MAX_KEY_LENGTH = 1024;

/**
 * What a context is owned under. Callers choose context ids, and an agent's database may ignore case and accents or
 * parse a UUID, so every spelling that it could take for one id has one owner.
 */
export function contextKey(id: string): string {
  if (PLAIN_UUID.test(id)) return id;
  const folded = id
    .normalize("NFKD")
    .toLowerCase()
    .toUpperCase()
    .toLowerCase()
    .replace(/[\p{M}\p{DI}]/gu, "")
    .trim();
  const hex = UUID.exec(folded.replaceAll("-", ""))?.[1];
  if (hex) return hex.replace(/^(.{8})(.{4})(.{4})(.{4})/, "$1-$2-$3-$4-");
  return folded.slice(0, MAX_KEY_LENGTH).toWellFormed() || "-";
}
