// Calls the server that sent this page. Paths are relative, so that it also works under a proxy's prefix.

import { sentence } from "./format.js";

class ApiError extends Error {
  /** `status` is 0 if no answer came. */
  constructor(message, status = 0) {
    super(message);
    this.status = status;
  }
}

/** A value in the browser's storage. If that is turned off or full, the value lasts only as long as the page. */
export function memory(storage, name) {
  let unsaved = null;
  return {
    get() {
      try {
        return unsaved ?? JSON.parse(window[storage].getItem(name));
      } catch {
        return null;
      }
    },
    set(value) {
      try {
        window[storage].setItem(name, JSON.stringify(value));
        unsaved = null;
      } catch {
        unsaved = value;
      }
    },
  };
}

export const key = memory("sessionStorage", "rekindle.key");

/** `body` is a file, or anything else as JSON. */
export async function request(method, path, { body, signal } = {}) {
  const headers = key.get() ? { authorization: `Bearer ${key.get()}` } : {};
  const sent = body instanceof Blob ? body : JSON.stringify(body);
  const response = await fetch(path, { method, headers, body: sent, signal, cache: "no-store" }).catch(() => {
    throw new ApiError("The server does not answer. Is it still running?");
  });
  if (response.ok) return response;
  const answer = await response.json().catch(() => null);
  throw new ApiError(sentence(answer?.error?.message ?? `the server answered ${response.status}`), response.status);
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
    if (done) throw new ApiError("The connection broke before the reply had ended.");
    const lines = (pending + value).split("\n");
    pending = lines.pop();
    for (const data of lines.filter((line) => line.startsWith("data: ")).map((line) => line.slice(6))) {
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new ApiError(sentence(chunk.error.message));
      yield chunk;
    }
  }
}
