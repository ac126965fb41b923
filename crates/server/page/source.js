// What questions are about: the text in the box, or a stored context.

import { byId, tell } from "./dom.js";
import { onChoose, readText } from "./files.js";
import { counted } from "./format.js";

const box = byId("text");
const note = byId("source-note");
let fileName = null;
let chosen = null;

/** Fires "change" when another context is chosen, or none. */
export const choice = new EventTarget();

export const chosenId = () => chosen?.id;

/** `context` is `{id, name}`, or null for the text. */
export function choose(context) {
  chosen = context;
  box.hidden = Boolean(context);
  byId("chosen").hidden = !context;
  byId("chosen-name").textContent = context?.name ?? "";
  tell(note);
  choice.dispatchEvent(new Event("change"));
}

export function fill(text, name) {
  choose(null);
  box.value = text;
  fileName = name;
  tell(note, `${name}: ${counted(box.value.trim().length, "character")}`);
}

/** The text in the box and a name for it. If there is none, this throws and leads the user there. */
export function text() {
  const text = box.value.trim();
  if (!text) {
    choose(null);
    box.focus();
    throw new Error("Paste or drop a document first.");
  }
  const start = text.slice(0, 200).split(/\s+/).slice(0, 6).join(" ");
  return { text, name: fileName ?? (start === text ? text : `${start}…`) };
}

/** `{name}` with the `id` of the chosen context, or else with the `text`. */
export const current = () => chosen ?? text();

export function refuse(reason) {
  tell(note, reason, "error");
  note.scrollIntoView({ block: "nearest" });
}

export function open(file) {
  readText(file).then((text) => fill(text, file.name), (error) => refuse(error.message));
}

/** `take` gets the file that the user opens. */
export function setUp(take) {
  onChoose(byId("open-text"), byId("text-file"), take);
  box.addEventListener("input", () => {
    fileName = null;
    tell(note);
  });
  byId("use-text").addEventListener("click", () => {
    choose(null);
    box.focus();
  });
}
