// The server's named contexts: the list of them, and the form that stores the documents as a new one.

import { call } from "./api.js";
import { ContextRow, MAX_NAME_LENGTH, displayName } from "./context-row.js";
import { byId, onSubmit, perform, setText } from "./dom.js";
import { bytes, counted } from "./format.js";
import { askBeforeLeaving, keep } from "./keep.js";
import * as source from "./source.js";

const PAGE_LENGTH = 20;
const BROWSER_NAMES = "rekindle.names";

const list = byId("contexts");
const note = byId("contexts-note");
const nameBox = byId("context-name");
const rows = new Map();
let contexts = [];
let shown = PAGE_LENGTH;
let listedUsage = null;
let latestListing = 0;

export const hasName = (name) => contexts.some((context) => context.name === name);

export function setUp() {
  onSubmit(byId("create-form"), () => perform(byId("create"), note, "Reading and packing…", create));
  byId("more-contexts").addEventListener("click", () => {
    shown += PAGE_LENGTH;
    draw();
    list.children[shown - PAGE_LENGTH]?.querySelector(".actions button").focus();
  });
  // A new name changes none of the totals, so the list is fetched again when the user comes back from elsewhere.
  window.addEventListener("focus", () => (listedUsage = null));
  source.changes.addEventListener("change", draw);
  keep("name", () => nameBox.value, (name) => (nameBox.value = name));
  // The server cancels a context whose client leaves.
  askBeforeLeaving(() => byId("create").hasAttribute("aria-disabled"));
  draw();
}

/** Lists them again only if the server's totals have changed, since there may be very many. */
export async function follow(usage) {
  const totals = `${counted(usage.count, "context")}, ${bytes(usage.bytes)} of ${bytes(usage.max_bytes)}`;
  setText(byId("storage"), usage.count ? totals : "");
  if (listedUsage === JSON.stringify(usage)) return;
  await reload();
  listedUsage = JSON.stringify(usage);
}

/** Directs questions at the context with this description. */
export function use(context) {
  source.choose({ id: context.id, name: displayName(context), isSearched: context.served_from === "sections" });
}

export async function reload() {
  const listing = ++latestListing;
  // The totals may return to what they were before the next look at them, as when a new context is deleted at once.
  listedUsage = null;
  const { data } = await call("GET", "v1/contexts");
  if (listing !== latestListing) return;
  contexts = data.reverse();
  await adoptBrowserNames();
  const chosenId = source.chosen()?.id;
  const chosen = contexts.find(({ id }) => id === chosenId);
  if (chosen) use(chosen);
  else if (chosenId) source.markGone(chosenId);
  draw();
}

/** Moves names that this browser holds, as the page of an earlier release stored them, to the server. */
async function adoptBrowserNames() {
  try {
    const names = JSON.parse(localStorage.getItem(BROWSER_NAMES)) ?? {};
    for (const context of contexts.filter(({ id, name }) => !name && names[id])) {
      const name = names[context.id].replace(/\s+/g, " ").slice(0, MAX_NAME_LENGTH);
      Object.assign(context, await call("PATCH", `v1/contexts/${context.id}`, { body: { name } }));
    }
    localStorage.removeItem(BROWSER_NAMES);
  } catch {
    // They stay for the next listing.
  }
}

async function create() {
  const subject = await source.required();
  if (subject.context) throw new Error("Nothing was stored, since a stored context is now in use.");
  const name = nameBox.value.trim();
  if (!name || hasName(name)) {
    nameBox.focus();
    throw new Error(name ? `There is already a context “${name}”. Choose another name.` : "Give the context a name.");
  }
  const body = { ...subject.fields, name, ...JSON.parse(byId("recipe").value) };
  await call("POST", "v1/contexts", { body }).catch((error) => {
    if (error.code !== "context_length_exceeded") throw new Error(source.explain(error, subject));
    throw new Error("The documents are too long to be read whole. Choose “Text only”, and they will be searched.");
  });
  if (nameBox.value.trim() === name) nameBox.value = "";
  await reload();
  return `Stored ${subject.name} as “${name}”.`;
}

/** Rows that stay are not made anew, so that the keyboard's focus and a half-typed name stay in them. */
function draw() {
  const wanted = contexts.slice(0, shown);
  for (const [id, row] of rows) {
    if (wanted.some((context) => context.id === id)) continue;
    row.node.remove();
    rows.delete(id);
  }
  wanted.forEach((context, index) => {
    if (!rows.has(context.id)) {
      rows.set(context.id, new ContextRow(context, { use, reload, hasName }));
      list.insertBefore(rows.get(context.id).node, list.children[index] ?? null);
    }
    rows.get(context.id).show(context);
  });
  byId("more-contexts").hidden = contexts.length <= shown;
  // The documents are out of sight while a context is chosen, and what cannot be seen must not be stored.
  byId("create-form").hidden = Boolean(source.chosen());
  byId("nothing-to-store").hidden = !source.chosen();
}
