// The Markdown inside a paragraph: emphasis, code and links. Whatever is not closed, or not understood, stays text.
//
// One pass reads the text. An opening mark is added as text, and is wrapped up with all that follows it once its
// closing mark comes, so no part of the text is searched again for each mark.

import { element, filled } from "./dom.js";

/** Further opening marks stay text. This bounds both the search for an opener and the depth of the nodes. */
const MAX_OPENERS = 16;
const PROTOCOLS = ["http:", "https:", "mailto:"];

const MARK = /\\[!-/:-@[-`{-~]|`+|\*+|_+|~+|!?\[|\]|<(?:https?:\/\/|mailto:)[^\s<>]+>|https?:\/\/[^\s<>`"[\]]+/g;
/** `(address "title")`, where the address may hold brackets one level deep, as Wikipedia's do. */
const DESTINATION = /\(((?:[^\s()]|\([^\s()]*\))+)(?: "[^"\n]*")?\)/y;

const isSpace = (character = " ") => /\s/.test(character);
const isWord = (character = " ") => /[\p{L}\p{N}]/u.test(character);
const isAsciiWord = (character = " ") => /[a-z\d]/i.test(character);

/** The nodes and strings that `text` stands for. */
export const inline = (text) => new Reader(text).read();

/** An empty link, or null if `address` is not one that is safe to follow. */
function link(address) {
  const url = URL.canParse(address) && new URL(address);
  if (!url || !PROTOCOLS.includes(url.protocol)) return null;
  return element("a", { href: url.href, title: url.href, target: "_blank", rel: "noopener noreferrer" });
}

class Reader {
  at = 0;
  nodes = [];
  /** Marks that wait for their closers. `nodes[index]` is what is left of the mark's own text. */
  openers = [];
  /** For each length, where the runs of so many backticks start, the first one last. */
  backticks = new Map();

  constructor(text) {
    this.text = text;
    for (const { 0: run, index } of [...text.matchAll(/`+/g)].reverse()) {
      if (!this.backticks.has(run.length)) this.backticks.set(run.length, []);
      this.backticks.get(run.length).push(index);
    }
  }

  read() {
    for (;;) {
      MARK.lastIndex = this.at;
      const found = MARK.exec(this.text);
      this.nodes.push(this.text.slice(this.at, found?.index));
      if (!found) return this.nodes;
      const [mark] = found;
      this.at = found.index + mark.length;
      if (mark[0] === "\\") this.nodes.push(mark[1]);
      else if (mark[0] === "`") this.code(mark);
      else if ("*_~".includes(mark[0])) this.emphasis(mark);
      else if (mark === "[" || mark === "![") this.open("[", mark);
      else if (mark === "]") this.closeBracket();
      else this.address(mark);
    }
  }

  open(kind, mark) {
    if (this.openers.length < MAX_OPENERS) this.openers.push({ kind, index: this.nodes.length });
    this.nodes.push(mark);
  }

  /** Moves all that follows the opener into `node`. Openers in between can no longer be closed. */
  wrap(opener, node) {
    this.openers.length = this.openers.indexOf(opener) + 1;
    const content = this.nodes.splice(opener.index + 1);
    this.nodes.push(filled(node, content));
  }

  latest(kind) {
    return this.openers.findLast((opener) => opener.kind === kind);
  }

  code(run) {
    const starts = this.backticks.get(run.length) ?? [];
    while (starts.at(-1) < this.at) starts.pop();
    if (!starts.length) return void this.nodes.push(run);
    const code = this.text.slice(this.at, starts.at(-1));
    const isPadded = code.startsWith(" ") && code.endsWith(" ") && code.trim();
    this.nodes.push(element("code", {}, isPadded ? code.slice(1, -1) : code));
    this.at = starts.at(-1) + run.length;
  }

  emphasis(run) {
    const [kind, before, after] = [run[0], this.text[this.at - run.length - 1], this.text[this.at]];
    // The marks in snake_case, 2*3*4 and ~5 are meant as they stand.
    const isProduct = run === "*" && isAsciiWord(before) && isAsciiWord(after);
    if (run.length > 3 || isProduct || (kind === "~" && run.length !== 2)) return void this.nodes.push(run);
    const canOpen = !isSpace(after) && !(kind === "_" && isWord(before));
    const canClose = !isSpace(before) && !(kind === "_" && isWord(after));
    const startsWord = !isWord(before) && isWord(after);

    let left = run.length;
    for (let opener; canClose && left && (opener = this.latest(kind)); ) {
      const opened = this.nodes[opener.index].length;
      if (startsWord && opened !== left) break;
      const used = Math.min(left, opened, 2);
      this.wrap(opener, element(kind === "~" ? "del" : used === 2 ? "strong" : "em"));
      this.nodes[opener.index] = kind.repeat(opened - used);
      if (opened === used) this.openers.pop();
      left -= used;
    }
    if (left && canOpen) this.open(kind, kind.repeat(left));
    else this.nodes.push(kind.repeat(left));
  }

  /** An image becomes a link too, so that nothing is loaded unless the user asks for it. */
  closeBracket() {
    const opener = this.latest("[");
    DESTINATION.lastIndex = this.at;
    const destination = opener && DESTINATION.exec(this.text);
    const anchor = destination && link(destination[1]);
    if (!anchor) {
      this.openers = this.openers.filter((other) => other !== opener);
      return void this.nodes.push("]");
    }
    this.at += destination[0].length;
    this.wrap(opener, anchor);
    this.nodes[opener.index] = "";
    if (!anchor.textContent) anchor.append(destination[1]);
    // A link cannot be inside another.
    this.openers = this.openers.filter(({ kind }) => kind !== "[");
  }

  /** An address that stands by itself, or in angle brackets. */
  address(mark) {
    let address = mark.slice(1, -1);
    if (mark[0] !== "<") {
      const punctuation = `.,;:!?'*_~${mark.includes("(") ? "" : ")"}`;
      let end = mark.length;
      while (punctuation.includes(mark[end - 1])) end--;
      address = mark.slice(0, end);
      this.at -= mark.length - end;
    }
    const anchor = !this.latest("[") && link(address);
    this.nodes.push(anchor ? filled(anchor, [address]) : address);
  }
}
