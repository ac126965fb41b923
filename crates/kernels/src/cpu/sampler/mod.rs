//! The steps of [`crate::sampling`], shared among the threads by rows and by parts of rows.

pub(super) mod chunks;
mod draw;
pub(super) mod ranking;
#[cfg(test)]
mod tests;

use std::ops::Range;

use chunks::{CHUNK, Chunks};
use draw::{Draw, Stage};
use ranking::{Candidate, best_of};

use super::buffers::Floats;
use super::kernel::Kernel;
use super::memory::Scratch;
use super::thread_pool::ThreadPool;
use crate::Result;
use crate::sampling::{Fault, Logprobs, SampleBatch, SampleResult, SampleRow, SampledToken};

/// The tokens in a task, which takes a few microseconds.
const PART: usize = 128 * CHUNK;
/// Rows are taken in waves of one for each thread, so that they stay in cache from job to job, but at least so many.
const LEAST_WAVE_ROWS: usize = 4;

/// Working memory for a wave of rows.
pub struct Sampler {
    /// The logits of the rows that have adjustments or a mask, after those.
    adjusted: Floats,
    /// The highest such logit of each chunk.
    maxima: Floats,
}

impl Sampler {
    /// Replaces the contents of `samples` with one for each row. `sampler` is made anew unless it fits the vocabulary.
    pub fn sample(
        sampler: &mut Option<Self>,
        kernel: &dyn Kernel,
        pool: &mut ThreadPool,
        logits: &Floats,
        requests: &SampleBatch,
        samples: &mut Vec<SampleResult>,
    ) -> Result<()> {
        let wave_rows = pool.threads().max(LEAST_WAVE_ROWS);
        let sampler = match sampler {
            Some(sampler) if sampler.adjusted.width == logits.width => sampler,
            _ => sampler.insert(Self::new(wave_rows, logits.width)?),
        };
        samples.clear();
        for (first_row, rows) in (0..).step_by(wave_rows).zip(requests.rows.chunks(wave_rows)) {
            let parts = logits.width.div_ceil(PART);
            Wave { kernel, sampler, logits, requests, first_row, rows, parts }.sample(pool, samples);
        }
        Ok(())
    }

    fn new(rows: usize, vocabulary: usize) -> Result<Self> {
        let (mut adjusted, mut maxima) =
            (Floats::new(rows, vocabulary)?, Floats::new(rows, vocabulary.div_ceil(CHUNK))?);
        adjusted.reset(rows, adjusted.width);
        maxima.reset(rows, maxima.width);
        Ok(Self { adjusted, maxima })
    }
}

/// Rows that are sampled together. An `index` counts from the first of them.
struct Wave<'a> {
    kernel: &'a dyn Kernel,
    sampler: &'a Sampler,
    logits: &'a Floats,
    requests: &'a SampleBatch,
    first_row: usize,
    rows: &'a [SampleRow],
    /// In each row.
    parts: usize,
}

