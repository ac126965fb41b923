//! Fills a sequence's pages from the lower tiers, on threads of its own while other requests go on.
//!
//! Full pages are asked for by key, each from the nearest tier that has it. Where that chain ends, the tiers' notes
//! lead to a page that holds at least some of the next tokens.

use std::cmp::Reverse;
use std::sync::Arc;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::thread;
use std::time::Instant;

use flume::RecvTimeoutError;
use rekindle_kernels::{PAGE_TOKENS, PageId};

use super::buffers::LOAD_BUFFERS;
use super::shelf::Shelf;
use super::{Gap, Shared, Stamp, Tier};
use crate::index::Content;
use crate::{Key, PageTable};

/// For each page that arrived, in order: its tier, and how many of the sequence's tokens are there with it.
type Arrivals = Vec<(Tier, usize)>;

/// A load under way.
pub(crate) struct Loading {
    arrivals: flume::Receiver<Arrivals>,
    cancelled: Arc<AtomicBool>,
}

impl Loading {
    pub fn cancel(&self) {
        self.cancelled.store(true, Relaxed);
    }

    /// `None` if the load has not ended by `deadline`.
    pub fn arrivals(&self, deadline: Instant) -> Option<Arrivals> {
        match self.arrivals.recv_deadline(deadline) {
            Err(RecvTimeoutError::Timeout) => None,
            ended => Some(ended.unwrap_or_default()),
        }
    }
}

/// Starts the load, unless the device has all that is reusable. Either way the tiers learn that the prefix is in use.
pub(super) fn start(
    shared: &Arc<Shared>,
    table: &PageTable,
    root: Key,
    tokens: &[u32],
    reusable: usize,
) -> Option<Loading> {
    let (sender, arrivals) = flume::bounded(1);
    let cancelled = Arc::new(AtomicBool::new(false));
    let (shared, tokens, pages, present, opened) =
        (shared.clone(), tokens.to_vec(), table.pages.clone(), table.public, table.opened);
    let loading = Loading { arrivals, cancelled: cancelled.clone() };
    let work = move || {
        let chain = tokens.chunks_exact(PAGE_TOKENS).scan(root, |key, tokens| {
            *key = key.followed_by(tokens);
            Some(*key)
        });
        let keys = [root].into_iter().chain(chain).collect();
        let worth_asking =
            |shelf: &&Shelf| shared.beats_recomputing(shelf.traffic.miss_time.typical(), reusable - present);
        let shelves = shared.shelves.iter().filter(worth_asking).collect();
        let load = Load { shared: &shared, shelves, tokens: &tokens, keys, pages, present, reusable, cancelled };
        let arrivals = load.run();
        let reused = arrivals.last().map_or(present, |&(_, end)| end);
        let from_afar = arrivals.iter().any(|&(tier, _)| tier == Tier::Remote);
        let _ = sender.send(arrivals);
        if !from_afar {
            load.look_for_gap(reused / PAGE_TOKENS);
        }
        load.touch(reused, opened);
    };
    thread::Builder::new().spawn(work).ok().filter(|_| present < reusable).map(|_| loading)
}

struct Load<'a> {
    shared: &'a Shared,
    shelves: Vec<&'a Shelf>,
    tokens: &'a [u32],
    /// The root, and then the key of each full page: the page at depth `d` follows `keys[d]`.
    keys: Vec<Key>,
    pages: Vec<PageId>,
    /// The tokens that the device already had.
    present: usize,
    reusable: usize,
    cancelled: Arc<AtomicBool>,
}

