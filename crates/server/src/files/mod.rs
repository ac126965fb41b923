//! Files that a request brings. Their bytes or their text are always in the request: no name is ever opened as a path.

mod attachments;

use std::path::PathBuf;
use std::sync::Arc;

pub use attachments::convert_attachments;
use axum::http::StatusCode;
use encoding_rs::{Encoding, UTF_8};
use rekindle_documents::{Collection, Extracted, Extractor, Reading, TextFile, Unreadable, printable};
use rekindle_handoff::{Context, ContextFile};
use serde::Deserialize;

use crate::body::JsonBody;
use crate::chat_service::ChatService;
use crate::error::{ApiError, Result};
use crate::workers::Workers;

/// Each may take all of a converter's memory.
const MAX_CONVERTING: usize = 2;

/// A request's `files` and `read`.
#[derive(Clone, PartialEq)]
pub struct Files {
    pub collection: Arc<Collection>,
    pub reading: Reading,
}

impl Files {
    /// `None` for a request without files. Any `data` in them has become text by now.
    pub fn read(body: &JsonBody) -> Result<Option<Self>> {
        #[derive(Deserialize)]
        struct Fields {
            files: Option<Vec<TextFile>>,
        }
        #[derive(Deserialize)]
        struct Options {
            read: Option<Reading>,
        }
        let Some(files) = body.parse::<Fields>()?.files.filter(|files| !files.is_empty()) else { return Ok(None) };
        let reading = body.parse::<Options>()?.read.unwrap_or_default();
        Ok(Some(Self { collection: Arc::new(Collection::new(files)), reading }))
    }

    pub fn context(&self, chat: &ChatService) -> Result<Context> {
        let context = Context::of_files(&chat.contexts.agent, self.collection.clone(), self.reading);
        context.map_err(|error| ApiError::from(error).with_param("files"))
    }
}

/// The body must have been parsed before, so that this takes no time.
pub fn has_files(body: &JsonBody) -> bool {
    body.fields().is_ok_and(|mut fields| fields.any(|(name, json)| name == "files" && json.contains(&b'{')))
}

/// Turns files into text, on threads of its own, so that a slow file holds up no other kind of request.
pub struct Converter {
    program: Option<PathBuf>,
    pub workers: Workers,
}

impl Converter {
    pub fn new(program: Option<PathBuf>) -> Self {
        Self { program, workers: Workers::new(MAX_CONVERTING) }
    }

    /// Call this on one of the `workers`. No text is cached, since nothing would erase it with a context.
    pub fn extract(&self, name: &str, encoding: Option<&str>, bytes: &[u8]) -> Result<Extracted> {
        let unknown = || ApiError::invalid("encoding", "must be a label of the WHATWG standard, such as windows-1252");
        let by_label = |label: &str| Encoding::for_label_no_replacement(label.as_bytes()).ok_or_else(unknown);
        let extractor =
            Extractor { encoding: encoding.map_or(Ok(UTF_8), by_label)?, worker: self.program.clone(), cache: None };
        let refuse = |cause: &str| {
            ApiError::new(StatusCode::BAD_REQUEST, "unreadable_file", format!("{} {cause}", printable(name)))
        };
        if ContextFile::starts_like_one(bytes) {
            return Err(refuse("is a context file, not a document; import it as a context"));
        }
        extractor.extract(name, bytes).map_err(|cause| match cause {
            Unreadable::Encoding { .. } => refuse(&format!("{cause}; save it in UTF-8, or name its encoding")),
            Unreadable::Io(error) => {
                tracing::error!("a file could not be converted: {error}");
                ApiError::new(
                    StatusCode::INTERNAL_SERVER_ERROR,
                    "internal_error",
                    "the server cannot convert files now",
                )
            }
            cause => refuse(&cause.to_string()),
        })
    }
}
