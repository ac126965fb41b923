//! A reply's grammar, whose masks other threads compute while the model runs.
//!
//! A step reserves a mask for each of the reply's rows, and sends the grammar off in a [`Job`]. Before sampling it
//! [collects](GrammarMasks::collect) what has come back. A row whose mask is late does not count, and is computed again
//! in a later step for the same bits. So the time that a mask takes changes no token.

use std::time::Instant;

use flume::{Receiver, RecvTimeoutError};

use crate::jobs::Job;
use crate::{Error, Grammar, Result};

pub(crate) struct GrammarMasks {
    vocab_size: usize,
    own: Place,
    /// The tokens that may come next, once they are known. They are computed only once, since that uses up limits.
    next_mask: Option<Vec<u32>>,
    /// A copy for drafts to fork, so that a wrong guess cannot use up the real one's limits.
    for_drafts: Place,
    /// The tokens that the reply has gained while that copy was away.
    missed_by_drafts: Vec<u32>,
    /// The rows of the step under way.
    rows: Option<Rows>,
}

enum Place {
    Here(Box<Grammar>),
    /// A job has it, and sends it back with its masks.
    Away(Receiver<(Box<Grammar>, Vec<u32>)>),
    /// Its job has panicked, or the reply has no drafts.
    Gone,
}

struct Rows {
    /// Where their masks start in the step's. They follow one another.
    first_word: usize,
    draft: Vec<u32>,
    draft_masks: Vec<u32>,
}

impl Place {
    fn here(&mut self) -> Option<&mut Grammar> {
        if let Self::Here(grammar) = self { Some(grammar) } else { None }
    }

    fn is_away(&self) -> bool {
        matches!(self, Self::Away(_))
    }

    /// A job that takes the grammar away to compute masks, if it is here.
    fn send_off(
        &mut self,
        request_id: u64,
        masks: impl FnOnce(&mut Grammar) -> Vec<u32> + Send + 'static,
    ) -> Option<Job> {
        self.here()?;
        let Self::Here(mut grammar) = std::mem::replace(self, Self::Gone) else { return None };
        let (job, result) = Job::new(request_id, move || {
            let masks = masks(&mut grammar);
            (grammar, masks)
        });
        *self = Self::Away(result);
        Some(job)
    }

    /// Takes the grammar back if its job ends by `deadline`, and returns the masks that it brings.
    fn take_back(&mut self, deadline: Instant) -> Option<Vec<u32>> {
        let Self::Away(result) = self else { return None };
        let (place, masks) = match result.recv_deadline(deadline) {
            Ok((grammar, masks)) => (Self::Here(grammar), masks),
            Err(RecvTimeoutError::Disconnected) => (Self::Gone, Vec::new()),
            Err(RecvTimeoutError::Timeout) => return None,
        };
        *self = place;
        Some(masks)
    }
}

impl GrammarMasks {
    pub fn new(grammar: Grammar, vocab_size: usize, has_drafts: bool) -> Self {
        let for_drafts = if has_drafts { Place::Here(Box::new(grammar.clone())) } else { Place::Gone };
        let own = Place::Here(Box::new(grammar));
        Self { vocab_size, own, next_mask: None, for_drafts, missed_by_drafts: Vec::new(), rows: None }
    }

    /// Whether the mask of the next token is being computed.
    pub fn is_pending(&self) -> bool {
        self.own.is_away()
    }

    /// How many tokens of `draft` the grammar allows, and then allows something to follow.
    pub fn allowed(&self, draft: impl Iterator<Item = u32>) -> usize {
        let (Place::Here(grammar), mut fork) = (&self.for_drafts, None) else { return 0 };
        draft.take_while(|&token| matches!(fork.get_or_insert_with(|| grammar.fork()).accept(token), Ok(false))).count()
    }

