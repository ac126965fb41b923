// Numbers, names and messages as people read them.

const number = (value, digits) => value.toLocaleString("en", { maximumFractionDigits: digits });

export const count = (value) => number(value, 0);
export const counted = (value, noun) => `${count(value)} ${noun}${value === 1 ? "" : "s"}`;
export const percent = (share) => `${(100 * share).toFixed(1)}%`;
export const duration = (ms) => (ms < 1000 ? `${count(ms)} ms` : `${number(ms / 1000, 1)} s`);

/** A first word that is not a plain one, such as a file's name, keeps its case. */
export function sentence(text) {
  return `${text.replace(/^[a-z](?=[a-z']*[ ,:])/, (letter) => letter.toUpperCase())}${/[.?!]$/.test(text) ? "" : "."}`;
}

/** `name`, with a number after it if it `isTaken`. */
export function unusedName(name, isTaken) {
  let candidate = name;
  for (let copy = 2; isTaken(candidate); copy++) candidate = `${name} (${copy})`;
  return candidate;
}

export function bytes(value) {
  const power = Math.min(4, Math.floor(Math.log2(Math.max(value, 1)) / 10));
  return `${number(value / 1024 ** power, 1)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}
