// The server's named contexts: storing, importing, choosing, downloading and deleting them.

import { call, memory, request } from "./api.js";
import { button, byId, element, onSubmit, perform, setText } from "./dom.js";
import { onChoose, save } from "./files.js";
import { bytes, counted } from "./format.js";
import * as source from "./source.js";

const PAGE_LENGTH = 20;

const list = byId("contexts");
const note = byId("contexts-note");
/** The server knows a context only by its id, so this browser remembers what it was made from. */
const names = memory("localStorage", "rekindle.names");
let contexts = [];
let shown = PAGE_LENGTH;
let listedUsage = null;
let latestListing = 0;

export function setUp() {
  onSubmit(byId("create-form"), () => perform(byId("create"), note, "Reading and packing…", create));
  onChoose(byId("import"), byId("context-file"), importFile);
  byId("more-contexts").addEventListener("click", () => {
    shown += PAGE_LENGTH;
    draw();
    list.children[shown - PAGE_LENGTH]?.querySelector("button").focus();
  });
  source.choice.addEventListener("change", draw);
}

/** Lists them again only if the server's totals have changed, since there may be very many. */
export async function follow(usage) {
  const totals = `${counted(usage.count, "context")}, ${bytes(usage.bytes)} of ${bytes(usage.max_bytes)}`;
  setText(byId("storage"), usage.count ? totals : "");
  if (listedUsage === JSON.stringify(usage)) return;
  await reload();
  listedUsage = JSON.stringify(usage);
}

export function importFile(file) {
  note.scrollIntoView({ block: "nearest" });
  return perform(byId("import"), note, `Importing ${file.name}…`, async () => {
    const { id } = await keep(file.name, await call("POST", "v1/contexts/import", { body: file }));
    source.choose({ id, name: file.name });
    return `Imported “${file.name}”.`;
  });
}

async function create() {
  const { text, name } = source.text();
  await keep(name, await call("POST", "v1/contexts", { body: { text, ...JSON.parse(byId("recipe").value) } }));
  return `Stored “${name}”.`;
}

async function keep(name, context) {
  names.set({ ...names.get(), [context.id]: name });
  await reload();
  return context;
}

async function reload() {
  const listing = ++latestListing;
  const { data } = await call("GET", "v1/contexts");
  if (listing !== latestListing) return;
  contexts = data.reverse();
  if (source.chosenId() && !contexts.some(({ id }) => id === source.chosenId())) source.choose(null);
  draw();
}

/** Rows that stay are not made anew, so that the keyboard's focus stays on them. */
function draw() {
  const wanted = contexts.slice(0, shown);
  for (const row of [...list.children]) if (!wanted.some(({ id }) => id === row.id)) row.remove();
  wanted.forEach((context, index) => {
    const name = names.get()?.[context.id] ?? `Stored ${new Date(1000 * context.created).toLocaleString()}`;
    if (byId(context.id)?.dataset.name !== name) {
      byId(context.id)?.remove();
      list.insertBefore(row(context, name), list.children[index] ?? null);
    }
    byId(context.id).querySelector("button").setAttribute("aria-pressed", context.id === source.chosenId());
  });
  byId("more-contexts").hidden = contexts.length <= shown;
}

function row(context, name) {
  const { id } = context;
  const use = () => source.choose(source.chosenId() === id ? null : { id, name });
  const download = async () => {
    save(await (await request("GET", `v1/contexts/${id}/file`)).blob(), `${name.replace(/(\.\w{1,4}|…)$/, "")}.ctx`);
    return `Downloaded “${name}”.`;
  };
  const remove = async () => {
    if (!confirm(`Delete ${name}? Requests that name it will fail.`)) return "";
    await call("DELETE", `v1/contexts/${id}`);
    names.set({ ...names.get(), [id]: undefined });
    byId("import").focus();
    await reload();
    return `Deleted “${name}”.`;
  };
  const actions = [
    button("Use", use, `Use ${name}`),
    button("Download", (control) => perform(control, note, `Downloading ${name}…`, download), `Download ${name}`),
    button("Delete", (control) => perform(control, note, "Deleting…", remove), `Delete ${name}`),
  ];
  return element(
    "li",
    { id, "data-name": name },
    element("h3", {}, name),
    element("p", { class: "quiet" }, summary(context)),
    element("code", { class: "quiet" }, id),
    element("div", { class: "row" }, ...actions),
  );
}

function summary({ tokens, bytes: size, method, keep, bits, served_from: servedFrom, expires_at: expires }) {
  const parts = [
    counted(tokens, "token"),
    bytes(size),
    method === "kv" ? "KV" : method,
    keep && `${Math.round(100 * keep)}% kept`,
    bits && `${bits} bits`,
    method === "kv" && servedFrom === "text" && "for other weights, so its text is read",
    !servedFrom && "for other weights, and without its text",
    expires && `until ${new Date(1000 * expires).toLocaleString()}`,
  ];
  return parts.filter(Boolean).join(" · ");
}
