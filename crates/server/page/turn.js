// Shows one turn of the conversation: the question, the reply, its sources, and what the cache did for it.

import { button, element, filled, setText, stretch, tell } from "./dom.js";
import { count, duration } from "./format.js";
import { markdown } from "./markdown.js";

const COPIED_MS = 2000;

/** A turn is plain data, which the conversation fills in and keeps. This view follows it at each `update`. */
export class TurnView {
  #change = element("p", { class: "quiet change" });
  #thoughts = element("p", { class: "said quiet" });
  #reasoning = element("details", { class: "reasoning" }, element("summary", { class: "quiet" }, "Reasoning"));
  #answer = element("div", { class: "answer" });
  #note = element("p");
  #turn;

  constructor(turn) {
    this.#turn = turn;
    this.#reasoning.append(this.#thoughts);
    const question = element("p", { class: "said question" }, element("span", { class: "unseen" }, "You: "));
    question.append(element("span", {}, turn.question));
    this.node = element("li", { "aria-busy": true }, this.#change, question, this.#reasoning, this.#answer, this.#note);
    this.update();
  }

  update() {
    const { change = "", reasoning, answer, note, waiting } = this.#turn;
    setText(this.#change, change);
    this.#change.hidden = !change;
    setText(this.#thoughts, reasoning);
    this.#reasoning.hidden = !reasoning.trim();
    replaceChanged(this.#answer, markdown(answer));
    tell(this.#note, waiting || note, waiting ? "waiting" : "");
  }

  finish() {
    const { answer, sources = [], figures } = this.#turn;
    this.update();
    if (sources.length) this.node.append(element("p", { class: "quiet caption" }, "Sources"), sourceList(sources));
    const footer = element("div", { class: "row figures" }, element("div", { class: "grow" }, ...account(figures)));
    // A page that comes over plain HTTP from another machine has no clipboard.
    if (answer && navigator.clipboard) {
      footer.append(button("Copy", (control) => copy(answer, control), "Copy the reply"));
    }
    this.node.append(footer);
    this.node.removeAttribute("aria-busy");
  }
}

/** Leaves the blocks that are as they were, so that a selection in them survives the next token. */
function replaceChanged(parent, blocks) {
  let [same, old] = [0, parent.firstChild];
  while (old?.isEqualNode(blocks[same] ?? null)) [same, old] = [same + 1, old.nextSibling];
  while (old?.nextSibling) old.nextSibling.remove();
  old?.remove();
  filled(parent, blocks.slice(same));
}

function sourceList(sources) {
  const item = ({ path, page, lines, heading, text }) => {
    const range = lines && (lines[0] === lines[1] ? `line ${lines[0]}` : `lines ${lines[0]}–${lines[1]}`);
    const place = page ? `page ${page}` : range;
    const title = element("summary", {}, element("b", {}, path), place ? `, ${place}` : "");
    if (heading) title.append(element("span", { class: "quiet" }, " · ", element("bdi", {}, heading)));
    return element("li", {}, element("details", {}, title, element("p", { class: "said" }, text)));
  };
  return filled(element("ol", { class: "sources", "aria-label": "Sources" }), sources.map(item));
}

async function copy(text, control) {
  setText(control, await navigator.clipboard.writeText(text).then(() => "Copied", () => "Not copied"));
  setTimeout(() => setText(control, "Copy"), COPIED_MS);
}

/** The prompt as a bar of the tiers that it came from, and the figures under it. */
function account({ usage, byTier = {}, firstTokenMs, restMs } = {}) {
  // A stopped reply has no usage, and the model reads nothing when a search finds nothing.
  if (!usage?.prompt_tokens) return [];
  const tiers = Object.entries(byTier).filter(([, tokens]) => tokens > 0);
  const part = ([tier, tokens]) => stretch(element("span", { "data-tier": tier }), tokens / usage.prompt_tokens);
  const label = ([tier, tokens]) =>
    element("span", { class: "dot", "data-tier": tier }, tiers.length > 1 ? `${tier} ${count(tokens)}` : tier);
  const fact = (name, ...value) => element("div", {}, element("dt", {}, name), element("dd", {}, ...value));
  const facts = [
    fact("First token", duration(firstTokenMs)),
    fact("Tokens reused", `${count(usage.prompt_tokens_details.cached_tokens)} of ${count(usage.prompt_tokens)}`),
    fact("From", ...(tiers.length ? tiers.map(label) : ["no tier"])),
    fact("Tokens written", `${count(usage.completion_tokens)} in ${duration(restMs)}`),
  ];
  return [element("dl", { class: "facts" }, ...facts), element("div", { class: "bar" }, ...tiers.map(part))];
}
