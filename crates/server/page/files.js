// Files and folders that people choose, drop and save. A file comes as `{name, file}`, named by its path in a folder.
// What a folder has besides, hidden or ignored, comes without a `file`.

import { element } from "./dom.js";
import { IGNORE_FILES, SkipRules } from "./skip-rules.js";

/** Guards against a home folder, or one full of dependencies. */
export const MAX_FILES = 1000;

/** A context file starts with its header's length in 8 bytes, of which the last are zero, and then with JSON. */
export async function startsAsContext(file) {
  const start = await file.slice(0, 9).arrayBuffer().then((buffer) => new Uint8Array(buffer), () => []);
  return start[8] === 0x7b && start.slice(4, 8).every((byte) => byte === 0);
}

/** Lets a button stand for a hidden file input, whose own look cannot be styled. */
export function onChoose(control, input, take) {
  control.addEventListener("click", () => input.click());
  input.addEventListener("change", () => {
    const files = [...input.files].map((file) => ({ name: file.webkitRelativePath || file.name, file }));
    // Otherwise the same file could not be chosen twice.
    input.value = "";
    if (files.length) take(input.webkitdirectory ? withSkipped(files) : files);
  });
}

/** The chooser gives all files of a folder. Of one that is skipped, only the folder is listed. */
async function withSkipped(files) {
  const rules = new SkipRules();
  const ignoreFiles = IGNORE_FILES.flatMap((wanted) => files.filter(({ file }) => file.name === wanted));
  ignoreFiles.sort((a, b) => a.name.split("/").length - b.name.split("/").length);
  for (const { name, file } of ignoreFiles) rules.add(name, await file.text());
  const found = new Map();
  for (const { name, file } of files) {
    const paths = name.split("/").map((_, depth, parts) => parts.slice(0, depth + 1).join("/"));
    const skipped = paths.slice(1).find((path) => rules.skips(path, path !== name));
    found.set(skipped ?? name, skipped ? { name: skipped } : { name, file });
  }
  return [...found.values()];
}

/** Files may be dropped anywhere, and `take` gets a promise of them. Dragged text is left to the browser. */
export function onDrop(take) {
  for (const type of ["dragover", "dragleave", "drop"]) {
    document.addEventListener(type, (event) => {
      if (!event.dataTransfer.types.includes("Files")) return;
      event.preventDefault();
      document.body.classList.toggle("dropping", type === "dragover");
      if (type === "drop") take(dropped(event.dataTransfer));
    });
  }
}

async function dropped({ items }) {
  // The items can be read only during the event, so before the first await.
  const roots = [...items]
    .filter(({ kind }) => kind === "file")
    .map((item) => [item.webkitGetAsEntry(), item.getAsFile()]);
  const found = [];
  for (const [entry, file] of roots) {
    if (entry?.isDirectory) await walk(entry, entry.name, found, new SkipRules());
    else found.push({ name: file.name, file });
  }
  return found;
}

/** Stops as soon as there are too many files to take. */
async function walk(folder, path, found, rules) {
  const entries = await children(folder, path);
  const open = (entry) => promised((...callbacks) => entry.file(...callbacks), `${path}/${entry.name}`);
  for (const entry of IGNORE_FILES.flatMap((wanted) => entries.filter(({ name, isFile }) => isFile && name === wanted))) {
    rules.add(`${path}/${entry.name}`, await (await open(entry)).text());
  }
  for (const entry of entries) {
    const name = `${path}/${entry.name}`;
    if (rules.skips(name, entry.isDirectory)) found.push({ name });
    else if (found.filter(({ file }) => file).length > MAX_FILES) return;
    else if (entry.isDirectory) await walk(entry, name, found, rules);
    else found.push({ name, file: await open(entry) });
  }
}

async function children(folder, path) {
  const reader = folder.createReader();
  const entries = [];
  // A reader gives about a hundred entries at a time.
  for (let batch; (batch = await promised((...callbacks) => reader.readEntries(...callbacks), path)).length; ) {
    entries.push(...batch);
  }
  return entries.sort((a, b) => a.name.localeCompare(b.name, "en", { numeric: true }));
}

function promised(start, name) {
  return new Promise((resolve, reject) => start(resolve, () => reject(new Error(`${name} cannot be opened.`))));
}

export function save(blob, name) {
  const url = URL.createObjectURL(blob);
  element("a", { href: url, download: name }).click();
  // The browser reads the address only after this function has returned.
  setTimeout(() => URL.revokeObjectURL(url), 60_000);
}
