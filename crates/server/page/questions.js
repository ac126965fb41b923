// The editor of typed questions.

import { button, byId, element } from "./dom.js";

const TYPES = {
  choice: { name: "Choice", example: "What is it about?", options: "One a line, as in\nbilling: charges and refunds" },
  noul: { name: "Yes or no", example: "Does it ask for money back?" },
  score: { name: "Scale", example: "How urgent is it?", options: "One level a line, lowest first" },
};

const list = byId("questions");

export function add({ type = "choice", instructions = "", options = [] } = {}) {
  const kinds = Object.entries(TYPES).map(([value, { name }]) => element("option", { value }, name));
  const kind = element("select", { "aria-label": "Type" }, ...kinds);
  const wording = element("input", { class: "grow", "aria-label": "Typed question", required: "" });
  const lines = element("textarea", { rows: Math.max(options.length, 2), "aria-label": "Options, one a line" });
  const remove = () => {
    row.remove();
    byId("add-question").focus();
  };
  const top = element("div", { class: "row" }, kind, wording, button("Remove", remove, "Remove this question"));
  const row = element("li", {}, top, lines);
  const adapt = () => {
    const { example, options } = TYPES[kind.value];
    wording.placeholder = example;
    Object.assign(lines, { hidden: !options, required: Boolean(options), placeholder: options ?? "" });
  };
  [kind.value, wording.value, lines.value] = [type, instructions, options.join("\n")];
  kind.addEventListener("change", adapt);
  adapt();
  list.append(row);
  return kind;
}

export function replace(questions) {
  list.replaceChildren();
  questions.forEach((question) => add(question));
}

/** Each question as the server takes it, with the `names` of its candidates in the order written. */
export function read() {
  if (!list.children.length) throw new Error("Add a question first.");
  return [...list.children].map((row, index) => {
    const [type, instructions, text] = ["select", "input", "textarea"].map((tag) => row.querySelector(tag).value);
    const lines = text.split("\n").map((line) => line.trim()).filter(Boolean);
    if (type === "noul") return { question: { type, instructions }, names: ["yes", "no"] };
    if (type === "score") return { question: { type, instructions, criteria: lines }, names: lines };
    const options = lines.map((line) => line.split(/\s*:\s+(.*)/)).map(([name, meaning = null]) => [name, meaning]);
    const names = options.map(([name]) => name);
    const twice = names.find((name, at) => names.indexOf(name) < at);
    if (twice !== undefined) throw new Error(`Question ${index + 1} has the option “${twice}” twice.`);
    return { question: { type, instructions, criteria: Object.fromEntries(options) }, names };
  });
}
