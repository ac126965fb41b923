// Asks the server for the next reply of a conversation.

import { stream } from "./api.js";
import { count } from "./format.js";

/** As for `rekindle ask`. */
const MAX_TOKENS = 1024;

/** Fills in `turn` as its reply arrives, and yields after each piece. `fields` name the documents or the context. */
export async function* reply(turn, earlierTurns, fields, signal) {
  // Chat templates want the roles to alternate, so a question that got no answer is left out.
  const history = earlierTurns
    .filter(({ answer }) => answer.trim())
    .flatMap(({ question, answer }) => [
      { role: "user", content: question },
      { role: "assistant", content: answer },
    ]);
  const body = {
    ...fields,
    messages: [...history, { role: "user", content: turn.question }],
    // As `rekindle ask` samples, whatever the model's own defaults are.
    temperature: 0,
    repetition_penalty: 1,
    max_tokens: MAX_TOKENS,
    stream: true,
    stream_options: { include_usage: true },
  };
  const start = performance.now();
  let firstToken;
  for await (const chunk of stream("v1/chat/completions", { body, signal })) {
    firstToken ??= performance.now();
    const { delta = {}, finish_reason: ending, sources } = chunk.choices[0] ?? {};
    turn.answer += delta.content ?? "";
    turn.reasoning += delta.reasoning_content ?? "";
    turn.waiting = turn.answer ? "" : turn.reasoning ? "Thinking…" : turn.waiting;
    if (sources) turn.sources = sources;
    if (ending === "length") turn.note = `Cut at ${count(MAX_TOKENS)} tokens or at the end of the model's context.`;
    else if (ending && !turn.answer.trim()) turn.note = "The model wrote no answer.";
    if (chunk.usage) {
      const times = { firstTokenMs: firstToken - start, restMs: performance.now() - firstToken };
      turn.figures = { usage: chunk.usage, byTier: chunk.cached_tokens_by_source, ...times };
    }
    yield;
  }
}
