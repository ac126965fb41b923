// How full each tier of the cache is.

import { call } from "./api.js";
import { byId, element, meter, perform, setMeter, setText } from "./dom.js";
import { bytes, counted } from "./format.js";

const TIERS = ["device", "host", "disk", "remote"];

const rows = new Map();
let hasLowerTier = false;

export function setUp() {
  for (const tier of TIERS) {
    const [fill, reuse] = [element("span", { class: "quiet" }), element("p", { class: "quiet" })];
    const bar = meter(`${tier} tier`);
    const title = element("div", { class: "row spread" }, element("h3", { class: "dot" }, tier), fill);
    byId("tiers").append(element("li", { "data-tier": tier }, title, bar, reuse));
    rows.set(tier, { fill, bar, reuse });
  }
  byId("reset").addEventListener("click", () => perform(byId("reset"), byId("cache-note"), "Emptying…", reset));
}

export function show(tiers) {
  hasLowerTier = tiers.some(({ tier }) => tier !== "device");
  for (const [name, { fill, bar, reuse }] of rows) {
    const tier = tiers.find(({ tier }) => tier === name);
    bar.hidden = !tier?.max_bytes;
    reuse.hidden = !tier;
    if (!tier) {
      setText(fill, `off; --cache-${name} turns it on`);
      continue;
    }
    setText(fill, bar.hidden ? "on, with its own budget" : `${bytes(tier.bytes)} of ${bytes(tier.max_bytes)}`);
    setText(reuse, `${counted(tier.cached_tokens, "token")} reused`);
    setMeter(bar, bar.hidden ? 0 : Math.min(1, tier.bytes / tier.max_bytes));
  }
}

async function reset() {
  const { success } = await call("POST", "reset_prefix_cache");
  if (!success) throw new Error("Requests are running. Try again when they have ended.");
  if (hasLowerTier) return "Emptied. Ask again to see a lower tier step in.";
  return "Emptied. No lower tier is on, so the next question reads its documents again.";
}
