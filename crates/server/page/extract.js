// Turns a file into text.

import { call } from "./api.js";

/** As the server's default for a request's body. */
const MAX_PLAIN_BYTES = 16 << 20;

/** Gives `{text}` or `{pages}`, and maybe a `warning`. `encoding` is that of a plain text which is not Unicode. */
export async function extract({ name, file, encoding }, signal) {
  const path = `v1/extract?name=${encodeURIComponent(name)}${encoding ? `&encoding=${encoding}` : ""}`;
  try {
    return await call("POST", path, { body: file, signal });
  } catch (error) {
    // A decision encoder's server has no such route.
    if (error.code !== "unknown_url") throw error;
    return { text: await plainText(file, encoding) };
  }
}

async function plainText(file, encoding = "utf-8") {
  if (file.size > MAX_PLAIN_BYTES) throw new Error("It is too large. Split it.");
  const bytes = new Uint8Array(await file.arrayBuffer());
  const label = { "255,254": "utf-16le", "254,255": "utf-16be" }[bytes.slice(0, 2)] ?? encoding;
  const text = new TextDecoder(label).decode(bytes);
  if (text.includes("\0") || /^(%PDF-|\{\\rtf)/.test(text)) {
    throw new Error("This server reads only plain text. Export the file as that.");
  }
  try {
    new TextDecoder(label, { fatal: true }).decode(bytes);
  } catch {
    throw new Error(`It is not ${label.toUpperCase()} text. Save it in UTF-8, or name its encoding.`);
  }
  if (!text.trim()) throw new Error("It is empty.");
  return text.replace(/\r\n?/g, "\n").trim();
}
