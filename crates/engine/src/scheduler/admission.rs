//! Which waiting sequences start, and which running ones are preempted for them.
//!
//! A request is the sequences that were submitted together, such as `n` replies. Requests start in order of arrival and
//! then share the batch evenly, so that a wide one cannot keep the others out.

use std::collections::{HashMap, HashSet};

use rekindle_cache::SequencePages;

use super::{Phase, Running, Scheduler};
use crate::sequence::Sequence;

/// A request for at most this many tokens is short: it may overtake even where it must take another's slot.
const SHORT_REPLY: usize = 32;
/// Short sequences that overtake take at most one slot in this many, and so do long ones.
const SLOTS_PER_OVERTAKER: usize = 8;

fn is_short(sequence: &Sequence) -> bool {
    sequence.reply.max_tokens() <= SHORT_REPLY
}

fn is_long_reply(running: &Running) -> bool {
    running.is_decoding() && !is_short(&running.sequence)
}

/// The slots that sequences may still take ahead of a request that waits. They cannot starve it: short ones start in
/// groups, each after the last has ended, and long ones are preempted as soon as that lets the waiting request start.
struct Overtaking {
    short: usize,
    long: usize,
}

impl Overtaking {
    fn new(scheduler: &Scheduler) -> Self {
        let slots = scheduler.capacity.sequences.div_ceil(SLOTS_PER_OVERTAKER);
        let overtakers =
            || scheduler.running.iter().filter(|running| running.overtook).map(|running| &running.sequence);
        let short = if overtakers().any(is_short) { 0 } else { slots };
        Self { short, long: slots.saturating_sub(overtakers().filter(|sequence| !is_short(sequence)).count()) }
    }

    fn slots_left(&mut self, short: bool) -> &mut usize {
        if short { &mut self.short } else { &mut self.long }
    }
}

/// Whether `running` is a long reply that overtook `waiting`, and so must give its pages back.
fn gives_way(running: &Running, waiting: &Sequence) -> bool {
    let Running { sequence, phase, overtook, .. } = running;
    *overtook && *phase == Phase::Computing && !is_short(sequence) && sequence.request_id > waiting.request_id
}

/// How many of `running` belong to each request.
fn widths<'a>(running: impl IntoIterator<Item = &'a Running>) -> HashMap<u64, usize> {
    let mut widths = HashMap::new();
    running.into_iter().for_each(|running| *widths.entry(running.sequence.request_id).or_default() += 1);
    widths
}

impl Scheduler {
    /// Gives each running sequence pages for its next token, preempting when pages run out. A preempted sequence
    /// later finds cached whatever of its KV has survived.
    pub(super) fn reserve_next_tokens(&mut self) {
        let mut next = 0;
        while let Some(Running { pages, phase, .. }) = self.running.get_mut(next) {
            if *phase == Phase::Copying || self.cache.reserve(pages, pages.computed() + 1) {
                next += 1;
            } else if let Some(victim) = self.newest_of_widest_request(1) {
                self.preempt(victim);
                next -= usize::from(victim < next);
            }
        }
    }

    /// Takes the sequences whose reader has fallen behind out of the batch, until the reader catches up.
    pub(super) fn pause_unread(&mut self) {
        for index in (0..self.running.len()).rev() {
            let running = &self.running[index];
            if running.phase == Phase::Computing && running.sequence.reply.must_pause() {
                self.requeue(index);
            }
        }
    }

    /// Admits sequences, each with the pages that its known tokens will need at once. Once a request cannot start,
    /// later ones may only overtake it.
    pub(super) fn admit_waiting(&mut self) {
        let (mut widths, mut overtaking) = (widths(&self.running), Overtaking::new(self));
        let (mut blocked_request, mut wide_slots) = (None, self.slots_for_wide_requests());
        for id in self.fair_order(&widths) {
            let sequence = &self.waiting[self.waiting_index(id)];
            let (request_id, short) = (sequence.request_id, is_short(sequence));
            let width = widths.get(&request_id).copied().unwrap_or(0);
            let mut overtakes = blocked_request.is_some_and(|blocked| blocked < request_id);
            if short && width == 0 && overtaking.short > 0 && self.make_room_for_state(sequence.tokens.len()) {
                (widths, overtakes) = (self::widths(&self.running), true);
            }
            let sequence = &self.waiting[self.waiting_index(id)];
            let is_full = self.running.len() >= if width == 0 { self.capacity.sequences } else { wide_slots };
            let may_overtake = *overtaking.slots_left(short) > 0 && (short || !is_full);
            if (overtakes && !(may_overtake && self.cache.surely_fits(sequence.tokens.len())))
                || self.still_awaits_prefix(sequence)
            {
                continue;
            }

            let mut victim = if is_full { self.newest_of_widest_request(width + 2) } else { None };
            if is_full && victim.is_none() && width == 0 && may_overtake {
                (victim, overtakes) = (self.newest_long_reply(), true);
            }
            if is_full && victim.is_none() {
                // Only a short request that is further back could still get a slot.
                if width > 0 || may_overtake {
                    break;
                }
                blocked_request.get_or_insert(request_id);
                continue;
            }
            if self.starts_awaiting_prefix(id) {
                continue;
            }

            let preemptions = self.counters.preemptions;
            let Some(pages) = self.open_pages(id, width == 0) else {
                if width > 0 {
                    break;
                }
                blocked_request.get_or_insert(request_id);
                continue;
            };
            // Preempting for pages has freed a slot too.
            if let Some(victim) = victim.filter(|_| self.counters.preemptions == preemptions) {
                self.preempt(victim);
            }
            self.start(id, pages, overtakes);
            *overtaking.slots_left(short) -= usize::from(overtakes);
            if self.counters.preemptions == preemptions {
                widths.insert(request_id, width + 1);
            } else {
                widths = self::widths(&self.running);
            }
            wide_slots = self.slots_for_wide_requests();
        }
        while self.running.len() > wide_slots
            && let Some(victim) = self.newest_of_widest_request(2)
        {
            self.preempt(victim);
        }
    }

