//! Fills a sequence's pages from the lower tiers, on a fixed set of workers while other requests go on.
//!
//! Full pages are asked for by key, each from the nearest tier that has it. Where that chain ends, the tiers'
//! partial-page index leads to a page that holds at least some of the next tokens. A worker takes one page from a store
//! and then queues the rest, so a long load holds up no short one.

use std::cmp::Reverse;
use std::ops::Range;
use std::sync::Arc;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use rekindle_kernels::{PAGE_TOKENS, PageId};

use super::buffers::LOAD_BUFFERS;
use super::checked_store::CheckedStore;
use super::gaps::Gap;
use super::names::Entry;
use super::shared::Shared;
use super::workers::TaskQueue;
use crate::content::Content;
use crate::pending::Pending;
use crate::table::{Arrivals, Loading};
use crate::tier::Stamp;
use crate::{Key, Owner, OwnerId, PageTable, Tier};

/// Twice the pages that are read at once, which leaves workers for the index and for the host tier.
pub(super) const WORKERS: usize = 2 * LOAD_BUFFERS;

/// Starts the load, unless the device has all that is reusable. Either way the tiers learn that the prefix is in use.
pub(super) fn start(
    shared: &Arc<Shared>,
    queue: TaskQueue,
    table: &PageTable,
    tokens: &[u32],
    reusable: usize,
) -> Option<Loading> {
    let (loading, sender, cancelled) = Pending::new();
    let (root, present) = (table.root, table.public);
    let last = if present < reusable { reusable.div_ceil(PAGE_TOKENS).min(tokens.len() / PAGE_TOKENS) } else { 0 };
    let depths = present / PAGE_TOKENS..last;
    let mut load = Load {
        shared: shared.clone(),
        queue: queue.clone(),
        arrivals: sender,
        tokens: tokens.to_vec(),
        keys: Vec::new(),
        pages: table.pages.clone(),
        owner: table.owner.clone(),
        opened: table.opened,
        first: table.first,
        present,
        reusable,
        cancelled,
        sources: vec![OnceLock::new(); depths.len()],
        next: depths.start.into(),
        first_miss: depths.end.into(),
        depths,
    };
    queue.push(move || {
        load.keys = root.chain(&load.tokens);
        load.run();
    });
    (present < reusable).then_some(loading)
}

struct Load {
    shared: Arc<Shared>,
    queue: TaskQueue,
    arrivals: flume::Sender<Arrivals>,
    tokens: Vec<u32>,
    /// The root, and then the key of each full page: the page at depth `d` follows `keys[d]`.
    keys: Vec<Key>,
    pages: Vec<PageId>,
    owner: Option<Owner>,
    opened: Stamp,
    /// The depth of the table's first page.
    first: usize,
    /// The tokens that the device already had.
    present: usize,
    reusable: usize,
    cancelled: Arc<AtomicBool>,
    /// The full pages to ask for, and the tier that each came from.
    depths: Range<usize>,
    sources: Vec<OnceLock<Tier>>,
    /// The next depth that no task has taken, and the first that no tier had.
    next: AtomicUsize,
    first_miss: AtomicUsize,
}

impl Load {
    fn run(self) {
        // Most look-ups miss at once, and those need no more tasks.
        if self.fetch_next().is_none() {
            return self.finish();
        }
        let load = Arc::new(self);
        (1..load.parallel()).for_each(|_| load.clone().requeue());
        load.requeue();
    }

    fn requeue(self: Arc<Self>) {
        self.queue.clone().push(move || self.fetch_some());
    }

    /// Fetches pages up to the first that a store had. The last of the load's tasks to end finishes it.
    fn fetch_some(self: Arc<Self>) {
        while let Some(tier) = self.fetch_next() {
            if tier != Tier::Host {
                return self.requeue();
            }
        }
        if let Some(load) = Arc::into_inner(self) {
            load.finish();
        }
    }

    fn fetch_next(&self) -> Option<Tier> {
        let depth = self.next.fetch_add(1, Relaxed);
        if depth >= self.first_miss.load(Relaxed) {
            return None;
        }
        let Some(tier) = self.fetch(self.page(depth), depth, self.end_of(depth), self.parallel()) else {
            self.first_miss.fetch_min(depth, Relaxed);
            return None;
        };
        Some(*self.sources[depth - self.depths.start].get_or_init(|| tier))
    }

