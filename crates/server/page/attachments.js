// The files that questions are about. The server turns each into text, and the list shows how that went.

import { button, byId, element, onSubmit, setText, tell } from "./dom.js";
import { extract } from "./extract.js";
import { MAX_FILES } from "./files.js";
import { count, counted, sentence, unusedName } from "./format.js";
import { askBeforeLeaving, keep } from "./keep.js";

/** More would only wait at the server, and take the browser's few connections from the conversation. */
const READ_AT_ONCE = 2;
const NAMED_FAILURES = 3;
const ENCODINGS = {
  "windows-1252": "Western European",
  "windows-1250": "Central European",
  "windows-1251": "Cyrillic",
  gb18030: "Chinese, simplified",
  big5: "Chinese, traditional",
  shift_jis: "Japanese",
  "euc-kr": "Korean",
};

const list = byId("files");
const note = byId("files-note");
/** By name. An entry's `state` is "waiting", "reading", "read" or "failed", and one that is read has `content`. */
const entries = new Map();
/** The names of the hidden and ignored entries of the folders that were added. */
const skipped = new Set();
/** Drops and choices whose files are still being listed. */
let arriving = 0;
let arrivals = Promise.resolve();

/** Fires "change" when a file is added, read or removed. */
export const changes = new EventTarget();

const inState = (...states) => [...entries.values()].filter(({ state }) => states.includes(state));
const isReading = () => arriving > 0 || inState("waiting", "reading").length > 0;

export const total = () => entries.size;
export const usableNames = () => inState("waiting", "reading", "read").map(({ name }) => name);
/** The files that were read, as a request's `files`. */
export const contents = () => inState("read").map(({ name, content }) => ({ name, ...content }));

export function setUp() {
  byId("remove-files").addEventListener("click", () => {
    removeAll();
    byId("add-files").focus();
  });
  askBeforeLeaving(isReading);
  // The names are kept apart from the texts, so that a file whose text did not fit is still listed, as lost.
  const lost = "Its text was not kept over the reload. Add the file again.";
  const listed = ({ name, state, remark }) => ({ name, remark: state === "failed" ? remark : lost });
  const restoreName = ({ name, remark }) => update(create(name), { state: "failed", remark });
  keep("files", () => [...entries.values()].map(listed), (kept) => kept.forEach(restoreName));
  const texts = () => inState("read").map(({ name, content, remark = "" }) => ({ name, content, remark }));
  const restoreText = (file) => update(entries.get(file.name), { ...file, state: "read" });
  keep("texts", texts, (kept) => kept.forEach(restoreText), { bulky: true });
  advance();
}

/**
 * Takes a promise of `{name, file}` pairs, since a folder takes a while to list and a question must wait for it. Files
 * are listed in the order of the calls.
 */
export function add(listing) {
  arriving++;
  const outcome = listing.catch((error) => error);
  arrivals = arrivals.then(async () => {
    const files = await outcome;
    const problem = files instanceof Error ? files.message : problemWith(files);
    if (!problem) enter(files);
    arriving--;
    advance();
    if (!problem) return;
    tell(note, `${problem} Nothing was added.`, "error");
    note.scrollIntoView({ block: "nearest" });
  });
}

function problemWith(files) {
  const newFiles = files.filter(({ name, file }) => file && !entries.has(name));
  return entries.size + newFiles.length > MAX_FILES ? `That would be more than ${count(MAX_FILES)} files.` : null;
}

/** A file replaces an earlier one of its name, which is likely its old version. */
function enter(files) {
  const added = new Set();
  files.filter(({ file }) => !file).forEach(({ name }) => skipped.add(name));
  for (const { name: wanted, file } of files.filter(({ file }) => file)) {
    const name = unusedName(wanted, (name) => added.has(name));
    added.add(name);
    const isReplacement = entries.has(name);
    if (isReplacement) remove(entries.get(name));
    update(create(name), { file, isReplacement, state: "waiting" });
  }
}

export function removeAll() {
  [...entries.values()].forEach(remove);
  advance();
}

