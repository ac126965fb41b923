//! Has the model say which of the sections that a search found answer the question.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use rekindle_dialect::{Message, Role};
use rekindle_documents::{Collection, Query, SearchResult, SectionId, without_middle};
use rekindle_engine::{Event, Finish, Hits, Request, Stream, Token};
use rekindle_handoff::Context;
use rekindle_models::ENABLE_THINKING;
use serde_json::Map;

use super::history::History;
use crate::{Chat, ChatEvent, ChatRequest, Prepared, Result};

/// On XQuAD, a fourth candidate adds the right section for 0.3% of the questions.
pub const RERANK_TOP_K: usize = 3;
/// Candidates with this share of the best one's score are judged first. The others are read only if none of those is sure.
const CLOSE_SHARE: f32 = 2.0 / 3.0;
/// Follows the question, whose tokens the answer's prompt then finds cached.
const IS_IT_ANSWERED: &str = "\nDoes the document answer this? Yes or no?";
const NO_AND_YES: [[&str; 4]; 2] = [["No", "no", " No", " no"], ["Yes", "yes", " Yes", " yes"]];
const OTHER_WORDS: &str = "A search for this question found nothing. List three synonyms of its key word, and then \
    five words for its topic, separated by commas. Write only the words.\n\nQuestion: ";
const MAX_OTHER_WORD_TOKENS: usize = 28;
/// A question may quote a long text, which each candidate's prompt would have to read.
const MAX_QUESTION_BYTES: usize = 1000;

// These were chosen on half of XQuAD's questions, for SmolLM3-3B, whose log-odds lie between -9 and 6, and for two
// models of 0.35B, whose log-odds hardly depend on the section. With those, the words decide.
/// What one unit of log-odds adds to a section's score, which is in rare words.
const LOG_ODDS_WEIGHT: f32 = 0.5;
/// Above this, a section is relevant whatever words it has.
const SURE_LOG_ODDS: f32 = 1.2;
/// A section with this share of the question's words is relevant, unless the model is sure that it is not.
const MIN_COVERAGE: f32 = 0.4;
/// How sure that must be for a section with all of the words, and how sure at most for each rare word that it has.
const VETO_LOG_ODDS: f32 = -8.0;
const VETO_LOG_ODDS_A_WORD: f32 = -1.75;

/// If no section is relevant, one that the model is in doubt about will do, when it is this far above another's. Asked
/// about a pet, SmolLM3-3B gives a section on cats and dogs -2, and unrelated ones -6 or less.
const DOUBT_LOG_ODDS: f32 = -2.5;
const OUTSTANDING_LOG_ODDS: f32 = 2.0;

/// What the prompts that chose among sections add to a reply's own.
#[derive(Debug, Clone, Copy, Default)]
pub struct SearchCost {
    pub prompt_tokens: usize,
    pub cached_tokens: usize,
    pub hits: Hits,
    pub time: Duration,
}

impl SearchCost {
    /// A reply's `finish`, as if its search had been a part of it.
    pub fn added_to(&self, mut finish: Finish) -> Finish {
        finish.prompt_tokens += self.prompt_tokens;
        finish.cached_tokens += self.cached_tokens;
        finish.hits.add(self.hits);
        finish.first_token += self.time;
        finish.total += self.time;
        finish
    }
}

#[derive(Clone, Copy)]
struct Reranked {
    hit: SearchResult,
    /// Of yes against no.
    log_odds: f32,
}

impl Reranked {
    fn is_relevant(&self) -> bool {
        let SearchResult { coverage, score, .. } = self.hit;
        let veto = (VETO_LOG_ODDS * coverage).max(VETO_LOG_ODDS_A_WORD * (1.0 + score));
        self.is_sure() || (coverage >= MIN_COVERAGE && self.log_odds > veto)
    }

    fn is_sure(&self) -> bool {
        self.log_odds > SURE_LOG_ODDS
    }

