// One stored context in the list, with the controls that choose, rename, download and delete it.

import { call, request } from "./api.js";
import { button, byId, element, onSubmit, perform, setText } from "./dom.js";
import { save } from "./files.js";
import { bytes, counted } from "./format.js";
import * as source from "./source.js";

export const MAX_NAME_LENGTH = 200;

const note = byId("contexts-note");
const date = (seconds) => new Date(1000 * seconds).toLocaleString();

export const displayName = ({ name, created }) => name ?? `Stored ${date(created)}`;

export class ContextRow {
  #title = element("h3");
  #nameBox = element("input", { class: "grow", maxlength: MAX_NAME_LENGTH, autocomplete: "off" });
  #saveName = element("button", {}, "Save");
  #renaming = element("form", { class: "row", hidden: "" }, this.#nameBox, this.#saveName);
  #actions = {
    Use: button("Use", () => (this.#isChosen ? source.choose(null) : this.#list.use(this.#context))),
    Rename: button("Rename", () => this.#showRenaming(true)),
    Download: button("Download", (control) => perform(control, note, "Downloading…", () => this.#download())),
    Delete: button("Delete", (control) => perform(control, note, "Deleting…", () => this.#delete())),
  };
  #context;
  #list;

  /** `list` has the functions `use`, `reload` and `hasName` of the list of contexts. */
  constructor(context, list) {
    this.#list = list;
    this.#renaming.append(button("Cancel", () => this.#showRenaming(false)));
    this.#renaming.addEventListener("keydown", ({ key }) => key === "Escape" && this.#showRenaming(false));
    onSubmit(this.#renaming, () => perform(this.#saveName, note, "Renaming…", () => this.#rename()));
    this.node = element(
      "li",
      {},
      this.#title,
      this.#renaming,
      element("p", { class: "quiet" }, summary(context)),
      element("code", { class: "quiet" }, context.id),
      element("div", { class: "row actions" }, ...Object.values(this.#actions)),
    );
  }

  show(context) {
    this.#context = context;
    setText(this.#title, this.#name);
    this.#nameBox.setAttribute("aria-label", `New name for ${this.#name}`);
    for (const [verb, control] of Object.entries(this.#actions)) {
      control.setAttribute("aria-label", `${verb} ${this.#name}`);
    }
    this.#actions.Use.setAttribute("aria-pressed", this.#isChosen);
  }

  get #name() {
    return displayName(this.#context);
  }

  get #path() {
    return `v1/contexts/${this.#context.id}`;
  }

  get #isChosen() {
    return source.chosen()?.id === this.#context.id;
  }

  #showRenaming(isOpen) {
    if (this.#renaming.hidden) this.#nameBox.value = this.#context.name ?? "";
    this.#renaming.hidden = !isOpen;
    this.#title.hidden = isOpen;
    (isOpen ? this.#nameBox : this.#actions.Rename).focus();
    if (isOpen) this.#nameBox.select();
  }

  async #rename() {
    const name = this.#nameBox.value.trim() || null;
    if (name && name !== this.#context.name && this.#list.hasName(name)) {
      throw new Error(`There is already a context “${name}”. Choose another name.`);
    }
    this.show(await call("PATCH", this.#path, { body: { name } }));
    this.#showRenaming(false);
    await this.#list.reload();
    return `Renamed to “${this.#name}”.`;
  }

  async #download() {
    save(await (await request("GET", `${this.#path}/file`)).blob(), `${this.#name.replace(/\.[a-z]{1,4}$/, "")}.ctx`);
    return `Downloaded “${this.#name}”.`;
  }

  async #delete() {
    if (!confirm(`Delete “${this.#name}”? Requests that name it will fail.`)) return "";
    await call("DELETE", this.#path);
    if (this.#isChosen) source.choose(null);
    byId("import").focus();
    await this.#list.reload();
    return `Deleted “${this.#name}”.`;
  }
}

function summary({ tokens, bytes: size, method, keep, bits, served_from: servedFrom, expires_at: expires }) {
  const parts = [
    tokens && counted(tokens, "token"),
    bytes(size),
    servedFrom === "sections" ? "searched by section" : method === "kv" ? "KV" : method,
    keep && `${Math.round(100 * keep)}% kept`,
    bits && `${bits} bits`,
    method === "kv" && servedFrom === "text" && "for other weights, so its text is read",
    !servedFrom && "for other weights, and without its text",
    expires && `until ${date(expires)}`,
  ];
  return parts.filter(Boolean).join(" · ");
}
