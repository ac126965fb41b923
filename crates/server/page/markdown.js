// The Markdown that models write, as DOM nodes. Raw HTML stays text, and nothing in the result loads anything.
//
// A line is read once for each quote or list around it, and those are limited, so the time is linear in the text. A
// block that has not ended, as in a reply that is still streaming, runs to the end of the text.

import { element, filled } from "./dom.js";
import { inline } from "./inline.js";

/** Deeper quotes and lists, and wider tables, stay text. */
const MAX_DEPTH = 8;
const MAX_COLUMNS = 64;
/** A reply's headings stand under the page's own two levels. */
const HEADINGS = ["h3", "h4", "h5", "h6", "h6", "h6"];

const FENCE = /^( *)(`{3,}(?=[^`]*$)|~{3,})/;
const HEADING = /^ {0,3}(#{1,6}) /;
const QUOTE = /^ {0,3}> ?/;
/** A longer number at the start of a line is more likely a year. */
const ITEM = /^( *)(?:[-*+]|(\d{1,3})[.)]) +/;

const isBlank = (line) => !line.trim();
const indentation = (line) => line.search(/[^ ]|$/);
const outdent = (line, most) => line.slice(Math.min(indentation(line), most));
const isRule = (line) => /^(?:-{3,}|\*{3,}|_{3,})$/.test(line.replaceAll(" ", ""));
const withText = (tag, text) => filled(element(tag), inline(text.trim()));
const codeBlock = (lines) => element("pre", {}, element("code", {}, lines.join("\n")));

/** The block elements that `text` stands for. */
export function markdown(text) {
  return blocks(text.split(/\r\n?|\n/), 0);
}

function blocks(lines, depth) {
  const nodes = [];
  for (let at = 0; at < lines.length; ) {
    if (isBlank(lines[at])) {
      at++;
      continue;
    }
    const isIndentedCode = depth === 0 && indentation(lines[at]) >= 4;
    const read = readerAt(lines, at, depth) ?? (isIndentedCode ? indentedCode : paragraph);
    const { node, end } = read(lines, at, depth);
    nodes.push(node);
    at = end;
  }
  return nodes;
}

/** The reader of the block that starts at this line, unless it is plain text. Each gives a `node` and its `end`. */
function readerAt(lines, at, depth) {
  const line = lines[at];
  if (FENCE.test(line)) return fencedCode;
  if (HEADING.test(line)) return heading;
  if (isRule(line)) return () => ({ node: element("hr"), end: at + 1 });
  if (depth < MAX_DEPTH && QUOTE.test(line)) return quote;
  if (depth < MAX_DEPTH && ITEM.test(line)) return list;
  if (line.includes("|") && isTableRule(lines[at + 1] ?? "")) return table;
  return null;
}

/** The first line from `start` on that does not `belong`. */
function endOf(lines, start, belongs) {
  let end = start;
  while (end < lines.length && belongs(lines[end], end)) end++;
  return end;
}

function paragraph(lines, start, depth) {
  const end = endOf(lines, start + 1, (line, at) => !isBlank(line) && !readerAt(lines, at, depth));
  const text = lines.slice(start, end).map((line) => line.trim()).join("\n");
  const underlined = /^([^\n]*)\n={3,}$/.exec(text);
  return { node: underlined ? withText(HEADINGS[0], underlined[1]) : withText("p", text), end };
}

function heading(lines, start) {
  const [mark, level] = HEADING.exec(lines[start]);
  const text = lines[start].slice(mark.length).trimEnd().replace(/ #{1,6}$/, "");
  return { node: withText(HEADINGS[level.length - 1], text), end: start + 1 };
}

function fencedCode(lines, start) {
  const [, margin, fence] = FENCE.exec(lines[start]);
  const closes = (line) => line.startsWith(fence) && !line.replaceAll(fence[0], "");
  const end = endOf(lines, start + 1, (line) => !closes(line.trim()));
  return { node: codeBlock(lines.slice(start + 1, end).map((line) => outdent(line, margin.length))), end: end + 1 };
}

function indentedCode(lines, start) {
  const end = endOf(lines, start + 1, (line) => isBlank(line) || indentation(line) >= 4);
  const code = lines.slice(start, end).map((line) => line.slice(4));
  return { node: codeBlock(code.slice(0, code.findLastIndex((line) => !isBlank(line)) + 1)), end };
}

function quote(lines, start, depth) {
  const end = endOf(lines, start, (line) => QUOTE.test(line));
  const inner = lines.slice(start, end).map((line) => line.replace(QUOTE, ""));
  return { node: filled(element("blockquote"), blocks(inner, depth + 1)), end };
}

/** Models indent by two, three or four spaces under any marker, so two are enough to be inside an item. */
function list(lines, start, depth) {
  const firstNumber = ITEM.exec(lines[start])[2];
  const node = firstNumber ? element("ol", { start: Number(firstNumber) }) : element("ul");
  let at = start;
  while (at < lines.length && !isRule(lines[at])) {
    const [marker, margin, number] = ITEM.exec(lines[at]) ?? [];
    if (!marker || Boolean(number) !== Boolean(firstNumber)) break;
    const isInside = (line) => isBlank(line) || line[0] === "\t" || indentation(line) >= margin.length + 2;
    const end = endOf(lines, at + 1, isInside);
    const unindented = (line) => (line[0] === "\t" ? line.slice(1) : outdent(line, marker.length));
    const inner = lines.slice(at + 1, end).map(unindented);
    node.append(filled(element("li"), blocks([lines[at].slice(marker.length), ...inner], depth + 1)));
    at = end;
  }
  return { node, end: at };
}

function cells(line) {
  const parts = line.trim().split(/(?<!\\)\|/);
  if (parts[0] === "") parts.shift();
  if (parts.at(-1) === "") parts.pop();
  return parts.map((cell) => cell.trim().replaceAll("\\|", "|"));
}

function isTableRule(line) {
  const rules = line.includes("|") ? cells(line) : [];
  return rules.length > 0 && rules.length <= MAX_COLUMNS && rules.every((rule) => /^:?-+:?$/.test(rule));
}

function table(lines, start) {
  const end = endOf(lines, start + 2, (line) => line.includes("|"));
  const alignment = (rule) => (!rule.endsWith(":") ? "" : rule.startsWith(":") ? "center" : "right");
  const alignments = cells(lines[start + 1]).map(alignment);
  const row = (tag, line) => {
    const texts = cells(line);
    if (texts.length > MAX_COLUMNS) texts.push(texts.splice(MAX_COLUMNS - 1).join(" | "));
    const nodes = texts.map((text) => withText(tag, text));
    nodes.forEach((node, column) => (node.style.textAlign = alignments[column] ?? ""));
    return element("tr", {}, ...nodes);
  };
  const head = element("thead", {}, row("th", lines[start]));
  const body = filled(element("tbody"), lines.slice(start + 2, end).map((line) => row("td", line)));
  return { node: element("div", { class: "table" }, element("table", {}, head, body)), end };
}
