// Keeps the user's work over a reload. It is private, so it goes to sessionStorage, which ends with the tab.

const PREFIX = "rekindle.work.";

const parts = [];
const unfinishedChecks = [];

/**
 * Gives `restore` what was kept under `name`, if anything, and keeps what `read` returns whenever the page may go away.
 * The storage holds only a few megabytes, so parts that are `bulky` get what the others leave.
 */
export function keep(name, read, restore, { bulky = false } = {}) {
  parts.push({ item: PREFIX + name, read, bulky });
  try {
    const value = JSON.parse(sessionStorage.getItem(PREFIX + name));
    if (value !== null) restore(value);
  } catch {
    // The storage is turned off, or an older page wrote another shape. Neither may keep this page from starting.
  }
}

/** Has the browser ask before the page is left while `isUnfinished` returns true. */
export function askBeforeLeaving(isUnfinished) {
  unfinishedChecks.push(isUnfinished);
}

function succeeds(action) {
  try {
    action();
    return true;
  } catch {
    return false;
  }
}

/** Returns whether everything was kept. */
function save() {
  for (const { item } of parts) succeeds(() => sessionStorage.removeItem(item));
  const write = ({ item, read }) => {
    const value = read();
    const isEmpty = !value || value.length === 0;
    return isEmpty || succeeds(() => sessionStorage.setItem(item, JSON.stringify(value)));
  };
  return parts.toSorted((a, b) => a.bulky - b.bulky).map(write).every(Boolean);
}

window.addEventListener("beforeunload", (event) => {
  if (!save() || unfinishedChecks.some((isUnfinished) => isUnfinished())) event.preventDefault();
});
// A phone discards a hidden tab without a further event.
document.addEventListener("visibilitychange", () => {
  if (document.hidden) save();
});