impl Load<'_> {
    fn run(&self) -> Arrivals {
        if self.present == self.reusable {
            return Arrivals::new();
        }
        let mut arrivals = self.full_pages();
        let depth = self.present / PAGE_TOKENS + arrivals.len();
        if depth * PAGE_TOKENS < self.reusable {
            arrivals.extend(self.partial_page(depth));
        }
        arrivals
    }

    fn full_pages(&self) -> Arrivals {
        let depths = self.present / PAGE_TOKENS..self.reusable.div_ceil(PAGE_TOKENS).min(self.keys.len() - 1);
        let parallel = depths.len().min(LOAD_BUFFERS);
        let end_of = |depth: usize| self.reusable.min((depth + 1) * PAGE_TOKENS);
        let sources = vec![OnceLock::new(); depths.len()];
        let (next, first_miss) = (AtomicUsize::new(depths.start), AtomicUsize::new(depths.end));
        let fetch_next = || {
            let depth = next.fetch_add(1, Relaxed);
            if depth >= first_miss.load(Relaxed) {
                return false;
            }
            match self.fetch(self.keys[depth + 1], depth, end_of(depth), parallel) {
                Some(tier) => sources[depth - depths.start].set(tier).is_ok(),
                None => {
                    first_miss.fetch_min(depth, Relaxed);
                    false
                }
            }
        };
        // Most look-ups miss at once, and those need no more threads.
        if fetch_next() {
            let fetch_all = || while fetch_next() {};
            thread::scope(|scope| {
                (1..parallel).for_each(|_| drop(thread::Builder::new().spawn_scoped(scope, fetch_all)));
                fetch_all();
            });
        }
        sources.iter().zip(depths).map_while(|(source, depth)| Some((*source.get()?, end_of(depth)))).collect()
    }

    fn partial_page(&self, depth: usize) -> Option<(Tier, usize)> {
        let (start, parent) = (depth * PAGE_TOKENS, self.keys[depth]);
        let wanted = &self.tokens[start..self.reusable.min(start + PAGE_TOKENS)];
        let host = self.shared.host.iter().filter_map(|host| host.note(parent, wanted[0]));
        let mut candidates: Vec<Content> = Vec::new();
        for content in host.chain(self.shelves.iter().filter_map(|shelf| shelf.note(parent, wanted[0]))) {
            let has_all = content.shared(wanted) == wanted.len();
            candidates.push(content);
            if has_all {
                break;
            }
        }
        candidates.sort_by_key(|content| Reverse(content.shared(wanted)));
        candidates.dedup();
        candidates.iter().find_map(|content| {
            let end = start + content.shared(wanted);
            (end > self.present.max(start)).then(|| self.fetch(content.key(), depth, end, 1))?.map(|tier| (tier, end))
        })
    }

    /// Puts the entry `key` into the page at `depth`, which brings the sequence to `end` tokens.
    fn fetch(&self, key: Key, depth: usize, end: usize, parallel: usize) -> Option<Tier> {
        let Shared { port, buffers, host, .. } = self.shared;
        let spared = end - self.present.max(depth * PAGE_TOKENS);
        let wanted = |traffic| !self.cancelled.load(Relaxed) && self.shared.worth_loading(traffic, spared, parallel);
        let start = Instant::now();
        if let Some((host, buffer)) =
            host.as_ref().filter(|host| wanted(&host.traffic)).and_then(|host| Some((host, host.get(key)?)))
        {
            port.write(self.pages[depth], buffer.page()).ok()?;
            host.traffic.record_load(port.page_bytes(), start.elapsed());
            return Some(Tier::Host);
        }
        for shelf in self.shelves.iter().filter(|shelf| wanted(&shelf.traffic)) {
            let mut buffer = buffers.take_for_load()?;
            let start = Instant::now();
            if shelf.get(key, buffer.sealed_mut()) {
                port.write(self.pages[depth], buffer.page()).ok()?;
                shelf.traffic.record_load(port.page_bytes(), start.elapsed());
                return Some(shelf.tier);
            }
        }
        None
    }

    /// Asks whether the remote store has the last of so many `pages`, which came from nearer tiers.
    fn look_for_gap(&self, pages: usize) {
        let Shared { shelves, gaps, .. } = self.shared;
        if let Some(remote) = shelves.iter().find(|shelf| shelf.tier == Tier::Remote)
            && let Some(last) = pages.checked_sub(1)
            && !gaps.was_sent_lately(self.keys[pages])
            && remote.lacks(self.keys[last], self.tokens[last * PAGE_TOKENS])
        {
            gaps.report(
                self.keys[pages],
                Gap { root: self.keys[0], tokens: self.tokens[..pages * PAGE_TOKENS].to_vec() },
            );
        }
    }

    /// Marks the full pages among the first `reused` tokens, and their notes, as wanted just now.
    fn touch(&self, reused: usize, opened: Stamp) {
        for depth in 0..reused.div_ceil(PAGE_TOKENS).min(self.keys.len() - 1) {
            let (key, note) = (self.keys[depth + 1], self.keys[depth].note(self.tokens[depth * PAGE_TOKENS]));
            self.shared.host.iter().for_each(|host| host.touch(key, opened.at_depth(depth)));
            for shelf in &self.shared.shelves {
                [key, note].into_iter().for_each(|key| shelf.touch(key, opened.at_depth(depth)));
            }
        }
    }
}
