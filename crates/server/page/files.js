// Files that people open, drop and save.

import { element } from "./dom.js";
import { bytes } from "./format.js";

/** Millions of tokens, and more than a text box can show without freezing. */
const MAX_TEXT_BYTES = 16 << 20;

/** A context file starts with its header's length in 8 bytes, of which the last are zero, and then with JSON. */
export async function isContextFile(file) {
  const start = await file.slice(0, 9).arrayBuffer().then((buffer) => new Uint8Array(buffer), () => []);
  return file.name.endsWith(".ctx") || (start[8] === 0x7b && start.slice(4, 8).every((byte) => byte === 0));
}

/** Reads UTF-8, or UTF-16 with a byte-order mark, as `rekindle ask` does. Anything else is refused, not guessed at. */
export async function readText(file) {
  const refusal = (reason) => new Error(`${file.name} ${reason}.`);
  if (file.size > MAX_TEXT_BYTES) throw refusal(`is larger than ${bytes(MAX_TEXT_BYTES)}; split it`);
  const buffer = await file.arrayBuffer().catch(() => {
    throw refusal("cannot be read; choose a file, not a folder");
  });
  const [first, second] = new Uint8Array(buffer);
  const encoding = { "255,254": "utf-16le", "254,255": "utf-16be" }[[first, second]] ?? "utf-8";
  const text = new TextDecoder(encoding).decode(buffer);
  if (text.includes("\0") || text.startsWith("%PDF-")) {
    throw refusal("is binary, not text; export it as plain text or Markdown in UTF-8");
  }
  try {
    new TextDecoder(encoding, { fatal: true }).decode(buffer);
  } catch {
    const line = text.slice(0, text.indexOf("\uFFFD")).split("\n").length;
    throw refusal(`is not UTF-8 text (line ${line}); save it as plain text in UTF-8`);
  }
  if (!text.trim()) throw refusal("is empty; choose a file with some text in it");
  return text;
}

/** Lets a button stand for a hidden file input, whose own look cannot be styled. */
export function onChoose(control, input, take) {
  control.addEventListener("click", () => input.click());
  input.addEventListener("change", () => {
    const [file] = input.files;
    // Otherwise the same file could not be chosen twice.
    input.value = "";
    if (file) take(file);
  });
}

/** Files may be dropped anywhere. Dragged text is left to the browser. */
export function onDrop(take) {
  for (const type of ["dragover", "dragleave", "drop"]) {
    document.addEventListener(type, (event) => {
      if (!event.dataTransfer.types.includes("Files")) return;
      event.preventDefault();
      document.body.classList.toggle("dropping", type === "dragover");
      if (type === "drop") take([...event.dataTransfer.files]);
    });
  }
}

export function save(blob, name) {
  const url = URL.createObjectURL(blob);
  element("a", { href: url, download: name }).click();
  // The browser reads the address only after this function has returned.
  setTimeout(() => URL.revokeObjectURL(url), 60_000);
}
