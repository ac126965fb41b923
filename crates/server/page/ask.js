// Questions in prose, and for each reply what the cache did for it.

import { stream } from "./api.js";
import { button, byId, element, onSubmit, stretch, tell } from "./dom.js";
import { count, duration } from "./format.js";
import * as source from "./source.js";

/** As for `rekindle ask`. */
const MAX_TOKENS = 1024;

export function setUp() {
  const [input, note] = [byId("question"), byId("ask-note")];
  onSubmit(byId("ask-form"), () => {
    try {
      if (!input.value.trim()) throw new Error("Write a question first.");
      ask(input.value.trim(), source.current());
      input.select();
      tell(note);
    } catch (error) {
      tell(note, error.message, "error");
    }
  });
}

async function ask(question, { id, text, name }) {
  const abort = new AbortController();
  const stop = button("Stop", () => abort.abort(), `Stop the reply to: ${question}`);
  const thoughts = element("p", { class: "said quiet" });
  const thinking = element("details", { hidden: "" }, element("summary", { class: "quiet" }, "Reasoning"), thoughts);
  const answer = element("p", { class: "said answer" });
  const note = element("p");
  const title = element("div", { class: "grow" }, element("h3", {}, question), element("p", { class: "quiet" }, name));
  const top = element("div", { class: "row" }, title, stop);
  const reply = element("li", { "aria-busy": true }, top, thinking, answer, note);
  byId("replies").prepend(reply);
  tell(note, "Reading…", "waiting");

  const body = {
    context: id,
    document: text,
    messages: [{ role: "user", content: question }],
    // As `rekindle ask` samples, whatever the model's own defaults are.
    temperature: 0,
    repetition_penalty: 1,
    max_tokens: MAX_TOKENS,
    stream: true,
    stream_options: { include_usage: true },
  };
  const start = performance.now();
  let firstToken = null;
  try {
    for await (const chunk of stream("v1/chat/completions", { body, signal: abort.signal })) {
      if (firstToken === null) {
        firstToken = performance.now();
        tell(note);
      }
      const { delta = {}, finish_reason: ending } = chunk.choices[0] ?? {};
      if (delta.content) answer.append(delta.content);
      if (delta.reasoning_content) thoughts.append(delta.reasoning_content);
      thinking.hidden = !thoughts.hasChildNodes();
      if (ending === "length") tell(note, `Cut at ${count(MAX_TOKENS)} tokens or at the end of the model's context.`);
      if (chunk.usage) reply.append(...account(chunk, firstToken - start, performance.now() - firstToken));
    }
  } catch (error) {
    if (abort.signal.aborted) tell(note, "Stopped.");
    else tell(note, error.message, "error");
  }
  if (document.activeElement === stop) byId("question").focus();
  stop.remove();
  reply.removeAttribute("aria-busy");
}

/** The prompt as a bar of its sources, and the figures under it. */
function account({ usage, cached_tokens_by_source: bySource }, firstTokenMs, restMs) {
  const sources = Object.entries(bySource).filter(([, tokens]) => tokens > 0);
  const part = ([tier, tokens]) => stretch(element("span", { "data-tier": tier }), tokens / usage.prompt_tokens);
  const label = ([tier, tokens]) =>
    element("span", { class: "dot", "data-tier": tier }, sources.length > 1 ? `${tier} ${count(tokens)}` : tier);
  const fact = (name, ...value) => element("div", {}, element("dt", {}, name), element("dd", {}, ...value));
  const facts = [
    fact("First token", duration(firstTokenMs)),
    fact("Tokens reused", `${count(usage.prompt_tokens_details.cached_tokens)} of ${count(usage.prompt_tokens)}`),
    fact("From", ...(sources.length ? sources.map(label) : ["no tier"])),
    fact("Tokens written", `${count(usage.completion_tokens)} in ${duration(restMs)}`),
  ];
  return [element("div", { class: "bar" }, ...sources.map(part)), element("dl", { class: "facts" }, ...facts)];
}
