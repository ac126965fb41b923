// The editor of typed questions.

import { button, byId, element } from "./dom.js";
import { keep } from "./keep.js";

/** `most` is the server's limit on a question's lines. */
const TYPES = {
  choice: {
    name: "Choice",
    example: "What is it about?",
    lines: { noun: "option", most: 255, example: "One a line, as in\nbilling: charges and refunds" },
  },
  noul: { name: "Yes or no", example: "Does it ask for money back?" },
  score: {
    name: "Scale",
    example: "How urgent is it?",
    lines: { noun: "level", most: 10, example: "One level a line, lowest first" },
  },
};

const list = byId("questions");

const nonBlank = (texts) => texts.map((text) => text.trim()).filter(Boolean);

export function setUp() {
  add();
  byId("add-question").addEventListener("click", () => add().focus());
  keep("questions", written, replace);
}

function add({ type = "choice", instructions = "", options = "" } = {}) {
  const kinds = Object.entries(TYPES).map(([value, { name }]) => element("option", { value }, name));
  const kind = element("select", { "aria-label": "Type" }, ...kinds);
  const wording = element("input", { class: "grow", "aria-label": "Typed question", required: "" });
  const box = element("textarea", { "aria-label": "Options, one a line" });
  const remove = () => {
    row.remove();
    byId("add-question").focus();
  };
  const split = () => {
    box.value = listInOneLine(box.value).join("\n");
    box.focus();
    adapt();
  };
  const advice = element("p", { class: "quiet grow" }, "This is one line, so it counts as a single answer.");
  const hint = element("div", { class: "row hint" }, advice, button("Put each on its own line", split));
  const top = element("div", { class: "row" }, kind, wording, button("Remove", remove, "Remove this question"));
  const row = element("li", {}, top, box, hint);
  const adapt = () => {
    const { example, lines } = TYPES[kind.value];
    wording.placeholder = example;
    const rows = Math.min(Math.max(box.value.split("\n").length, 2), 12);
    Object.assign(box, { hidden: !lines, required: Boolean(lines), placeholder: lines?.example ?? "", rows });
    hint.hidden = !lines || listInOneLine(box.value).length < 2;
  };
  [kind.value, wording.value, box.value] = [type, instructions, options];
  row.addEventListener("input", adapt);
  adapt();
  list.append(row);
  return kind;
}

/** The parts of a text such as "yes, no, maybe". The commas of "billing: charges, refunds" are a description's. */
function listInOneLine(text) {
  return /\n|: /.test(text.trim()) ? [] : nonBlank(text.split(/[,;|/]/));
}

export function replace(questions) {
  list.replaceChildren();
  questions.forEach((question) => add(question));
}

function fields(row) {
  const [type, instructions, options] = ["select", "input", "textarea"].map((tag) => row.querySelector(tag).value);
  return { type, instructions, options };
}

/** The questions that have anything typed in them, as `replace` takes them. */
export const written = () => [...list.children].map(fields).filter((one) => (one.instructions + one.options).trim());

/** Each question as the server takes it, with a `label` for messages and the `names` of its candidates as written. */
export function read() {
  if (!list.children.length) throw new Error("Add a question first.");
  return [...list.children].map((row, index) => {
    const { type, instructions, options: text } = fields(row);
    const label = `Question ${index + 1}, “${instructions.trim()}”,`;
    if (type === "noul") return { label, question: { type, instructions }, names: ["yes", "no"] };

    const lines = nonBlank(text.split("\n"));
    const options = lines.map((line) => line.split(/: (.*)/)).map(([name, meaning = null]) => [name.trim(), meaning]);
    const names = type === "score" ? lines : options.map(([name]) => name);
    const problem = problemWith(names, TYPES[type].lines);
    if (problem) {
      row.querySelector("textarea").focus();
      throw new Error(`${label} ${problem}.`);
    }
    const criteria = type === "score" ? lines : Object.fromEntries(options);
    return { label, question: { type, instructions, criteria }, names };
  });
}

function problemWith(names, { noun, most }) {
  if (names.length < 2) return `needs at least two ${noun}s. Put each on its own line`;
  if (names.length > most) return `has ${names.length} ${noun}s, but can have at most ${most}`;
  const twice = names.find((name, at) => names.indexOf(name) < at);
  return twice === undefined ? null : `has the ${noun} “${twice}” twice`;
}
