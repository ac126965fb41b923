//! What the routes for conversations share: Rekindle's own request fields, and one reply as it is sent.

use std::convert::Infallible;
use std::mem::take;
use std::sync::Arc;
use std::time::Duration;

use axum::response::sse::{self, Sse};
use axum::response::{IntoResponse, Response};
use futures_util::{Stream, StreamExt, stream};
use rekindle_chat::{ChatEvent, ChatRequest, Prepared, ReplyParser};
use rekindle_handoff::{Context, Source};
use serde::Deserialize;
use tokio::time::timeout;

use super::job::Submission;
use super::replies::Replies;
use super::{Fields, Options, Places, Prompt};
use crate::body::JsonBody;
use crate::chat_service::ChatService;
use crate::error::{ApiError, Result};
use crate::files::Files;
use crate::request_log::RequestLog;
use crate::wire::Object;

/// Far below the 60 s of common proxies and the 300 s of agents.
const KEEP_ALIVE: Duration = Duration::from_secs(10);

#[derive(Deserialize)]
struct SharedFields {
    document: Option<String>,
    chat_template_kwargs: Option<Object>,
}

/// A request with all that the APIs have in common: its context, its template's variables and its sampling.
pub fn chat_request(
    chat: &ChatService,
    body: &JsonBody,
    options: &Options,
    named: Option<&Context>,
) -> Result<ChatRequest> {
    let mut settings = options.request(chat.engine.model(), &chat.sampling_defaults)?;
    // The checkpoint's limit must not make a request's own `min_tokens` invalid.
    let default_max_tokens = chat.sampling_defaults.max_tokens.map(|limit| limit.max(settings.min_tokens));
    settings.max_tokens = options.max_tokens(default_max_tokens)?;
    let SharedFields { document, chat_template_kwargs } = body.parse()?;
    let files = Files::read(body)?;
    let context = match (document, named) {
        (None, None) => files.map(|files| files.context(chat)).transpose()?,
        _ if files.is_some() => {
            return Err(ApiError::invalid("files", "cannot stand beside document or context; send one of them"));
        }
        (None, named) => named.cloned(),
        (Some(_), Some(_)) => {
            return Err(ApiError::invalid("document", "cannot stand beside context; send one of them"));
        }
        (Some(text), None) => Some(document_context(chat, &text)?),
    };
    let template_variables = chat_template_kwargs.unwrap_or_default();
    Ok(ChatRequest {
        context,
        settings,
        template_variables,
        interrupt: Some(body.is_abandoned()),
        ..ChatRequest::default()
    })
}

/// A document stands before the messages as a named context would, but is not stored.
pub fn document_context(chat: &ChatService, text: &str) -> Result<Context> {
    let source = Source::document(text).map_err(|_| ApiError::invalid("document", "is empty"))?;
    Context::of(&chat.contexts.agent, source).map_err(|error| ApiError::from(error).with_param("document"))
}

pub fn event_stream(batches: impl Stream<Item = Vec<sse::Event>> + Send + 'static) -> Response {
    // The header stops nginx from holding events back.
    ([("x-accel-buffering", "no")], Sse::new(batches.flat_map(stream::iter).map(Ok::<_, Infallible>))).into_response()
}

/// Writes a reply in one API's server-sent events.
pub trait EventWriter: Send + 'static {
    /// What is sent at once, before the prompt is read.
    fn start(&mut self) -> Vec<sse::Event>;
    fn push(&mut self, event: ChatEvent) -> Vec<sse::Event>;
    /// What this API's clients count as a sign of life.
    fn keep_alive(&mut self) -> sse::Event;
    /// Ends a reply that has failed.
    fn fail(&mut self, error: ApiError) -> Vec<sse::Event>;
}

/// Dropping this cancels the reply.
pub struct ChatReply {
    replies: Replies,
    parser: ReplyParser,
    /// The positions of the prompt, with its context.
    pub prompt_tokens: usize,
}

impl ChatReply {
    /// Renders and submits `request`, which is work for a worker thread.
    pub fn submit(
        chat: &Arc<ChatService>,
        request: ChatRequest,
        is_streamed: bool,
        places: Places,
        log: RequestLog,
    ) -> Result<Self> {
        let Prepared { mut request, parser, grammar_field, served_from, search } =
            chat.conversations.prepare(request)?;
        let prompt_tokens = request.positions();
        let prompts = &[Prompt::new(take(&mut request.prompt))];
        let fields = Fields { prompt: "messages", grammar: grammar_field };
        let submission = Submission { request: &request, prompts, n: 1, is_streamed, fields, served_from, search };
        let replies = Replies::submit(chat, &submission, places, log)?;
        Ok(Self { replies, parser, prompt_tokens })
    }

    pub fn is_reasoning(&self) -> bool {
        self.parser.is_reasoning()
    }

    /// The next events, which may be none, or `None` after the last. No event is lost if this future is dropped.
    pub async fn next(&mut self) -> Result<Option<Vec<ChatEvent>>> {
        Ok(self.replies.next().await?.map(|(_, event)| self.parser.push(&event)))
    }

    /// How many of the model's steps the finished reply took.
    pub fn steps(&self) -> u64 {
        self.replies.steps
    }

    pub fn stream(self, mut writer: impl EventWriter) -> Response {
        let start = writer.start();
        let later = stream::unfold(Some((self, writer)), async |state| {
            let (mut reply, mut writer) = state?;
            let events = match timeout(KEEP_ALIVE, reply.write_next(&mut writer)).await {
                Ok(Ok(events)) => events?,
                Ok(Err(error)) => return Some((writer.fail(error), None)),
                Err(_) => vec![writer.keep_alive()],
            };
            Some((events, Some((reply, writer))))
        });
        event_stream(stream::iter([start]).chain(later))
    }

    /// Waits until there is something to send, so that progress which sends nothing does not put off a keep-alive.
    async fn write_next(&mut self, writer: &mut impl EventWriter) -> Result<Option<Vec<sse::Event>>> {
        while let Some(events) = self.next().await? {
            let written = Vec::from_iter(events.into_iter().flat_map(|event| writer.push(event)));
            if !written.is_empty() {
                return Ok(Some(written));
            }
        }
        Ok(None)
    }
}
