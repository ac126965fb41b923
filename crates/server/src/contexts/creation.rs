//! The body of `POST /v1/contexts`.

use rekindle_handoff::{ContextName, Method, Recipe, Source};
use serde::Deserialize;
use serde::de::IgnoredAny;

use crate::body::JsonBody;
use crate::error::{ApiError, Result};
use crate::files::Files;
use crate::generation::checked_salt;
use crate::routes::chat::stored_conversation;
use crate::unsupported::{Route, refuse_unsupported};

pub struct Creation {
    /// The id of the context that `content` goes on from.
    pub parent: Option<String>,
    pub content: Content,
    pub name: Option<ContextName>,
    pub recipe: Recipe,
    pub ttl: Option<u32>,
    pub cache_salt: Option<String>,
}

pub enum Content {
    Source(Source),
    Files(Files),
}

#[derive(Deserialize)]
struct Fields {
    name: Option<String>,
    context: Option<String>,
    text: Option<String>,
    messages: Option<IgnoredAny>,
    tools: Option<Vec<IgnoredAny>>,
    ttl: Option<u32>,
    cache_salt: Option<String>,
}

impl Creation {
    pub fn read(body: &JsonBody) -> Result<Self> {
        let Fields { name, context, text, messages, tools, ttl, cache_salt } = body.parse()?;
        let recipe = body.parse::<Recipe>()?.resolved()?;
        refuse_unsupported(body, Route::Context)?;
        if matches!(recipe.method, Method::Summary | Method::Notes) {
            refuse_unsupported(body, Route::WrittenContext)?;
        }
        let content = match Files::read(body)? {
            None => Content::Source(source_of(body, context.is_some(), text, messages, tools)?),
            Some(files)
                if context.is_none()
                    && text.is_none()
                    && messages.is_none()
                    && tools.is_none_or(|tools| tools.is_empty()) =>
            {
                Content::Files(files)
            }
            Some(_) => return Err(ApiError::invalid("files", "cannot stand beside text, messages, tools or context")),
        };
        Ok(Self {
            parent: context,
            content,
            name: name.as_deref().map(ContextName::new).transpose()?,
            recipe,
            ttl: Self::checked_ttl(ttl)?,
            cache_salt: checked_salt(cache_salt)?,
        })
    }

    pub fn checked_ttl(seconds: Option<u32>) -> Result<Option<u32>> {
        if seconds == Some(0) { Err(ApiError::invalid("ttl", "must be at least 1 second")) } else { Ok(seconds) }
    }
}

fn source_of(
    body: &JsonBody,
    has_parent: bool,
    text: Option<String>,
    messages: Option<IgnoredAny>,
    tools: Option<Vec<IgnoredAny>>,
) -> Result<Source> {
    let source = match (text, messages) {
        (Some(_), _) if has_parent => {
            return Err(ApiError::invalid("text", "cannot stand beside context; extend a context with messages"));
        }
        (Some(_), Some(_)) => {
            return Err(ApiError::invalid("text", "cannot stand beside messages; send one of them"));
        }
        (Some(_), None) if tools.is_some_and(|tools| !tools.is_empty()) => {
            return Err(ApiError::invalid("tools", "go with messages, not with text"));
        }
        (Some(text), None) => Source::document(&text)?,
        (None, Some(_)) => stored_conversation(body)?,
        (None, None) if has_parent => {
            return Err(ApiError::invalid("messages", "are required beside context"));
        }
        (None, None) => return Err(ApiError::invalid("text", "is required, or else files or messages")),
    };
    Ok(source)
}
