//! Guesses a reply's next tokens, so that one step can verify several.
//!
//! A guess only adds rows to a step. Each row is sampled as it would have been anyway, and counts only if the guesses
//! before it were the tokens sampled. So nothing here, timing included, can change a reply.

mod corpus;
mod cost;
mod history;
mod passes;
mod record;
mod suffix;

use corpus::Corpus;
pub(crate) use cost::Costs;
use cost::Prospect;
pub(crate) use history::History;
pub(crate) use passes::{Choice, best_passes};
pub(crate) use record::{Guess, Priors};
use record::{KINDS, Record, gain};
use rekindle_cache::{Key, Owner};
use rekindle_executor::Drafted;
use suffix::{MAX_DRAFT, Suffix};

/// A drafter that does not repay its time is tried again after so many tokens.
const REST: usize = 24;
/// The tokens that a round with the model's draft is expected to gain at first, and how far each round moves that.
const FIRST_MODEL_GAIN: f32 = 2.0;
const GAIN_RATE: f32 = 0.15;
/// A text that has had no rare token for so many is expected to go on without.
const COMMON_RUN: usize = 32;
/// The end of a prompt is kept with its reply, so that the reply's start can be found too.
const PROMPT_END: usize = 16;

/// Which drafts a request uses. The last two serve tests and benchmarks, since they do not depend on timing.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Drafting {
    /// As much of the better draft as pays.
    #[default]
    Adaptive,
    Off,
    /// All of each suffix draft, as far as the step has rows.
    AllSuffix,
    /// The same for the drafter model's.
    AllModel,
}

impl Drafting {
    pub(crate) fn uses_model(self) -> bool {
        matches!(self, Self::Adaptive | Self::AllModel)
    }
}

/// Counts of verified drafts.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct DraftCounts {
    pub drafts: u64,
    pub tokens: u64,
    /// By position in the draft.
    pub accepted: [u64; MAX_DRAFT],
    /// The drafts that came from the drafter model.
    pub from_model: u64,
}

impl DraftCounts {
    pub fn accepted_tokens(&self) -> u64 {
        self.accepted.iter().sum()
    }

    pub(crate) fn count(&mut self, tokens: usize, from_model: bool) {
        self.drafts += 1;
        self.tokens += tokens as u64;
        self.from_model += u64::from(from_model);
    }
}

/// One reply's drafts, and what it has learnt of their sources.
pub(crate) struct Speculation {
    mode: Drafting,
    /// Names whose earlier replies it may read.
    tenant: Key,
    /// All its tokens, those of a prefix included.
    text: Corpus,
    prompt_tokens: usize,
    /// For the step that is being planned.
    pub draft: Vec<Guess>,
    pub from_model: bool,
    suffix: Suffix,
    /// The model's tokens, by their place in the draft and by its own confidence.
    by_place: Record,
    by_confidence: Record,
    /// By place.
    pub priors: Priors,
    /// The tokens that a round with the model's draft has gained of late.
    model_gain: f32,
    /// The tokens since the last such round.
    rested: usize,
    /// The tokens since a suffix guess last came true.
    pub unguessed: usize,
}

impl Speculation {
    pub fn new(mode: Drafting, tenant: Key, prompt: impl Iterator<Item = u32>) -> Self {
        let mut text = Corpus::default();
        if mode != Drafting::Off {
            text.extend(&Vec::from_iter(prompt));
        }
        let (suffix, by_place, by_confidence) = Default::default();
        let prompt_tokens = text.tokens().len();
        Self {
            mode,
            tenant,
            text,
            prompt_tokens,
            draft: Vec::new(),
            from_model: false,
            suffix,
            by_place,
            by_confidence,
            priors: Priors::default(),
            model_gain: FIRST_MODEL_GAIN,
            rested: 0,
            unguessed: 0,
        }
    }

    pub fn draft_suffix(&mut self, history: &History) {
        let sources = [history.of(self.tenant), Some(&self.text)];
        self.draft = self
            .suffix
            .draft(sources.map(|source| source.filter(|_| self.mode != Drafting::AllModel)), self.text.tokens());
        self.from_model = false;
    }

    /// Whether to ask the model for `depth` tokens, which takes as long as `price` steps.
    pub fn wants_model(&self, depth: usize, price: f32) -> bool {
        let suffix_gain = gain(&self.draft);
        let promising = suffix_gain < depth as f32 && (self.model_gain > suffix_gain + price || self.is_rested());
        promising || self.mode == Drafting::AllModel
    }

