//! Answers from files that are too long to be read whole.
//!
//! A search finds a few sections, and the model judges each in a prompt of its own, so that each section has the same
//! KV for every question. The best one *leads*: the answer's prompt starts with it, and so finds it cached. Of the other
//! relevant sections it quotes only a few sentences. KV that was read apart is never joined, since small models lose
//! too much by that.

mod history;
mod reranker;
mod sources;

use std::time::Instant;

use rekindle_dialect::{Message, Role};
use rekindle_documents::{Collection, Query, SectionId};
use rekindle_engine::JsonOptions;
use rekindle_models::ENABLE_THINKING;
use reranker::Reranker;
pub use reranker::{RERANK_TOP_K, SearchCost};
pub(crate) use sources::Sources;

use self::history::History;
use crate::{Chat, ChatRequest, Constraint, ConstraintKind, Ending, Result, Tool, ToolChoice};

/// The whole reply if no section is relevant.
pub const NOTHING_FOUND: &str = "I found nothing about that in the documents.";
/// Stands for the document then, for a reply that must match a grammar or may call a tool.
const NO_PASSAGE: &str = "The documents were searched, and nothing about the question was found in them.";
const MAX_EXCERPT_BYTES: usize = 300;
/// A question about the files as a whole is answered from the first section and the starts of others, so many in all.
const OVERVIEW_SECTIONS: usize = 12;

pub(crate) struct Retrieved {
    /// Its context is the leading section.
    pub request: ChatRequest,
    pub sources: Sources,
    pub cost: SearchCost,
}

/// `request` has a context that is searched.
pub(crate) fn retrieve(chat: &Chat, mut request: ChatRequest) -> Result<Retrieved> {
    let (start, context) = (Instant::now(), request.context.take().expect("the caller has checked it"));
    let files = context.files().expect("a context that is searched has files");
    let history = History::new(context.source(), std::mem::take(&mut request.messages))?;
    let query = Query::new(history.question(), &history.earlier_exchanges());

    let mut reranker = Reranker::new(chat, &context, &request, &history, &query);
    let sample = files.overview(&query, OVERVIEW_SECTIONS);
    let is_overview = sample.is_some();
    let sections = sample.map_or_else(|| reranker.find(files, &query), Ok)?;
    let cost = SearchCost { time: start.elapsed(), ..reranker.cost };
    let sources = Sources::new(files.clone(), history.question(), Some(sections.clone()));

    if request.tools.is_empty() {
        request.tools = context.source().tools().iter().cloned().map(Tool::from_definition).collect();
    }
    request.messages = history.into_messages();
    request.context = Some(match &sections[..] {
        [] => {
            say_nothing_found(&mut request);
            context.of_passage(NO_PASSAGE, "")?
        }
        [lead, others @ ..] if is_overview => context.of_passage(&files.passage(*lead), &starts(files, others))?,
        [lead, others @ ..] => context.of_passage(&files.passage(*lead), &excerpts(files, others, &query))?,
    });
    Ok(Retrieved { request, sources, cost })
}

fn excerpts(files: &Collection, sections: &[SectionId], query: &Query) -> String {
    let quote = |&section| {
        format!("\n\n{}\n\n(From {})", files.excerpt(section, query, MAX_EXCERPT_BYTES), files.origin(section))
    };
    sections.iter().map(quote).collect()
}

/// It is the same for every question, and so is read once.
fn starts(files: &Collection, sample: &[SectionId]) -> String {
    match excerpts(files, sample, &Query::new("", &[])) {
        starts if starts.is_empty() => starts,
        starts => format!("\n\nOf the rest, only the starts of {} sections follow.{starts}", sample.len()),
    }
}

/// Left to itself, a model would answer from what it remembers. As a grammar, the fixed reply streams like any other.
fn say_nothing_found(request: &mut ChatRequest) {
    let may_call = !request.tools.is_empty() && !matches!(request.tool_choice, ToolChoice::None);
    if request.constraint.is_some() || may_call || request.ending != Ending::NewTurn {
        return;
    }
    let kind = ConstraintKind::Choice(vec![NOTHING_FOUND.to_owned()]);
    request.constraint = Some(Constraint { field: "files", kind, options: JsonOptions::default() });
    request.messages = vec![Message::new(Role::User, "What did you find?")];
    request.template_variables.insert(ENABLE_THINKING.to_owned(), false.into());
    (request.settings.min_tokens, request.settings.ignore_eos) = (0, false);
}
