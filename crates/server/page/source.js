// What questions are about: the typed text and the files, or else a stored context. Only what is shown is used.

import * as attachments from "./attachments.js";
import { byId, setText, tell } from "./dom.js";
import { counted } from "./format.js";
import { keep } from "./keep.js";

const TYPED_NAME = "Typed text";

const box = byId("text");
let context = null;

/** Fires "change" when the text, the files or the chosen context change. */
export const changes = new EventTarget();
const announce = () => changes.dispatchEvent(new Event("change"));

/** `{id, name, isSearched, isGone}`, or null while the documents are used. */
export const chosen = () => context;

export function setUp() {
  box.addEventListener("input", announce);
  attachments.changes.addEventListener("change", announce);
  byId("use-documents").addEventListener("click", () => {
    choose(null);
    box.focus();
  });
  keep("context", chosen, choose);
  keep("text", () => box.value, (text) => (box.value = text));
}

export function choose(next) {
  context = next;
  byId("documents").hidden = Boolean(context);
  byId("chosen").hidden = !context;
  byId("chosen-line").hidden = Boolean(context?.isGone);
  setText(byId("chosen-name"), context?.name ?? "");
  tell(byId("chosen-note"), context?.isGone ? goneNotice(context) : "", "error");
  announce();
}

/** A context that is gone stays chosen, so that no question goes to another document before the user says which. */
export function markGone(id) {
  if (context?.id === id && !context.isGone) choose({ ...context, isGone: true });
}

function goneNotice({ name }) {
  return `The context “${name}” was deleted or has expired. Choose another, or go back to the documents.`;
}

export const typedText = () => box.value.trim();

export function replaceText(text) {
  box.value = text;
  choose(null);
}

/** What questions are about, in words for the middle of a sentence. It is empty if there is no document. */
export function name() {
  if (context) return `“${context.name}”`;
  const files = attachments.usableNames();
  const filesName = files.length > 2 ? counted(files.length, "file") : files.join(typedText() ? ", " : " and ");
  return [filesName, typedText() && "the typed text"].filter(Boolean).join(" and ");
}

/**
 * Waits until the files are read. Gives the `fields` that name the documents in a request, their `name`, and a `key`
 * that changes when they do.
 */
export async function current(signal) {
  if (!context) await attachments.settled(signal);
  if (context?.isGone) throw new Error(goneNotice(context));
  if (context) return { fields: { context: context.id }, name: name(), key: context.id, context };
  const files = [...attachments.contents(), ...(typedText() ? [{ name: TYPED_NAME, text: typedText() }] : [])];
  if (files.length) return { fields: { files }, name: name(), key: hash(JSON.stringify(files)) };
  if (attachments.total()) throw new Error("None of the files could be read. Remove them, or add another.");
  return { fields: {}, name: "", key: "" };
}

/** As `current`, for what cannot be done without a document. */
export async function required() {
  const subject = await current();
  if (subject.key) return subject;
  box.focus();
  throw new Error("Paste a text or add a file first.");
}

/** Words for the failure of a request about `subject`, which `current` gave. */
export function explain(error, subject) {
  if (error.code === "request_too_large") {
    return "Together the documents are larger than the server's --max-body. Remove some of them.";
  }
  if (error.code !== "context_not_found" || !subject?.context) return error.message;
  markGone(subject.context.id);
  return goneNotice(subject.context);
}

/** FNV-1a. It only has to tell one state of the documents from the next. */
function hash(text) {
  let value = 0x811c9dc5;
  for (let at = 0; at < text.length; at++) value = Math.imul(value ^ text.charCodeAt(at), 0x01000193);
  return `${text.length}:${value}`;
}
