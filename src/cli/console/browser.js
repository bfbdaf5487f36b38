// Runs in the browser. The server draws every section and escapes all text, so this only fetches and places them.

const REFRESH_MS = 1000;
const SESSION_KEY = "aac-console-session";

/** @type {Record<string, {question: string, confirm: string}>} */
const ACTIONS = {
  approve: { question: "Approve this request?", confirm: "Approve" },
  deny: { question: "Deny this request?", confirm: "Deny" },
  cancel: { question: "Cancel this task?", confirm: "Cancel the task" },
};

/** @param {string} selector */
const find = (selector) => /** @type {HTMLInputElement} */ (document.querySelector(selector));
const dialog = /** @type {HTMLDialogElement} */ (document.querySelector("dialog"));

/** The HTML that each section shows. @type {Map<string, string>} */
const shown = new Map();
/** The chains that the reader has folded or unfolded, by key. @type {Map<string, boolean>} */
const unfolded = new Map();
/** The action that the dialog asks about. It is fixed when the dialog opens, whatever the page shows later. */
let pending = { action: "", agent: "", id: "" };
let isPressing = false;
let newestRequest = 0;

/** @param {string} selector @param {string} message */
function say(selector, message) {
  Object.assign(find(selector), { textContent: message, hidden: !message });
}

/** @param {string} path @param {object} [body] */
async function ask(path, body) {
  const response = await fetch(path, {
    method: body ? "POST" : "GET",
    headers: { authorization: `Bearer ${sessionStorage.getItem(SESSION_KEY)}`, "content-type": "application/json" },
    body: body && JSON.stringify(body),
  }).catch(() => {
    throw new Error("The console has stopped, so this page is out of date. Run aac-sidecar console for a new link.");
  });
  const answer = await response.json();
  if (!response.ok) throw new Error(answer.error.message);
  return answer;
}

/** A section stays as it is while the reader presses or has selected something in it. @param {string} id @param {string} markup */
function place(id, markup) {
  const [section, selection] = [find(`#${id}`), getSelection()];
  const isSelected = selection && !selection.isCollapsed && section.contains(selection.anchorNode);
  if (shown.get(id) === markup || isPressing || isSelected) return;
  const focused = section.contains(document.activeElement) ? document.activeElement?.id : "";
  shown.set(id, markup);
  section.innerHTML = markup;
  for (const details of section.querySelectorAll("details"))
    details.open = unfolded.get(details.dataset.key ?? "") ?? details.open;
  if (focused) document.getElementById(focused)?.focus({ preventScroll: true });
}

async function refresh() {
  const request = ++newestRequest;
  const query = new URLSearchParams({ period: find("[name=period]:checked").value, search: find("#search").value });
  if (find("#problems").checked) query.set("problems", "only");
  try {
    const { title, sections } = await ask(`/api/view?${query}`);
    if (request !== newestRequest) return;
    for (const [id, markup] of Object.entries(sections)) place(id, markup);
    document.title = title;
    find("main").hidden = false;
    say("#notice", "");
  } catch (error) {
    say("#notice", /** @type {Error} */ (error).message);
  }
}

/** Rows move as the page updates, so a click only opens a dialog that repeats what it is about. @param {HTMLElement} button */
function askToConfirm(button) {
  const { action = "", agent = "", id = "" } = button.dataset;
  pending = { action, agent, id };
  say("#question", ACTIONS[action]?.question ?? "");
  say("#confirm", ACTIONS[action]?.confirm ?? "");
  say("#failure", "");
  find("#subject").replaceChildren(
    button.closest("[data-item]")?.querySelector("[data-subject]")?.cloneNode(true) ?? "",
  );
  find("#remark").hidden = action === "cancel";
  find("#comment").value = "";
  dialog.showModal();
}

async function confirm() {
  find("#confirm").disabled = true;
  try {
    await ask("/api/act", { ...pending, comment: find("#comment").value || undefined });
    dialog.close();
  } catch (error) {
    say("#failure", /** @type {Error} */ (error).message);
  }
  find("#confirm").disabled = false;
  await refresh();
}

/**
 * Trades the link's secret for a session. That is kept in `sessionStorage` and not in a cookie, because a browser sends
 * cookies to every port of 127.0.0.1, where agents listen too.
 */
async function signIn() {
  const secret = location.hash.slice(1);
  if (!secret) return;
  history.replaceState(null, "", "/");
  // If the link is used up, the next request says so, unless this tab has a session already.
  const answer = await ask("/api/session", { secret }).catch(() => undefined);
  if (answer) sessionStorage.setItem(SESSION_KEY, answer.session);
}

for (const type of ["pointerdown", "pointerup", "pointercancel", "contextmenu"]) {
  addEventListener(type, () => {
    isPressing = type === "pointerdown";
  });
}
addEventListener("click", ({ target }) => {
  if (!(target instanceof Element)) return;
  const [button, details] = [target.closest("button[data-action]"), target.closest("summary")?.closest("details")];
  if (button instanceof HTMLElement) askToConfirm(button);
  if (details) unfolded.set(details.dataset.key ?? "", !details.open);
});
addEventListener("hashchange", signIn);
find("main").addEventListener("input", refresh);
find("#confirm").addEventListener("click", confirm);

await signIn();
await refresh();
for (;;) {
  await new Promise((resolve) => setTimeout(resolve, REFRESH_MS));
  if (find("#live").checked) await refresh();
}

export {};
