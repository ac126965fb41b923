// Imports context files, one after another. Each has a line of its own, so that none hides the failure of another.

import { call } from "./api.js";
import { MAX_NAME_LENGTH } from "./context-row.js";
import * as contexts from "./contexts.js";
import { byId, element, tell } from "./dom.js";
import { onChoose, startsAsContext } from "./files.js";
import { unusedName } from "./format.js";
import { askBeforeLeaving } from "./keep.js";
import * as source from "./source.js";

/** Room for the number that tells two contexts of one name apart. */
const NUMBER_LENGTH = 8;

const lines = byId("imports");
let queue = Promise.resolve();
let unfinished = 0;

export function setUp() {
  onChoose(byId("import"), byId("context-chooser"), (files) => files.forEach(({ file }) => add(file)));
  askBeforeLeaving(() => unfinished > 0);
}

export function add(file) {
  if (unfinished++ === 0) lines.replaceChildren();
  const line = lines.appendChild(element("p"));
  tell(line, `${file.name} is waiting for its turn…`, "waiting");
  line.scrollIntoView({ block: "nearest" });
  queue = queue.then(async () => {
    tell(line, `Importing ${file.name}…`, "waiting");
    try {
      tell(line, `Imported ${file.name} as “${await send(file)}”.`);
    } catch (error) {
      tell(line, `${file.name} was not imported. ${error.message}`, "error");
    }
    unfinished--;
  });
}

async function send(file) {
  if (!file.size) throw new Error("It is empty.");
  if (!(await startsAsContext(file))) {
    throw new Error("It is not a context file. To ask about a document, add it under Documents.");
  }
  const stem = file.name.replace(/\.ctx$/i, "").replace(/\p{Cc}/gu, " ").trim() || "Imported";
  const name = unusedName([...stem].slice(0, MAX_NAME_LENGTH - NUMBER_LENGTH).join(""), contexts.hasName);
  const subjectBefore = source.name();
  const context = await call("POST", `v1/contexts/import?name=${encodeURIComponent(name)}`, { body: file });
  await contexts.reload();
  // An import can take long, and must not take over from what the user has turned to meanwhile.
  if (source.name() === subjectBefore) contexts.use(context);
  return name;
}
