// Starts the page's parts, asks for the API key if the server wants one, and follows the server's state.

import { call, key } from "./api.js";
import * as ask from "./ask.js";
import * as contexts from "./contexts.js";
import * as decide from "./decide.js";
import { byId, onSubmit, setText, tell } from "./dom.js";
import { isContextFile, onDrop } from "./files.js";
import { count } from "./format.js";
import * as questions from "./questions.js";
import * as source from "./source.js";
import * as tiers from "./tiers.js";

const POLL_MS = 1000;
const STATUS_TIMEOUT_MS = 15_000;

const SAMPLE = `Subject: Charged twice for order 58213

On 3 March I ordered a standing desk for 420 euros, and it arrived on 9 March in good condition. My bank statement \
shows that you charged my card twice, on 3 March and again on 4 March.

I wrote to you on 10 March and called on 14 March. Your colleague promised an answer within two days, and I have heard \
nothing since. This is the third time that I am asking, and I am losing my patience.

Please refund the second payment by the end of the month, or I will ask my bank to reverse it.`;
const SAMPLE_QUESTIONS = [
  { instructions: "What is this message about?", options: ["billing: charges, refunds", "shipping: parcels", "login"] },
  { type: "noul", instructions: "Does the customer ask for money back?" },
  { type: "score", instructions: "How does the customer feel?", options: ["friendly", "neutral", "angry"] },
];

const main = document.querySelector("main");

function showActivity(state, text) {
  byId("activity").dataset.state = state;
  setText(byId("activity"), text);
}

function showLocked(locked) {
  const changed = byId("key-form").hidden === locked;
  byId("key-form").hidden = !locked;
  main.hidden = locked;
  if (changed) byId(locked ? "key" : "text").focus();
}

async function refresh() {
  try {
    const status = await call("GET", "status", { signal: AbortSignal.timeout(STATUS_TIMEOUT_MS) });
    const { running = 0, waiting = 0 } = status.requests ?? {};
    main.dataset.kind = status.kind;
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

async function take(file) {
  if (main.dataset.kind === "chat" && (await isContextFile(file))) contexts.importFile(file);
  else source.open(file);
}

for (const part of [ask, contexts, decide, tiers]) part.setUp();
source.setUp(take);
onDrop((files) => (files.length === 1 ? take(files[0]) : source.refuse("Drop one file at a time.")));
onSubmit(byId("key-form"), () => {
  key.set(byId("key").value.trim());
  byId("key").select();
  refresh();
});
byId("sample").addEventListener("click", () => {
  const typed = byId("text").value.trim();
  if (typed && typed !== SAMPLE && !confirm("Replace your text and questions with the sample?")) return;
  source.fill(SAMPLE, "A sample message");
  questions.replace(SAMPLE_QUESTIONS);
  byId("question").value = "How much did the desk cost?";
  byId("question").focus();
});
keepRefreshing();
