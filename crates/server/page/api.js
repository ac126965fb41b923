// Calls the server that sent this page. Paths are relative, so that it also works under a proxy's prefix.

import { sentence } from "./format.js";

const KEY_ITEM = "rekindle.key";

class ApiError extends Error {
  /** `status` is 0 if no answer came. `original` is the message before it was made a sentence. */
  constructor({ message, code }, status = 0) {
    super(sentence(message));
    Object.assign(this, { original: message, code, status });
  }
}

/** The API key. If the browser's storage is turned off or full, it lasts only as long as the page. */
export const key = {
  unsaved: null,
  get() {
    try {
      return this.unsaved ?? JSON.parse(sessionStorage.getItem(KEY_ITEM));
    } catch {
      return null;
    }
  },
  set(value) {
    this.unsaved = value;
    try {
      sessionStorage.setItem(KEY_ITEM, JSON.stringify(value));
    } catch {
      // The user is asked again after a reload.
    }
  },
};

/** `body` is a file, or anything else as JSON. */
export async function request(method, path, { body, signal } = {}) {
  const headers = key.get() ? { authorization: `Bearer ${key.get()}` } : {};
  const sent = body instanceof Blob ? body : JSON.stringify(body);
  const response = await fetch(path, { method, headers, body: sent, signal, cache: "no-store" }).catch(async () => {
    // A browser fails in the same way when it cannot read the file that it is to send.
    const isUnreadable = body instanceof Blob && (await body.slice(0, 1).arrayBuffer().then(() => false, () => true));
    if (isUnreadable) throw new Error("It cannot be opened. It may have been moved or changed since it was chosen.");
    throw new ApiError({ message: "The server does not answer. Is it still running?" });
  });
  if (response.ok) return response;
  const { error } = (await response.json().catch(() => null)) ?? {};
  throw new ApiError(error?.message ? error : { message: `the server answered ${response.status}` }, response.status);
}

export async function call(method, path, options) {
  return (await request(method, path, options)).json();
}

/** Yields the chunks of a streamed reply. */
export async function* stream(path, options) {
  const reader = (await request("POST", path, options)).body.pipeThrough(new TextDecoderStream()).getReader();
  let pending = "";
  for (;;) {
    const { done, value } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new ApiError({ message: "The connection broke before the reply had ended." });
    const lines = (pending + value).split("\n");
    pending = lines.pop();
    for (const data of lines.filter((line) => line.startsWith("data: ")).map((line) => line.slice(6))) {
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new ApiError(chunk.error);
      yield chunk;
    }
  }
}
