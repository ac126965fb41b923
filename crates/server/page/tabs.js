// The tabs that switch between the conversation and typed questions.

import { byId } from "./dom.js";
import { keep } from "./keep.js";

const tabs = [...byId("tabs").children];
const [first] = tabs;
let selected = first;

export function setUp() {
  tabs.forEach((tab, index) => {
    tab.addEventListener("click", () => select(tab.id));
    tab.addEventListener("keydown", ({ key }) => {
      const step = { ArrowLeft: -1, ArrowRight: 1 }[key];
      if (!step) return;
      select(tabs.at((index + step) % tabs.length).id);
      selected.focus();
    });
  });
  select(first.id);
  keep("tab", () => (selected === first ? "" : selected.id), select);
}

export function select(id) {
  selected = tabs.find((tab) => tab.id === id) ?? first;
  for (const tab of tabs) {
    tab.setAttribute("aria-selected", tab === selected);
    tab.tabIndex = tab === selected ? 0 : -1;
    byId(tab.getAttribute("aria-controls")).hidden = tab !== selected;
  }
}
