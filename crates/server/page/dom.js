// Builds and updates elements. A string always becomes text here, never markup.

export const byId = (id) => document.getElementById(id);

export function element(tag, attributes = {}, ...children) {
  const node = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

/** Appends a list of any length. As arguments, a long one would overflow the stack. */
export function filled(node, children) {
  for (const child of children) if (child !== "") node.append(child);
  return node;
}

export function button(text, onClick, label = text) {
  const node = element("button", { type: "button", "aria-label": label }, text);
  node.addEventListener("click", () => onClick(node));
  return node;
}

/** A double click submits once, also if the first click's work has already ended. */
export function onSubmit(form, handle) {
  form.addEventListener("click", (event) => {
    if (event.detail > 1 && event.target.type === "submit") event.preventDefault();
  });
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    handle();
  });
}

/** Leaves equal text alone, so that a selection in it survives and a screen reader does not repeat it. */
export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

/** `kind` is "waiting", "error" or nothing. */
export function tell(note, text = "", kind = "") {
  note.className = `note ${kind}`;
  setText(note, text);
}

/**
 * Runs `work`, and shows in `note` that it is under way, and then the text that it returns or its error. Meanwhile
 * `control` does nothing, but keeps the keyboard's focus, which a disabled one would lose.
 */
export async function perform(control, note, waiting, work) {
  if (control.hasAttribute("aria-disabled")) return;
  control.setAttribute("aria-disabled", "true");
  tell(note, waiting, "waiting");
  try {
    tell(note, await work());
  } catch (error) {
    tell(note, error.message, "error");
  } finally {
    control.removeAttribute("aria-disabled");
  }
}

/** Makes a part of a bar as long as `share`, from 0 to 1. */
export function stretch(part, share) {
  part.style.width = `${100 * share}%`;
  part.classList.toggle("some", share > 0);
  return part;
}

export function meter(label, share = 0) {
  const range = { "aria-valuemin": 0, "aria-valuemax": 100 };
  const bar = element("div", { class: "bar", role: "meter", "aria-label": label, ...range }, element("span"));
  return setMeter(bar, share);
}

export function setMeter(bar, share) {
  bar.setAttribute("aria-valuenow", 100 * share);
  stretch(bar.firstChild, share);
  return bar;
}
