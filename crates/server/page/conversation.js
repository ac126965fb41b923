// The conversation: its turns so far, and the box for the next question.

import { byId, onSubmit, setText, tell } from "./dom.js";
import { keep } from "./keep.js";
import { reply } from "./reply.js";
import * as source from "./source.js";
import { TurnView } from "./turn.js";

/** A reader who has scrolled further up than this is left there while a reply grows. */
const FOLLOW_PIXELS = 48;

const [thread, list, box, note] = ["thread", "turns", "question", "ask-note"].map(byId);
let turns = [];
/** The turn whose reply is under way, and its `abort` controller. */
let running = null;

export function setUp() {
  onSubmit(byId("ask-form"), submit);
  box.addEventListener("keydown", (event) => {
    // The Enter that confirms an input method's word sends nothing. Safari marks it only by its key code.
    if (event.key !== "Enter" || event.shiftKey || event.isComposing || event.keyCode === 229) return;
    event.preventDefault();
    submit();
  });
  byId("stop").addEventListener("click", () => running?.abort.abort());
  byId("new-conversation").addEventListener("click", startOver);
  source.changes.addEventListener("change", showSubject);

  keep("question", () => box.value, (question) => (box.value = question));
  keep("turns", () => (running ? [...turns, { ...running.turn, isCutOff: true }] : turns), restore);
  // The thread has no height, and so no end to scroll to, until the server has answered and the page is shown.
  const firstShown = new ResizeObserver(() => {
    if (!thread.clientHeight) return;
    scrollToEnd();
    firstShown.disconnect();
  });
  firstShown.observe(thread);
  showSubject();
  showControls();
}

function restore(kept) {
  for (const { isCutOff, ...turn } of kept) {
    if (isCutOff && !turn.answer) {
      giveBack(turn.question);
      continue;
    }
    if (isCutOff) turn.note = "Cut off when the page was reloaded.";
    const view = new TurnView(turn);
    view.finish();
    list.append(view.node);
    turns.push(turn);
  }
}

function submit() {
  const question = box.value.trim();
  box.focus();
  if (running) {
    if (question) tell(note, "Wait for this reply, or stop it.");
  } else if (question) {
    box.value = "";
    tell(note);
    ask(question);
  } else {
    tell(note, "Write a question first.");
  }
}

async function ask(question) {
  const turn = { question, answer: "", reasoning: "", note: "", waiting: "Waiting for the files…" };
  const [view, abort] = [new TurnView(turn), new AbortController()];
  running = { turn, abort };
  list.append(view.node);
  showControls();
  scrollToEnd();
  byId("ask-form").scrollIntoView({ block: "nearest" });

  // Tokens can come faster than the screen changes.
  let frame = null;
  const redraw = () => {
    frame ??= requestAnimationFrame(() => {
      frame = null;
      following(() => view.update());
    });
  };
  let subject;
  let failure = null;
  try {
    subject = await source.current(abort.signal);
    Object.assign(turn, { subject: subject.key, change: changeNote(subject), waiting: "Reading…" });
    redraw();
    for await (const _ of reply(turn, turns, subject.fields, abort.signal)) redraw();
  } catch (error) {
    failure = error;
  }
  cancelAnimationFrame(frame);
  // A new conversation has taken this one's place.
  if (running?.turn !== turn) return;
  running = null;

  const wasStopped = failure && abort.signal.aborted;
  if (failure && !(wasStopped && (turn.answer || turn.reasoning))) {
    view.node.remove();
    giveBack(question);
    if (wasStopped) tell(note, "Stopped before the reply began.");
    else tell(note, explain(failure, subject), "error");
  } else {
    Object.assign(turn, { waiting: "", note: wasStopped ? "Stopped." : turn.note });
    turns.push(turn);
    tell(note);
    following(() => view.finish());
  }
  showControls();
}

function changeNote({ key, name }) {
  if (!turns.length) return name ? `About ${name}` : "";
  if (turns.at(-1).subject === key) return "";
  if (!name) return "From here on, no document is used.";
  return `The documents have changed. From here on, questions are about ${name}.`;
}

function explain(error, subject) {
  if (error.code !== "context_length_exceeded") return source.explain(error, subject);
  if (!turns.length) return "The question is too long for the model. Put a long text under Documents instead.";
  return "The conversation is too long for the model. Start a new one, or shorten the question.";
}

/** Whatever has been typed since stays, after the question. */
function giveBack(question) {
  box.value = box.value.trim() ? `${question}\n${box.value}` : question;
}

function startOver() {
  if (!confirm("Start a new conversation? This one is not kept.")) return;
  running?.abort.abort();
  running = null;
  turns = [];
  list.replaceChildren();
  tell(note);
  showControls();
  box.focus();
}

function showSubject() {
  const name = source.name();
  setText(byId("subject"), source.chosen()?.isGone ? `${name} is gone` : name ? `About ${name}` : "No document");
}

/** Stop is a button of its own, beside Ask, so that the second click of a double click cannot land on it. */
function showControls() {
  if (!running && document.activeElement === byId("stop")) box.focus();
  byId("stop").hidden = !running;
  byId("ask").ariaDisabled = running ? "true" : null;
  byId("new-conversation").hidden = !list.hasChildNodes();
}

function scrollToEnd() {
  thread.scrollTop = thread.scrollHeight;
}

/** Keeps the end of the thread in view during `change`, if it was in view. */
function following(change) {
  const wasAtEnd = thread.scrollHeight - thread.scrollTop - thread.clientHeight < FOLLOW_PIXELS;
  const formWasInView = byId("ask-form").getBoundingClientRect().bottom <= window.innerHeight + 1;
  change();
  if (wasAtEnd) scrollToEnd();
  // On a phone the thread grows before it scrolls, and would push Stop off the screen.
  const overhang = byId("ask-form").getBoundingClientRect().bottom - window.innerHeight;
  if (formWasInView && overhang > 0) window.scrollBy(0, overhang);
}
