// Which entries of a folder are left out, as on the command line: hidden ones, and those that an ignore file names.

/** A later one's rules win. */
export const IGNORE_FILES = [".gitignore", ".ignore"];

const WILDCARDS = { "**/": "(?:.*/)?", "/**": "/.+", "*": "[^/]*", "?": "[^/]" };
const GLOB_PART = /(?<=^|\/)\*\*\/|\/\*\*$|\[[!^]?[^\]]+\]|\\?./g;

export class SkipRules {
  #rules = [];

  /** Takes the ignore file at `path`. Those of the folders above it must come first. */
  add(path, text) {
    const folder = path.slice(0, path.lastIndexOf("/") + 1);
    for (const line of text.split(/\r?\n/).map((line) => line.trimEnd())) {
      const [, negation, glob, slash] = line.match(/^(!?)(.*?)(\/?)$/s);
      if (!glob || line.startsWith("#")) continue;
      const anchored = glob.includes("/") ? glob.replace(/^\//, "") : `**/${glob}`;
      try {
        const pattern = new RegExp(`^${anchored.replace(GLOB_PART, toPattern)}$`);
        this.#rules.push({ folder, pattern, ignores: !negation, needsFolder: Boolean(slash) });
      } catch {
        // As in Git, a line such as "[z-a]" matches nothing.
      }
    }
  }

  skips(path, isFolder) {
    const matches = ({ folder, pattern, needsFolder }) =>
      path.startsWith(folder) && (isFolder || !needsFolder) && pattern.test(path.slice(folder.length));
    return /\/(\.|~\$)[^/]*$/.test(path) || Boolean(this.#rules.findLast(matches)?.ignores);
  }
}

function toPattern(part) {
  if (part.startsWith("[") && part.length > 1) return part.replace(/^\[!/, "[^");
  return WILDCARDS[part] ?? part.at(-1).replace(/\W/, "\\$&");
}