/** Resolves when no file is left to read, and rejects if `signal` aborts first. */
export async function settled(signal) {
  while (isReading()) {
    await new Promise((resolve) => {
      changes.addEventListener("change", resolve, { once: true });
      signal?.addEventListener("abort", resolve, { once: true });
    });
    signal?.throwIfAborted();
  }
}

function create(name) {
  const entry = { name, abort: new AbortController(), status: element("p", { class: "quiet" }) };
  const onRemove = () => {
    const neighbour = entry.row.nextSibling ?? entry.row.previousSibling;
    (neighbour?.querySelector("button") ?? byId("add-files")).focus();
    remove(entry);
    advance();
  };
  const words = element("div", { class: "grow" }, element("b", {}, name), entry.status);
  entry.row = element("li", { class: "row" }, words, button("Remove", onRemove, `Remove ${name}`));
  entries.set(name, entry);
  list.append(entry.row);
  return entry;
}

function remove(entry) {
  entries.delete(entry.name);
  entry.abort.abort();
  entry.row.remove();
}

function update(entry, fields) {
  const { state, content, remark, isReplacement } = Object.assign(entry, fields);
  const size = content?.pages ? counted(content.pages.length, "page") : counted(content?.text.length ?? 0, "character");
  const details = [size, isReplacement && "replaces the earlier file", remark].filter(Boolean).join(" · ");
  entry.row.dataset.state = state;
  setText(entry.status, { waiting: "Waiting…", reading: "Reading…", read: details, failed: remark }[state]);
}

/** Starts reading the files whose turn it is, and tells the rest of the page where things stand. */
function advance() {
  inState("waiting").slice(0, READ_AT_ONCE - inState("reading").length).forEach(read);
  const unread = inState("waiting", "reading").length;
  if (unread) tell(note, `Reading ${counted(unread, "file")}…`, "waiting");
  else tell(note, summary());
  if (!entries.size) skipped.clear();
  byId("skipped").hidden = !skipped.size;
  setText(byId("skipped").firstChild, `${count(skipped.size)} skipped as hidden or ignored`);
  setText(byId("skipped").lastChild, [...skipped].sort().join(", "));
  byId("remove-files").hidden = entries.size < 2;
  changes.dispatchEvent(new Event("change"));
}

/** Names the first failures, since their rows may be far down a long list. */
function summary() {
  const failed = inState("failed").map(({ name }) => name);
  if (!failed.length) return entries.size ? `${counted(entries.size, "file")} read.` : "";
  const names = `${failed.slice(0, NAMED_FAILURES).join(", ")}${failed.length > NAMED_FAILURES ? " and others" : ""}`;
  return `${count(failed.length)} of ${counted(entries.size, "file")} cannot be used: ${names}.`;
}

async function read(entry) {
  const { name, encoding, abort } = entry;
  update(entry, { state: "reading" });
  try {
    const { text, pages, warning } = await extract(entry, abort.signal);
    update(entry, { state: "read", content: pages ? { pages } : { text }, remark: warning });
  } catch (error) {
    update(entry, { state: "failed", remark: cause(error, name) });
    if (encoding || /not UTF-8/.test(error.message)) entry.row.append(encodingForm(entry));
  }
  advance();
}

/** The name stands just above, so a message that starts with it does not repeat it. */
function cause(error, name) {
  if (error.code === "request_too_large") return "It or its text is larger than the server's --max-body.";
  const message = error.original ?? error.message;
  return sentence(message.startsWith(`${name} `) ? `It${message.slice(name.length)}` : message);
}

function encodingForm(entry) {
  const options = Object.entries(ENCODINGS).map(([value, script]) => element("option", { value }, script));
  const choice = element("select", { class: "grow", "aria-label": `Encoding of ${entry.name}` }, ...options);
  const retry = element("button", { "aria-label": `Read again: ${entry.name}` }, "Read again");
  const form = element("form", { class: "row" }, choice, retry);
  onSubmit(form, () => {
    form.remove();
    entry.row.querySelector("button").focus();
    update(entry, { state: "waiting", encoding: choice.value });
    advance();
  });
  return form;
}