    /// Records that the step has the next token's row and one after each token of `draft`, with their masks from
    /// `first_word` on.
    pub fn plan(&mut self, first_word: usize, draft: Vec<u32>) {
        self.rows = Some(Rows { first_word, draft, draft_masks: Vec::new() });
    }

    /// Adds the jobs that compute the masks of the planned rows.
    pub fn start(&mut self, request_id: u64, jobs: &mut Vec<Job>) {
        let Some(rows) = &self.rows else { return };
        let (vocab_size, draft) = (self.vocab_size, rows.draft.clone());
        if self.next_mask.is_none() {
            jobs.extend(self.own.send_off(request_id, move |grammar| grammar.mask(vocab_size)));
        }
        if !draft.is_empty() {
            jobs.extend(self.for_drafts.send_off(request_id, move |grammar| {
                let mut fork = grammar.fork();
                let mask_after = |token| {
                    // A grammar that fails here allows nothing, and the row's fault ends the draft.
                    let _ = fork.accept(token);
                    fork.mask(vocab_size)
                };
                Vec::from_iter(draft.into_iter().map(mask_after)).concat()
            }));
        }
    }

    /// Takes in the jobs that end by `deadline`, and returns whether the step under way then has all its masks.
    pub fn collect(&mut self, deadline: Instant) -> bool {
        let rows = self.rows.as_ref().map_or(0, |rows| 1 + rows.draft.len());
        let deadline_for = |is_awaited: bool| if is_awaited { deadline } else { Instant::now() };
        if let Some(mut mask) = self.own.take_back(deadline_for(rows > 0)) {
            // A job that has panicked allows no token.
            mask.resize(self.vocab_size.div_ceil(32), 0);
            self.next_mask = Some(mask);
        }
        if let Some(masks) = self.for_drafts.take_back(deadline_for(rows > 1)) {
            // While the copy is away no draft is allowed, so a step that has one has also sent this job.
            if let Some(rows) = self.rows.as_mut().filter(|rows| !rows.draft.is_empty()) {
                rows.draft_masks = masks;
            }
            std::mem::take(&mut self.missed_by_drafts).into_iter().for_each(|token| self.follow_in_drafts(token));
        }
        !(rows > 0 && self.own.is_away() || rows > 1 && self.for_drafts.is_away())
    }

    /// Narrows the step's `masks` by those that were collected, and returns how many of the reply's last rows have
    /// none and must not count.
    pub fn apply(&mut self, masks: &mut [u32]) -> usize {
        let Some(Rows { first_word, draft, draft_masks }) = self.rows.take() else { return 0 };
        let Some(next_mask) = &self.next_mask else { return 1 + draft.len() };
        let (next, drafts) = masks[first_word..].split_at_mut(next_mask.len());
        for (words, allowed) in [(next, next_mask), (drafts, &draft_masks)] {
            words.iter_mut().zip(allowed).for_each(|(word, allowed)| *word &= allowed);
        }
        draft.len() - draft_masks.len() / next_mask.len()
    }

    /// Takes a token that its mask allowed, and returns whether nothing can follow it.
    pub fn accept(&mut self, token: u32) -> Result<bool> {
        self.next_mask = None;
        self.follow_in_drafts(token);
        self.own.here().expect("a token is sampled only once its mask has come").accept(token)
    }

    fn follow_in_drafts(&mut self, token: u32) {
        match &mut self.for_drafts {
            // One that has failed allows no draft.
            Place::Here(grammar) => drop(grammar.accept(token)),
            Place::Away(_) => self.missed_by_drafts.push(token),
            Place::Gone => {}
        }
    }

    /// Why the grammar allows no token, if it ran into one of its limits.
    pub fn failure(&self) -> Option<Error> {
        match &self.own {
            Place::Here(grammar) => grammar.failure(),
            Place::Away(_) => None,
            Place::Gone => Some(Error::invalid("grammar", "cannot be used: computing its mask has panicked")),
        }
    }
}
