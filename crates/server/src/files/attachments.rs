//! Replaces the files that a body has in base64 by their text, before any route reads it.
//!
//! Only their own bytes are replaced, so the rest of the body keeps every digit of its numbers.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use memchr::memmem;
use rekindle_documents::{Extracted, printable};
use serde_json::value::RawValue;
use serde_json::{Value, json};

use crate::body::JsonBody;
use crate::chat_service::ChatService;
use crate::error::{ApiError, Result};

/// A body without any of these has no file to convert.
const SIGNS: [&[u8]; 2] = [b"\"file_data\"", b"\"data\""];
/// A message's content, and within that a tool result's.
const MAX_DEPTH: usize = 2;
/// Each may take a converter's whole time.
const MAX_ATTACHMENTS: usize = 256;
const UNNAMED: &str = "attachment";

type Object<'a> = HashMap<String, &'a RawValue>;

#[derive(Clone, Copy)]
enum Kind {
    /// An entry of `files`.
    File,
    /// A content part, which becomes one of this type.
    Part(&'static str),
}

struct Attachment {
    kind: Kind,
    /// Of its JSON in the body.
    span: Range<usize>,
    field: String,
    name: Option<String>,
    encoding: Option<String>,
    /// Anthropic's note on a document.
    context: Option<String>,
    data: String,
}

pub async fn convert_attachments(chat: &Arc<ChatService>, body: JsonBody) -> Result<JsonBody> {
    if !SIGNS.iter().any(|sign| memmem::find(body.as_bytes(), sign).is_some()) {
        return Ok(body);
    }
    let _place = chat.service.queue.enter()?;
    let (attachments, body) = chat.offload(|_| Ok((find_all(&body)?, body))).await?;
    if attachments.is_empty() {
        return Ok(body);
    }
    let bodies = &chat.service.bodies;
    let (mut converted, mut copied) = (bodies.empty()?, 0);
    // One at a time, so that requests take turns, and the rest is dropped if the client leaves.
    for attachment in attachments {
        bodies.append_converted(&mut converted, &body.as_bytes()[copied..attachment.span.start])?;
        copied = attachment.span.end;
        let converting = chat.clone();
        let json = chat.converter.workers.run(move || attachment.to_json(&converting)).await?;
        bodies.append_converted(&mut converted, &json)?;
    }
    bodies.append_converted(&mut converted, &body.as_bytes()[copied..])?;
    drop(body);
    chat.offload(move |_| converted.check_shape().map(|()| converted)).await
}

/// In the order of the body. What has another shape than expected is left for the route to refuse.
fn find_all(body: &JsonBody) -> Result<Vec<Attachment>> {
    let mut found = Vec::new();
    for (field, json) in body.fields()?.filter(|(field, _)| ["files", "messages", "input"].contains(field)) {
        find_in(body.as_bytes(), json, field, 0, &mut found);
    }
    found.sort_by_key(|attachment| attachment.span.start);
    match found.get(MAX_ATTACHMENTS) {
        Some(extra) => Err(ApiError::invalid(
            &extra.field,
            format!("is beyond the {MAX_ATTACHMENTS} files that one request may have converted"),
        )),
        None => Ok(found),
    }
}

fn find_in(body: &[u8], list: &[u8], path: &str, depth: usize, found: &mut Vec<Attachment>) {
    for (index, item) in serde_json::from_slice::<Vec<&RawValue>>(list).unwrap_or_default().into_iter().enumerate() {
        let (object, field) = (object(Some(&item)), format!("{path}[{index}]"));
        let start = item.get().as_ptr().addr() - body.as_ptr().addr();
        let (encoding, context) = (text(&object, "encoding"), text(&object, "context"));
        if let Some((kind, name, data)) = file_in(&object, path == "files") {
            found.push(Attachment {
                kind,
                span: start..start + item.get().len(),
                field,
                name,
                encoding,
                context,
                data,
            });
        } else if depth < MAX_DEPTH {
            for (key, inner) in ["content", "output"].into_iter().filter_map(|key| Some((key, object.get(key)?))) {
                find_in(body, inner.get().as_bytes(), &format!("{field}.{key}"), depth + 1, found);
            }
        }
    }
}

/// The kind, the name and the base64 of a file, as Rekindle, chat completions, Responses and Messages each have it.
fn file_in(item: &Object, is_in_files: bool) -> Option<(Kind, Option<String>, String)> {
    if is_in_files {
        let is_only_data = text(item, "text").is_none() && item.get("pages").is_none_or(|pages| pages.get() == "null");
        return Some((Kind::File, text(item, "name"), text(item, "data").filter(|_| is_only_data)?));
    }
    match text(item, "type")?.as_str() {
        "file" => {
            let file = object(item.get("file"));
            Some((Kind::Part("text"), text(&file, "filename"), text(&file, "file_data")?))
        }
        "input_file" => Some((Kind::Part("input_text"), text(item, "filename"), text(item, "file_data")?)),
        "document" => {
            let source = object(item.get("source"));
            // The route refuses a block that asks for Anthropic's citations.
            let asks_for_citations = object(item.get("citations")).get("enabled").is_some_and(|on| on.get() == "true");
            let data = text(&source, "data").filter(|_| text(&source, "type").as_deref() == Some("base64"))?;
            (!asks_for_citations).then(|| (Kind::Part("text"), text(item, "title"), data))
        }
        _ => None,
    }
}

fn object<'a>(json: Option<&&'a RawValue>) -> Object<'a> {
    json.and_then(|json| serde_json::from_str(json.get()).ok()).unwrap_or_default()
}

fn text(object: &Object, key: &str) -> Option<String> {
    serde_json::from_str(object.get(key)?.get()).ok()
}

impl Attachment {
    fn to_json(&self, chat: &ChatService) -> Result<Vec<u8>> {
        // OpenAI's clients send a data URL.
        let encoded = self
            .data
            .strip_prefix("data:")
            .and_then(|url| url.split_once(";base64,"))
            .map_or(&*self.data, |(_, data)| data);
        let bytes = STANDARD.decode(encoded.replace(['\r', '\n'], ""));
        let bytes = bytes.map_err(|_| ApiError::invalid(&self.field, "must have the file's bytes in base64"))?;
        let extracted =
            chat.converter.extract(self.name.as_deref().unwrap_or(UNNAMED), self.encoding.as_deref(), &bytes);
        let Extracted { file, warning, .. } = extracted.map_err(|error| error.with_param(&self.field))?;
        let json: Value = match self.kind {
            Kind::File => json!(file),
            Kind::Part(kind) => {
                // The model is told of pages that it cannot see, so that it can say so.
                let lines = [
                    self.name.as_deref().map(|name| format!("--- File: {} ---", printable(name))),
                    self.context.clone(),
                    warning.map(|warning| format!("(This file {warning}.)")),
                    Some(format!("{}\n", file.text().trim())),
                ];
                json!({"type": kind, "text": Vec::from_iter(lines.into_iter().flatten()).join("\n\n")})
            }
        };
        Ok(json.to_string().into_bytes())
    }
}