    fn score(&self) -> f32 {
        self.hit.score + LOG_ODDS_WEIGHT * self.log_odds
    }
}

pub(super) struct Reranker<'a> {
    chat: &'a Chat,
    context: &'a Context,
    cache_salt: Option<String>,
    interrupt: Option<Arc<AtomicBool>>,
    question: String,
    judged: Vec<Reranked>,
    pub cost: SearchCost,
}

impl<'a> Reranker<'a> {
    pub fn new(chat: &'a Chat, context: &'a Context, request: &ChatRequest, history: &History, query: &Query) -> Self {
        let shortened = |text: &str| without_middle(text.trim(), MAX_QUESTION_BYTES).into_owned();
        let mut question = shortened(history.question());
        if let Some(previous) = history.previous_question().filter(|_| query.is_follow_up()) {
            question = format!("(As a follow-up to \"{}\") {question}", shortened(previous));
        }
        let (cache_salt, interrupt) = (request.settings.cache_salt.clone(), request.interrupt.clone());
        Self { chat, context, cache_salt, interrupt, question, judged: Vec::new(), cost: SearchCost::default() }
    }

    /// The relevant sections, the best first.
    pub fn find(&mut self, files: &Collection, query: &Query) -> Result<Vec<SectionId>> {
        let mut relevant = self.relevant_hits(files, query)?;
        if relevant.is_empty() {
            // The files may have other words for what is asked.
            let widened = query.widened(&self.other_words()?);
            relevant = self.relevant_hits(files, &widened)?;
        }
        relevant.extend(self.outstanding().filter(|_| relevant.is_empty()));
        Ok(relevant.iter().map(|relevant| relevant.hit.section).collect())
    }

    /// The section that the model is likeliest to say yes to, if it might, and does not judge others much the same.
    fn outstanding(&self) -> Option<Reranked> {
        let best = self.judged.iter().max_by(|a, b| a.log_odds.total_cmp(&b.log_odds))?;
        let is_far_below = |other: &Reranked| other.log_odds < best.log_odds - OUTSTANDING_LOG_ODDS;
        let stands_out = self.judged.len() == 1 || self.judged.iter().any(is_far_below);
        (best.log_odds > DOUBT_LOG_ODDS && stands_out).then_some(*best)
    }

    /// Those among the best hits that were not judged before, the best first.
    fn relevant_hits(&mut self, files: &Collection, query: &Query) -> Result<Vec<Reranked>> {
        let mut hits = files.search(query, self.judged.len() + RERANK_TOP_K);
        hits.retain(|hit| self.judged.iter().all(|judged| judged.hit.section != hit.section));
        hits.truncate(RERANK_TOP_K);
        // A follow-up's scores are mostly the conversation's, and say little about its own words.
        let is_close = |hit: &SearchResult| query.is_follow_up() || hit.score >= CLOSE_SHARE * hits[0].score;
        let (close, others) = hits.split_at(hits.partition_point(is_close));
        let mut reranked = self.judge(files, close)?;
        if !others.is_empty() && !reranked.iter().any(Reranked::is_sure) {
            reranked.extend(self.judge(files, others)?);
        }
        if query.is_follow_up() && reranked.iter().any(Reranked::is_sure) {
            reranked.retain(Reranked::is_sure);
        } else if !query.is_follow_up() || (query.may_name_topic() && reranked.iter().any(Reranked::is_relevant)) {
            reranked.retain(Reranked::is_relevant);
        } else {
            // "Say that in French" is answered by no section, and goes on from the one that the conversation is about.
            reranked.truncate(1);
        }
        reranked.sort_by(|a, b| b.score().total_cmp(&a.score()));
        Ok(reranked)
    }

    fn judge(&mut self, files: &Collection, hits: &[SearchResult]) -> Result<Vec<Reranked>> {
        let log_odds = self.log_odds(hits.iter().map(|hit| files.passage(hit.section)))?;
        let reranked = Vec::from_iter(hits.iter().zip(log_odds).map(|(&hit, log_odds)| Reranked { hit, log_odds }));
        self.judged.extend(&reranked);
        Ok(reranked)
    }