impl Wave<'_> {
    fn sample(&self, pool: &mut ThreadPool, samples: &mut Vec<SampleResult>) {
        // SAFETY: each part has one task, and the sampler's buffers are this wave's alone.
        let firsts = self.for_parts(pool, self.rows.len(), |index, part| unsafe { self.survey(index, part) });
        let mut starts = pool.map(self.rows.len(), |index, scratch| {
            self.start(index, &firsts[index * self.parts..][..self.parts], scratch)
        });
        let draws = starts.iter_mut().enumerate().filter_map(|(index, start)| match start {
            Ok((Choice::Sampled(draw), _)) => Some((index, draw)),
            _ => None,
        });
        self.finish_draws(pool, draws.collect());
        samples.extend(starts.into_iter().enumerate().map(|(index, start)| {
            let (choice, distribution) = start?;
            let token = match choice {
                Choice::Fixed(token) | Choice::Sampled(Draw { stage: Stage::Done(token), .. }) => token,
                Choice::Sampled(_) => unreachable!("every draw was finished"),
            };
            let logit = || self.logits.row(self.first_row + index)[token as usize];
            Ok(SampledToken { token, logprobs: distribution.map(|distribution| distribution.logprobs(logit())) })
        }));
    }

    /// The results of `job` for each part of `count` rows, row by row.
    fn for_parts<T: Send + Sync>(
        &self,
        pool: &mut ThreadPool,
        count: usize,
        job: impl Fn(usize, usize) -> T + Sync,
    ) -> Vec<T> {
        pool.map(count * self.parts, |task, _| job(task / self.parts, task % self.parts))
    }

    /// The tokens of a part, and its chunks.
    fn ranges(&self, part: usize) -> [Range<usize>; 2] {
        let tokens = part * PART..self.logits.width.min((part + 1) * PART);
        let chunks = tokens.start / CHUNK..tokens.end.div_ceil(CHUNK);
        [tokens, chunks]
    }

    /// Checks a part, applies the adjustments and the mask, and finds its chunks' maxima. Returns the part's best
    /// token, unless the row is forced.
    ///
    /// # Safety
    /// Nothing else uses this part of the sampler's buffers meanwhile.
    unsafe fn survey(&self, index: usize, part: usize) -> Result<Option<Candidate>, Fault> {
        let (row, [tokens, chunks]) = (&self.rows[index], self.ranges(part));
        let mut logits = &self.logits.row(self.first_row + index)[tokens.clone()];
        if !self.kernel.are_legal_logits(logits) {
            return Err(Fault::NotFinite);
        }
        if row.forced.is_some() {
            return Ok(None);
        }
        if changes_logits(row) {
            // SAFETY: the caller's promise.
            let adjusted = unsafe { self.sampler.adjusted.claim(index, tokens.clone()) };
            adjusted.copy_from_slice(logits);
            for adjustment in &self.requests.adjustments[row.adjustments.clone()] {
                if let Some(logit) = adjusted.get_mut((adjustment.token as usize).wrapping_sub(tokens.start)) {
                    *logit = adjustment.apply(*logit);
                }
            }
            if let Some(start) = row.mask {
                let words = &self.requests.masks[start + tokens.start / 32..start + tokens.end.div_ceil(32)];
                self.kernel.apply_mask(adjusted, words);
            }
            logits = adjusted;
        }
        // SAFETY: the caller's promise.
        let maxima = unsafe { self.sampler.maxima.claim(index, chunks) };
        self.kernel.chunk_maxima(logits, maxima);
        let best = self.kernel.max(maxima);
        let position = |values: &[f32]| values.iter().position(|&value| value == best).expect("one is the highest");
        let chunk_start = position(maxima) * CHUNK;
        let token = (tokens.start + chunk_start + position(&logits[chunk_start..])) as u32;
        Ok((best > f32::NEG_INFINITY).then_some(Candidate { token, logit: best }))
    }

    /// A row's logits after its adjustments and mask, once it is surveyed.
    fn adjusted(&self, index: usize) -> &[f32] {
        match changes_logits(&self.rows[index]) {
            true => self.sampler.adjusted.row(index),
            false => self.logits.row(self.first_row + index),
        }
    }

    fn chunks(&self, index: usize, part: usize) -> Chunks<'_> {
        let [tokens, chunks] = self.ranges(part);
        let maxima = &self.sampler.maxima.row(index)[chunks];
        Chunks { first_token: tokens.start as u32, logits: &self.adjusted(index)[tokens], maxima }
    }

    /// Does what takes a whole row, given the results of its parts' surveys.
    fn start(
        &self,
        index: usize,
        firsts: &[Result<Option<Candidate>, Fault>],
        scratch: &mut Scratch,
    ) -> Result<(Choice<'_>, Option<Distribution>), Fault> {
        firsts.iter().try_for_each(|first| first.map(drop))?;
        let (row, [candidates]) = (&self.rows[index], scratch.split([2 * self.logits.width]));
        let candidates = bytemuck::cast_slice_mut(candidates);
        let choice = match (row.forced, firsts.iter().flatten().flatten().copied().min_by(Candidate::rank)) {
            (Some(token), _) => Choice::Fixed(token),
            (None, None) => return Err(Fault::NothingAllowed),
            (None, Some(first)) if row.temperature == 0.0 => Choice::Fixed(first.token),
            (None, Some(first)) => {
                let draft = row.draft.map(|index| &self.requests.drafts[index]);
                Choice::Sampled(Draw::new(row, self.adjusted(index), first, draft, candidates))
            }
        };
        let logits = self.logits.row(self.first_row + index);
        Ok((choice, row.logprobs.map(|count| Distribution::new(self.kernel, logits, count, candidates))))
    }

    /// Takes all `draws`, each with its row's index, through their stages side by side.
    fn finish_draws(&self, pool: &mut ThreadPool, mut draws: Vec<(usize, &mut Draw)>) {
        loop {
            draws.retain(|(_, draw)| matches!(draw.stage, Stage::Race));
            if draws.is_empty() {
                return;
            }
            let leaders = self.for_parts(pool, draws.len(), |which, part| {
                let (index, draw) = &draws[which];
                draw.race(self.kernel, self.chunks(*index, part))
            });
            draws.iter_mut().zip(leaders.chunks(self.parts)).for_each(|((_, draw), leaders)| draw.end_race(leaders));

            let mut unsure = Vec::from_iter(draws.iter_mut().filter_map(|(index, draw)| match draw.stage {
                Stage::Weigh(winner) => Some((*index, winner, draw)),
                _ => None,
            }));
            let masses = self.for_parts(pool, unsure.len(), |which, part| {
                let (index, winner, draw) = &unsure[which];
                draw.weigh(self.kernel, self.chunks(*index, part), *winner)
            });
            for ((_, winner, draw), masses) in unsure.iter_mut().zip(masses.chunks(self.parts)) {
                draw.end_weighing(*winner, masses);
            }
        }
    }
}

fn changes_logits(row: &SampleRow) -> bool {
    !row.adjustments.is_empty() || row.mask.is_some()
}

enum Choice<'a> {
    /// Forced or greedy.
    Fixed(u32),
    Sampled(Draw<'a>),
}

/// The model's own distribution, which log-probabilities report.
struct Distribution {
    best: f32,
    log_total: f32,
    top: Vec<Candidate>,
}

impl Distribution {
    /// With the best `count` tokens. `candidates` is working memory for every token.
    fn new(kernel: &dyn Kernel, logits: &[f32], count: usize, candidates: &mut [Candidate]) -> Self {
        let (best, top) = (kernel.max(logits), best_of(logits, count, f32::NEG_INFINITY, candidates));
        top.sort_unstable_by(Candidate::rank);
        Self { best, log_total: kernel.sum_exp(logits, best).ln(), top: top.to_vec() }
    }

    fn logprobs(&self, chosen_logit: f32) -> Logprobs {
        let logprob = |logit: f32| logit - self.best - self.log_total;
        let top = self.top.iter().map(|candidate| (candidate.token, logprob(candidate.logit))).collect();
        Logprobs { chosen: logprob(chosen_logit), top, rank: None }
    }
}