    /// Whether the model has not been asked for so long that it is to be tried again.
    pub fn is_rested(&self) -> bool {
        self.rested > REST
    }

    /// Whether its suffix draft promises more than any single drafted token can.
    pub fn has_good_suffix(&self) -> bool {
        gain(&self.draft) >= 1.0
    }

    /// Whether its text has of late had none of the tokens from `first` up to `end`.
    pub fn avoids(&self, [first, end]: [u32; 2]) -> bool {
        !self.text.tokens().iter().rev().take(COMMON_RUN).any(|token| (first..end).contains(token))
    }

    /// Takes the model's draft if it is the better one. For the `ratio_test`, that must not depend on its tokens.
    pub fn offer(&mut self, drafted: &[Drafted], ratio_test: bool) {
        if drafted.is_empty() {
            // The drafter has yielded NaN.
            self.by_place.count(kind(0), false);
        }
        let placed =
            drafted.iter().enumerate().map(|(place, own)| (own.drawn.token, kind(place), self.priors.0[kind(place)]));
        let confident = drafted.iter().map_while(|own| {
            own.confidence.map(|confidence| (own.drawn.token, kind((confidence * KINDS as f32) as usize), confidence))
        });
        let (placed, confident) = (self.by_place.rate(placed), self.by_confidence.rate(confident));
        let mut draft = if confident.len() == placed.len() { confident } else { placed };
        if ratio_test {
            draft.iter_mut().zip(drafted).for_each(|(guess, drafted)| guess.drawn = Some(drafted.drawn));
        }
        if (ratio_test && !draft.is_empty()) || gain(&draft) >= gain(&self.draft) {
            (self.draft, self.from_model) = (draft, true);
        } else {
            self.record_model_gain(gain(&draft));
        }
    }

    /// Of the first `most` tokens of its draft.
    pub fn prospect(&self, most: usize) -> Prospect {
        let survivals = self.draft.iter().take(most).map(|guess| guess.survival).collect();
        Prospect { survivals, forced: self.mode != Drafting::Adaptive }
    }

    /// What the model's drafts of `depth` tokens promise unseen.
    pub fn model_prospect(&self, depth: usize) -> Prospect {
        let survivals = Vec::from_iter((0..depth).scan(1.0, |survival, place| {
            *survival *= self.by_place.chance(kind(place), self.priors.0[kind(place)]);
            Some(*survival)
        }));
        Prospect { survivals, forced: self.mode != Drafting::Adaptive }
    }

    /// The same, or `None` if the suffix draft promises more, or if the model is only being tried again.
    pub fn forecast(&self, depth: usize) -> Option<Prospect> {
        let prospect = self.model_prospect(depth);
        let promising = !self.is_rested() && prospect.gain() >= gain(&self.draft);
        (promising || prospect.forced).then_some(prospect)
    }

    /// Learns from a draft of the model that the host has not seen.
    pub fn learn_from_multi_step(&mut self, accepted: usize, verified: usize) {
        (0..verified.min(accepted + 1)).for_each(|place| self.by_place.count(kind(place), place < accepted));
        self.record_model_gain(accepted as f32);
    }

    /// Records that the step verifies the first `count` tokens of the draft.
    pub fn grant(&mut self, count: usize) {
        if self.from_model {
            self.record_model_gain(gain(&self.draft[..count]));
        }
    }

    pub fn observe(&mut self, token: u32) {
        if self.mode != Drafting::Off {
            self.text.extend(&[token]);
        }
        self.by_place.observe(token);
        self.by_confidence.observe(token);
        self.rested += 1;
        self.unguessed = if self.suffix.observe(token) { 0 } else { self.unguessed + 1 };
    }

    /// Has later replies expect of the model what this one has seen of it.
    pub fn teach(&self, priors: &mut Priors) {
        priors.learn(&self.by_place);
    }

    /// Leaves the reply for later ones to draft from.
    pub fn finish(&self, history: &mut History, owner: Option<&Owner>) {
        if self.text.tokens().len() > self.prompt_tokens + 1 && !owner.is_some_and(Owner::is_erased) {
            let reply = &self.text.tokens()[self.prompt_tokens.saturating_sub(PROMPT_END)..];
            history.add(self.tenant, owner.map(Owner::id), reply);
        }
    }

    fn record_model_gain(&mut self, gain: f32) {
        self.model_gain += GAIN_RATE * (gain - self.model_gain);
        self.rested = 0;
    }
}

fn kind(rank: usize) -> usize {
    rank.min(KINDS - 1)
}