    fn finish(self) {
        let full_pages = self.sources.iter().zip(self.depths.clone());
        let mut arrivals: Arrivals =
            full_pages.map_while(|(source, depth)| Some((*source.get()?, self.end_of(depth)))).collect();
        let depth = self.depths.start + arrivals.len();
        if self.present.max(depth * PAGE_TOKENS) < self.reusable {
            arrivals.extend(self.partial_page(depth));
        }
        let reused = arrivals.last().map_or(self.present, |&(_, end)| end);
        let from_afar = arrivals.iter().any(|&(tier, _)| tier == Tier::Remote);
        // Before the answer, so that the pages which this sequence goes on to store cannot evict its own start.
        self.touch(reused);
        let _ = self.arrivals.send(arrivals);
        if !from_afar && !self.owner.as_ref().is_some_and(Owner::is_device_only) {
            self.look_for_gap(reused / PAGE_TOKENS);
        }
    }

    /// How many tasks fetch its pages at once.
    fn parallel(&self) -> usize {
        self.depths.len().min(LOAD_BUFFERS)
    }

    /// The sequence's reusable tokens up to the end of the page at `depth`.
    fn end_of(&self, depth: usize) -> usize {
        self.reusable.min((depth + 1) * PAGE_TOKENS)
    }

    /// The full page at `depth`.
    fn page(&self, depth: usize) -> Entry {
        Entry::page(&Content::new(self.keys[depth], &self.tokens[depth * PAGE_TOKENS..][..PAGE_TOKENS]))
    }

    fn owner_id(&self) -> Option<OwnerId> {
        self.owner.as_ref().map(Owner::id)
    }

    /// The tokens that need no computing once so many are `loaded`. A window stands for all the tokens before it too.
    fn spared(&self, loaded: usize) -> usize {
        loaded * self.reusable / (self.reusable - self.first * PAGE_TOKENS)
    }

    fn places(&self) -> impl Iterator<Item = (&CheckedStore, Option<OwnerId>)> {
        self.shared.places(self.owner_id(), self.spared(self.reusable - self.present))
    }

    fn partial_page(&self, depth: usize) -> Option<(Tier, usize)> {
        let (start, parent) = (depth * PAGE_TOKENS, self.keys[depth]);
        let wanted = &self.tokens[start..self.reusable.min(start + PAGE_TOKENS)];
        let host = self.shared.host.iter().filter_map(|host| host.latest_child(parent, wanted[0]));
        let mut candidates: Vec<Content> = Vec::new();
        for content in
            host.chain(self.places().filter_map(|(store, owner)| store.latest_child(owner, parent, wanted[0])))
        {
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
            (end > self.present.max(start))
                .then(|| self.fetch(Entry::page(content), depth, end, 1))?
                .map(|tier| (tier, end))
        })
    }

    /// Puts `entry` into the page at `depth`, which brings the sequence to `end` tokens.
    fn fetch(&self, entry: Entry, depth: usize, end: usize, parallel: usize) -> Option<Tier> {
        let spared = self.spared(end - self.present.max(depth * PAGE_TOKENS));
        let wanted =
            |traffic: &_| !self.cancelled.load(Relaxed) && self.shared.worth_loading(traffic, spared, parallel);
        self.shared.fetch(entry, self.pages[depth], self.places(), wanted)
    }

    /// Asks whether the remote store has the last of so many `pages`, which came from nearer tiers.
    fn look_for_gap(&self, pages: usize) {
        let Shared { stores, gaps, .. } = &*self.shared;
        if let Some(remote) = stores.iter().find(|store| store.tier == Tier::Remote)
            && let Some(last) = pages.checked_sub(1).filter(|&last| last >= self.first)
            && !gaps.was_sent_lately(self.keys[pages])
            && remote.lacks(self.owner_id(), self.keys[last], self.tokens[last * PAGE_TOKENS])
        {
            let tokens = self.tokens[..pages * PAGE_TOKENS].to_vec();
            let gap = Gap { root: self.keys[0], first: self.first, tokens, owner: self.owner.clone() };
            gaps.report(self.keys[pages], gap);
        }
    }

    /// Marks the full pages among the first `reused` tokens, and their index entries, as wanted just now. It does no I/O.
    fn touch(&self, reused: usize) {
        for depth in self.first..reused.div_ceil(PAGE_TOKENS).min(self.keys.len() - 1) {
            let parent = self.keys[depth];
            let (page, index) =
                (self.page(depth), Entry::index(parent, parent.index_key(self.tokens[depth * PAGE_TOKENS])));
            let stamp = self.opened.at_depth(depth);
            [page, index].into_iter().for_each(|entry| self.shared.touch(self.owner_id(), entry, stamp));
        }
    }
}
