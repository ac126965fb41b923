//! Decisions from a chat model. Every prompt starts with the state, which the engine therefore reads once, and ends
//! where the model would name a candidate. Nothing is sampled.

mod forks;
mod wording;

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use forks::Tree;
use rekindle_engine::{Engine, Event, Model, Request, Stream};
use rekindle_handoff::{Agent, Context, Source};
use wording::{BLANK_STATE, Wording};

use crate::answer::log_sum_exp;
use crate::listing::{LabelLogits, Listing, tokenize_all};
use crate::question::JsonStyle;
use crate::{Error, Prompt, QuestionType, Result, State};

/// The most prompts that a job has in the engine at once, each with its own copy of the state's tokens.
const WAVE: usize = 256;
/// How much of the prior is taken off. On CLINC150's validation split, ½ and ¾ do equally well, and better than 0 or 1.
const PRIOR_WEIGHT: f64 = 0.75;

pub struct Plan {
    engine: Engine,
    blank: Context,
    listings: Vec<Tokenized>,
    /// Those on the state come first.
    probes: Vec<Probe>,
}

struct Tokenized {
    path: String,
    question: String,
    /// The question as it follows a document, and the template's tail.
    tokens: Vec<u32>,
    /// Of every spelling of every candidate.
    tree: Tree,
    spellings_per_candidate: usize,
    /// Whether the labels' log-probabilities on the blank state are taken off. There, "no" is simply right.
    has_prior: bool,
}

/// One prompt: a fork of a listing, after the state or after the blank one.
struct Probe {
    listing: usize,
    fork: usize,
    blank: bool,
}

/// Names `field` as the cause of a prompt that is too long.
fn blame(field: &str) -> impl Fn(rekindle_engine::Error) -> Error {
    move |error| Error::TooLong { field: field.to_owned(), message: error.to_string() }
}

/// The same for any text that cannot be part of a prompt.
fn blame_text(field: &str) -> impl Fn(rekindle_handoff::Error) -> Error {
    move |error| match error {
        rekindle_handoff::Error::Engine(error @ rekindle_engine::Error::TooLong { .. }) => {
            Error::too_long(field, format!("is too long: {error}"))
        }
        other => Error::unusable(field)(other),
    }
}

/// A state starts its prompts as a document of `rekindle ask` does, so the two share their KV.
fn as_document(engine: &Engine, text: &str) -> rekindle_handoff::Result<Context> {
    Context::of(&Agent::new(engine.clone()), Source::document(text)?)
}

fn opening(context: &Context, cache_salt: Option<String>) -> Request {
    context.opening().request(Request { cache_salt, ..Request::new(Vec::new()) })
}

impl Tokenized {
    fn new(model: &Model, blank: &Context, listing: Listing) -> Result<Self> {
        let (Wording { question, spellings }, path) = (Wording::of(listing), listing.question.path());
        model.check_text_fits(&path, &question).map_err(blame(&path))?;
        let labels = spellings.iter().flatten().map(|spelling| model.tokenizer.encode_text(spelling));
        let tree = Tree::new(&labels.collect::<Result<Vec<_>, _>>().map_err(Error::unusable(&path))?);
        let tokens = blank.question_tokens(&question).map_err(blame_text(&path))?;
        let has_prior = listing.question.kind != QuestionType::Noul;
        Ok(Self { path, question, tokens, tree, spellings_per_candidate: spellings[0].len(), has_prior })
    }

    /// Takes the log-probabilities of each fork's tokens. A candidate's probability is the sum over its spellings.
    fn read(&self, logprobs: &[Vec<f32>]) -> LabelLogits {
        let LabelLogits { logits, label_mass } = self.tree.read(logprobs);
        LabelLogits { logits: logits.chunks(self.spellings_per_candidate).map(log_sum_exp).collect(), label_mass }
    }

    /// The tokens that its longest prompt adds to the state.
    fn length(&self) -> usize {
        self.tokens.len() + self.tree.depth()
    }
}