    /// Preempts long replies for a short request whose prompt of so many `tokens` takes less memory than its recurrent
    /// state. A state is like a slot in the batch: none comes free until a reply ends. Returns whether it preempted any.
    fn make_room_for_state(&mut self, tokens: usize) -> bool {
        if !self.cache.is_mostly_state(tokens) || self.cache.surely_fits(tokens) {
            return false;
        }
        let stay = self.running.iter().filter(|running| !is_long_reply(running));
        let would_help = self.cache.would_fit_beside(&Vec::from_iter(stay.map(|running| &running.pages)), tokens, 0);
        let preemptions = self.counters.preemptions;
        while would_help
            && !self.cache.surely_fits(tokens)
            && let Some(victim) = self.newest_long_reply()
        {
            self.preempt(victim);
        }
        self.counters.preemptions > preemptions
    }

    /// The slots that requests may fill with further sequences. A prompt that is being scored needs a slot's row of
    /// logits for each token of a step, so half are then left to it.
    fn slots_for_wide_requests(&self) -> usize {
        let is_scoring = self.running.iter().any(|running| running.sequence.is_scoring());
        if is_scoring { self.capacity.sequences.div_ceil(2) } else { self.capacity.sequences }
    }

    /// The ids of the waiting sequences that are not paused: each request's first before any request's second.
    fn fair_order(&self, running_widths: &HashMap<u64, usize>) -> Vec<u64> {
        let (mut widths, mut ranked) = (running_widths.clone(), Vec::new());
        for sequence in self.waiting.iter().filter(|sequence| sequence.reply.may_resume()) {
            let width = widths.entry(sequence.request_id).or_default();
            ranked.push((*width, sequence.id));
            *width += 1;
        }
        ranked.sort_unstable();
        ranked.into_iter().map(|(_, id)| id).collect()
    }

    /// Pages for a waiting sequence. A request's `first` one may take them from those that overtook it, and
    /// from the wide requests.
    fn open_pages(&mut self, id: u64, first: bool) -> Option<SequencePages> {
        let open =
            |scheduler: &mut Self| scheduler.cache.open(&scheduler.waiting[scheduler.waiting_index(id)].lookup());
        let mut pages = open(self);
        if pages.is_none() && first && self.fits_after_preempting(&self.waiting[self.waiting_index(id)]) {
            while pages.is_none() {
                let sequence = &self.waiting[self.waiting_index(id)];
                let overtaker = self.running.iter().rposition(|running| gives_way(running, sequence));
                self.preempt(overtaker.or_else(|| self.newest_of_widest_request(2))?);
                pages = open(self);
            }
        }
        pages
    }

    fn start(&mut self, id: u64, pages: SequencePages, overtook: bool) {
        let sequence = self.waiting.remove(self.waiting_index(id)).expect("the sequence is waiting");
        self.running.push(Running { overtook, ..Running::new(sequence, pages) });
    }

    fn preempt(&mut self, index: usize) {
        self.requeue(index);
        self.counters.preemptions += 1;
    }

    /// The sequence to preempt first, if its request has at least `least_width` that can be preempted.
    fn newest_of_widest_request(&self, least_width: usize) -> Option<usize> {
        let computing = || self.running.iter().enumerate().filter(|(_, running)| running.phase == Phase::Computing);
        let widths = widths(computing().map(|(_, running)| running));
        let ranked =
            computing().map(|(index, Running { sequence, .. })| (widths[&sequence.request_id], sequence.id, index));
        ranked.max().filter(|&(width, ..)| width >= least_width).map(|(.., index)| index)
    }

    fn newest_long_reply(&self) -> Option<usize> {
        self.running.iter().rposition(is_long_reply)
    }

    /// Whether `sequence` would fit with its overtakers gone, and every other request down to one sequence.
    fn fits_after_preempting(&self, sequence: &Sequence) -> bool {
        let mut by_arrival: Vec<&Running> =
            self.running.iter().filter(|running| !gives_way(running, sequence)).collect();
        by_arrival.sort_unstable_by_key(|running| running.sequence.id);
        let mut requests = HashSet::new();
        by_arrival.retain(|running| running.phase != Phase::Computing || requests.insert(running.sequence.request_id));
        if by_arrival.len() == self.running.len() {
            return false;
        }
        let shared = by_arrival.iter().map(|kept| sequence.shared_with(&kept.sequence).min(kept.pages.computed()));
        let kept = Vec::from_iter(by_arrival.iter().map(|running| &running.pages));
        self.cache.would_fit_beside(&kept, sequence.tokens.len(), shared.max().unwrap_or(0))
    }
}
