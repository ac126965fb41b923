// Sends the typed questions, and shows their probabilities as bars.

import { call } from "./api.js";
import { byId, element, meter, onSubmit, perform } from "./dom.js";
import { counted, duration, percent } from "./format.js";
import * as questions from "./questions.js";
import * as source from "./source.js";

/** Below this share of the model's probability, the candidates were not what it wanted to say. */
const LEAST_LABEL_MASS = 0.05;

export function setUp() {
  onSubmit(byId("decide-form"), () => perform(byId("decide"), byId("decide-note"), "Deciding…", decide));
}

async function decide() {
  byId("answers").replaceChildren();
  const asked = questions.read();
  const subject = await source.required();
  if (subject.context?.isSearched) {
    throw new Error(`The context ${subject.name} is searched by section, and typed questions need a whole text.`);
  }
  const { context, files } = subject.fields;
  const state = files?.flatMap(({ text, pages }) => pages ?? [text]).join("\n\n");
  const numbered = Object.fromEntries(asked.map(({ question }, index) => [index + 1, question]));
  const body = { context, state, questions: numbered };
  const start = performance.now();
  const { answers } = await call("POST", "v1/systemone", { body }).catch((error) => {
    throw new Error(explain(error, subject, asked));
  });
  byId("answers").replaceChildren(...asked.map((one, index) => show(one, answers[index + 1])));
  byId("answers").scrollIntoView({ block: "nearest" });
  return `${counted(asked.length, "answer")} in ${duration(performance.now() - start)}, about ${subject.name}.`;
}

/** The server names a question by its path in the request, such as `questions.2.criteria`. */
function explain(error, subject, asked) {
  if (error.code === "max_tokens_exceeded") {
    return `The model cannot read all of ${subject.name} with the questions. Use a shorter text, or fewer files.`;
  }
  const label = (path, number) => asked[number - 1]?.label ?? path;
  return source.explain(error, subject).replace(/^questions\.(\d+)\S*/i, label);
}

function show({ question, names }, answer) {
  const chances = {
    choice: () => names.map((name) => answer.probabilities[name]),
    noul: () => [answer.noul, 1 - answer.noul],
    score: () => names.map((_, level) => answer.probabilities[level]),
  }[question.type]();
  const best = Math.max(...chances);
  const bar = (chance, index) =>
    element(
      "div",
      { class: chance === best ? "chance likeliest" : "chance" },
      element("span", {}, names[index]),
      meter(names[index], chance),
      element("span", {}, percent(chance)),
    );
  const confidence = answer.confidence === undefined ? "" : `confidence ${answer.confidence.toFixed(2)}`;
  const title = [element("h3", {}, question.instructions), element("span", { class: "quiet" }, confidence)];
  const doubt = "The model wanted to say something else here, so this answer means little.";
  const warning = answer.label_mass < LEAST_LABEL_MASS ? [element("p", { class: "quiet" }, doubt)] : [];
  return element("li", {}, element("div", { class: "row spread" }, ...title), ...chances.map(bar), ...warning);
}
