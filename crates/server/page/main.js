// Starts the page's parts, asks for the API key if the server wants one, and follows the server's state.

import { call, key } from "./api.js";
import * as attachments from "./attachments.js";
import * as contexts from "./contexts.js";
import * as conversation from "./conversation.js";
import * as decide from "./decide.js";
import { byId, onSubmit, setText, tell } from "./dom.js";
import { onChoose, onDrop, startsAsContext } from "./files.js";
import { count } from "./format.js";
import * as imports from "./imports.js";
import * as questions from "./questions.js";
import * as sample from "./sample.js";
import * as source from "./source.js";
import * as tabs from "./tabs.js";
import * as tiers from "./tiers.js";

const POLL_MS = 1000;
const STATUS_TIMEOUT_MS = 15_000;

const main = document.querySelector("main");

function showActivity(state, text) {
  byId("activity").dataset.state = state;
  setText(byId("activity"), text);
}

function showLocked(locked) {
  const wasShown = !(locked ? byId("key-form") : main).hidden;
  byId("key-form").hidden = !locked;
  main.hidden = locked;
  const firstField = locked ? "key" : byId("chat-panel").hidden ? "text" : "question";
  if (!wasShown) byId(firstField).focus({ preventScroll: true });
}

async function refresh() {
  try {
    const status = await call("GET", "status", { signal: AbortSignal.timeout(STATUS_TIMEOUT_MS) });
    const { running = 0, waiting = 0 } = status.requests ?? {};
    main.dataset.kind = status.kind;
    if (status.kind === "encoder") tabs.select("decide-tab");
    showLocked(false);
    setText(byId("model"), `${status.model} · ${count(status.max_model_len)} tokens · ${status.runs_on}`);
    if (running + waiting) showActivity("busy", `${running} running${waiting ? `, ${waiting} waiting` : ""}`);
    else showActivity("ready", "Ready");
    if (status.tiers) tiers.show(status.tiers);
    if (status.contexts) await contexts.follow(status.contexts);
    tell(byId("offline"));
  } catch (error) {
    const locked = error.status === 401;
    showActivity(locked ? "locked" : "offline", locked ? "Locked" : "Offline");
    tell(byId("offline"), locked ? "" : error.message, "error");
    if (!locked) return;
    showLocked(true);
    tell(byId("key-note"), key.get() ? "The server refuses this key." : "", "error");
  }
}

async function keepRefreshing() {
  if (!document.hidden && byId("key-form").hidden) await refresh();
  setTimeout(keepRefreshing, POLL_MS);
}

/** Imports the context files, unless they came inside a folder, and gives the other files. */
async function documentsAmong(listing) {
  const documents = [];
  let hasImports = false;
  try {
    const files = await listing;
    if (!files.some(({ file }) => file)) throw new Error("That folder has no files, or only hidden and ignored ones.");
    for (const { name, file } of files) {
      const mayImport = main.dataset.kind === "chat" && name === file?.name;
      const isImport = mayImport && (name.endsWith(".ctx") || (await startsAsContext(file)));
      if (isImport) imports.add(file);
      else documents.push({ name, file });
      hasImports ||= isImport;
    }
    return documents;
  } finally {
    // The new files, or the reason why there are none, must be in sight.
    if (documents.length || !hasImports) source.choose(null);
  }
}

const take = (listing) => attachments.add(documentsAmong(listing));

// The documents come first, since the other parts show what has been restored of them.
for (const part of [attachments, source, conversation, questions, decide, contexts, imports, tiers, tabs, sample]) {
  part.setUp();
}
onChoose(byId("add-files"), byId("file-chooser"), take);
onChoose(byId("add-folder"), byId("folder-chooser"), take);
onDrop((listing) => main.hidden || take(listing));
onSubmit(byId("key-form"), () => {
  key.set(byId("key").value.trim());
  byId("key").select();
  refresh();
});
keepRefreshing();