impl Plan {
    pub fn new<'a>(engine: &Engine, listings: impl Iterator<Item = Listing<'a>>) -> Result<Self> {
        let model = engine.model();
        let blank = as_document(engine, BLANK_STATE).map_err(Error::unusable("model"))?;
        let tokenize = |listing: Listing| {
            let tokenized = Tokenized::new(model, &blank, listing)?;
            model
                .check_fits(&tokenized.path, blank.positions() + tokenized.length())
                .map_err(blame(&tokenized.path))?;
            Ok(tokenized)
        };
        let listings = tokenize_all(listings, tokenize, Tokenized::length)?;

        let mut probes = Vec::new();
        for blank in [false, true] {
            for (listing, tokenized) in listings.iter().enumerate().filter(|(_, t)| !blank || t.has_prior) {
                probes.extend((0..tokenized.tree.forks.len()).map(|fork| Probe { listing, fork, blank }));
            }
        }
        Ok(Self { engine: engine.clone(), blank, listings, probes })
    }

    pub fn width(&self) -> usize {
        self.probes.len().clamp(1, WAVE)
    }

    pub fn job(self: &Arc<Self>, state: State) -> Result<Job> {
        let model = self.engine.model();
        let (opening, positions, continuations) = match state {
            State::Context(context, _) if context.is_digest() => {
                let reason = "is a digest, which fetches passages for each question; make it with another method";
                return Err(Error::invalid("context", reason));
            }
            State::Context(context, _) if context.is_searched() => {
                let reason = "is too long to be read whole, which a decision needs; store a shorter part of it";
                return Err(Error::invalid("context", reason));
            }
            State::Context(context, cache_salt) => {
                let continuation =
                    |listing: &Tokenized| context.question_tokens(&listing.question).map_err(blame_text(&listing.path));
                let continuations = self.listings.iter().map(continuation).collect::<Result<_>>()?;
                (opening(context, cache_salt), context.positions(), Some(continuations))
            }
            State::Content(content, cache_salt) => {
                let context =
                    as_document(&self.engine, &JsonStyle::Spaced.text(content)).map_err(blame_text("state"))?;
                (opening(&context, cache_salt), context.positions(), None)
            }
        };
        let job = Job { plan: self.clone(), opening, positions, continuations };
        if let Some((length, path)) = job.lengths().zip(self.listings.iter().map(|listing| &listing.path)).max() {
            model.check_fits(&format!("the state with {path}"), positions + length).map_err(blame(path))?;
        }
        Ok(job)
    }
}

pub struct Job {
    plan: Arc<Plan>,
    opening: Request,
    positions: usize,
    /// For each listing, if the state is a context, which may be a conversation.
    continuations: Option<Vec<Vec<u32>>>,
}

impl Job {
    pub fn input_tokens(&self) -> usize {
        self.positions + self.lengths().sum::<usize>()
    }

    fn continuation(&self, listing: usize) -> &[u32] {
        self.continuations.as_ref().map_or(&self.plan.listings[listing].tokens, |all| &all[listing])
    }

    /// What each listing's longest prompt adds to the state.
    fn lengths(&self) -> impl Iterator<Item = usize> {
        self.plan.listings.iter().enumerate().map(|(at, listing)| self.continuation(at).len() + listing.tree.depth())
    }

    pub fn prompts(&self) -> Vec<Prompt> {
        let requests = self.plan.probes.iter().filter(|probe| !probe.blank).map(|probe| self.request(probe));
        requests.map(|request| Prompt { tokens: request.prompt, read: request.candidates }).collect()
    }

    pub fn start(self) -> Result<Running> {
        Ok(Running { streams: self.submit(0)?, job: self })
    }

    fn request(&self, probe: &Probe) -> Request {
        let listing = &self.plan.listings[probe.listing];
        let (mut request, question) = if probe.blank {
            let cache_salt = self.opening.cache_salt.clone();
            (opening(&self.plan.blank, cache_salt), &listing.tokens[..])
        } else {
            (self.opening.clone(), self.continuation(probe.listing))
        };
        let fork = &listing.tree.forks[probe.fork];
        request.prompt.extend(question.iter().chain(&fork.path));
        Request { max_tokens: Some(1), logprobs: Some(0), candidates: fork.tokens.clone(), ..request }
    }

    /// Submits the wave that starts with this probe.
    fn submit(&self, first: usize) -> Result<VecDeque<Stream>> {
        let requests = self.plan.probes[first..].iter().take(WAVE).map(|probe| self.request(probe));
        Ok(self.plan.engine.submit_all(requests.collect())?.into())
    }
}

pub struct Running {
    streams: VecDeque<Stream>,
    job: Job,
}

impl Running {
    pub async fn finish(mut self) -> Result<Vec<LabelLogits>> {
        let Plan { listings, probes, .. } = &*self.job.plan;
        let mut logprobs = Vec::<Vec<f32>>::new();
        while let Some(mut stream) = self.streams.pop_front() {
            while let Some(event) = stream.next_async().await {
                if let Event::Token(token) = event? {
                    logprobs.extend(token.logprobs.map(|all| all.top.iter().map(|&(_, logprob)| logprob).collect()));
                }
            }
            if self.streams.is_empty() && logprobs.len() < probes.len() {
                self.streams = self.job.submit(logprobs.len())?;
            }
        }

        let mut taken: Range<usize> = 0..0;
        let mut read = |listing: &Tokenized| {
            taken = taken.end..taken.end + listing.tree.forks.len();
            listing.read(&logprobs[taken.clone()])
        };
        let mut per_listing: Vec<LabelLogits> = listings.iter().map(&mut read).collect();
        for (listing, found) in listings.iter().zip(&mut per_listing).filter(|(listing, _)| listing.has_prior) {
            for (logit, prior) in found.logits.iter_mut().zip(read(listing).logits) {
                *logit -= PRIOR_WEIGHT * prior;
            }
        }
        Ok(per_listing)
    }
}