    /// Words that the model has for the question's topic.
    fn other_words(&mut self) -> Result<String> {
        let settings = Request { max_tokens: Some(MAX_OTHER_WORD_TOKENS), ..Request::default() };
        let Prepared { request, mut parser, .. } =
            self.prepare(None, &format!("{OTHER_WORDS}{}", self.question), settings)?;
        let stream = self.chat.agent().engine().submit(Request { prefix: self.context.empty_prefix(), ..request })?;
        let events = self.tokens(stream)?.into_iter().flat_map(|token| parser.push(&Event::Token(token)));
        let text = |event| match event {
            ChatEvent::Text(text) | ChatEvent::Reasoning(text) => Some(text),
            _ => None,
        };
        Ok(events.filter_map(text).collect())
    }

    /// For each passage, how much likelier the model is to say that it answers the question than that it does not.
    fn log_odds(&mut self, passages: impl Iterator<Item = String>) -> Result<Vec<f32>> {
        let engine = self.chat.agent().engine();
        let mut first_tokens = [Vec::<u32>::new(), Vec::new()];
        for (tokens, spellings) in first_tokens.iter_mut().zip(NO_AND_YES) {
            for spelling in spellings {
                // A token that is only a part of the word, such as its space, says neither.
                let whole = engine.model().tokenizer.encode_text(spelling)?;
                tokens.extend(whole.first().filter(|token| whole.len() == 1 && !tokens.contains(token)).copied());
            }
        }
        let settings =
            Request { max_tokens: Some(1), logprobs: Some(0), candidates: first_tokens.concat(), ..Request::default() };
        let question = format!("{}{IS_IT_ANSWERED}", self.question);
        let request = |passage: String| {
            Ok(self.prepare(Some(self.context.of_passage(&passage, "")?), &question, settings.clone())?.request)
        };
        let streams = engine.submit_all(passages.map(request).collect::<Result<_>>()?)?;
        let log_odds = |stream| {
            let logprobs = self.tokens(stream)?.into_iter().find_map(|token| token.logprobs);
            let candidates = logprobs.map(|logprobs| logprobs.top).unwrap_or_default();
            let [no, yes] = first_tokens.each_ref().map(|tokens| {
                let own = candidates.iter().filter(|(token, _)| tokens.contains(token));
                own.map(|(_, logprob)| logprob.exp()).sum::<f32>()
            });
            // A model that would say neither, as one does that must reason first, leaves the choice to the words.
            const NEITHER: f32 = 1e-4;
            Ok(((yes + NEITHER) / (no + NEITHER)).ln())
        };
        streams.into_iter().map(log_odds).collect()
    }

    fn prepare(&self, context: Option<Context>, message: &str, settings: Request) -> Result<Prepared> {
        self.chat.prepare_whole(ChatRequest {
            messages: vec![Message::new(Role::User, message)],
            template_variables: Map::from_iter([(ENABLE_THINKING.to_owned(), false.into())]),
            settings: Request { cache_salt: self.cache_salt.clone(), ..settings },
            context,
            ..ChatRequest::default()
        })
    }

    /// Waits for a reply, and counts its prompt.
    fn tokens(&mut self, mut stream: Stream) -> Result<Vec<Token>> {
        let mut tokens = Vec::new();
        while let Some(event) = stream.next_unless(self.interrupt.as_deref()) {
            match event? {
                Event::Token(token) => tokens.push(token),
                Event::Finished(finish) => {
                    let Finish { prompt_tokens, cached_tokens, hits, .. } = self.cost.added_to(finish);
                    self.cost = SearchCost { prompt_tokens, cached_tokens, hits, ..self.cost };
                }
                Event::Prefill(_) | Event::PromptLogprobs(_) => {}
            }
        }
        Ok(tokens)
    }
}
