//! Sequences that share pages, which a back end may attend to together: the rows keep the bits that they have alone.

use std::ops::Range;

use rekindle_kernels::{AttentionShape, Backend, Mask, NO_PAGE, PAGE_TOKENS, PageId};

use super::attention::{Case, LAYERS, Rig, Sequence, VOCABULARY, assert_same_bits};

const PAGES: PageId = 320;

/// Makes sequences that start with the pages of others, as a prefix cache does.
struct Tree<'a, B: Backend> {
    rig: Rig<'a, B>,
    rng: fastrand::Rng,
    free: Vec<PageId>,
    /// Each has stored all but the tokens of its span.
    leaves: Vec<(Sequence, Range<usize>)>,
}

impl<'a, B: Backend> Tree<'a, B> {
    fn new(backend: &'a mut B, [query_heads, kv_heads, head_dim]: [usize; 3], window: Option<usize>) -> Self {
        let shape = AttentionShape { layers: LAYERS, query_heads, kv_heads, head_dim };
        let case = Case { shape, norms: false, packed: false, window, pages: PAGES, seed: head_dim as u64 };
        let (mut rng, mut free) = (fastrand::Rng::with_seed(case.seed), Vec::from_iter(0..PAGES));
        rng.shuffle(&mut free);
        Self { rig: Rig::new(backend, case, Mask::causal_within(window)), rng, free, leaves: Vec::new() }
    }

    /// Shares the whole pages among the first `shared` tokens of `parent`, and stores `stored` tokens in all.
    fn branch(&mut self, parent: &Sequence, shared: usize, stored: usize, further: usize) -> Sequence {
        let (mut sequence, pages) = (parent.clone(), shared / PAGE_TOKENS);
        sequence.tokens.truncate(shared);
        sequence.tokens.resize_with(stored + further, || self.rng.u32(..VOCABULARY));
        sequence.table.truncate(pages);
        sequence.table.resize_with((stored + further).div_ceil(PAGE_TOKENS), || self.free.pop().unwrap());
        self.rig.store(&sequence, pages * PAGE_TOKENS..stored);
        sequence
    }

    fn root(&mut self, tokens: usize, packed: bool) -> Sequence {
        self.branch(&Sequence { tokens: Vec::new(), table: Vec::new(), packed }, 0, tokens, 0)
    }

    fn extended(&mut self, parent: &Sequence, tokens: usize) -> Sequence {
        self.branch(parent, parent.tokens.len(), tokens, 0)
    }

    /// For each count of `rows`, a sequence that goes on from `shared` tokens of `parent` for a while.
    fn add_leaves(&mut self, parent: &Sequence, shared: usize, rows: &[usize]) {
        for &rows in rows {
            let stored = shared + self.rng.choice([0, 0, 1, 30, 70, 300]).unwrap();
            let sequence = self.branch(parent, shared, stored, rows);
            self.leaves.push((sequence, stored..stored + rows));
        }
    }

    /// Runs the leaves alone, then all together, and then in random batches.
    fn check(&mut self, what: &str) {
        let alone = Vec::from_iter(self.leaves.iter().map(|(leaf, slots)| self.rig.step(&[(leaf, slots.clone())])));
        let all = Vec::from_iter(0..self.leaves.len());
        let decoding = Vec::from_iter(all.iter().copied().filter(|&leaf| self.leaves[leaf].1.len() == 1));
        let some = [2, all.len() / 2].map(|count| self.rng.choose_multiple(all.iter().copied(), count));
        for mut chosen in [all, decoding].into_iter().chain(some) {
            self.rng.shuffle(&mut chosen);
            let spans = Vec::from_iter(chosen.iter().map(|&leaf| (&self.leaves[leaf].0, self.leaves[leaf].1.clone())));
            let expected = Vec::from_iter(chosen.iter().flat_map(|&leaf| alone[leaf].clone()));
            assert_same_bits(&format!("{what}, leaves {chosen:?}"), &self.rig.step(&spans), &expected);
        }
    }
}

/// Query heads, KV heads and their width.
const HEADS: [[usize; 3]; 4] = [[8, 2, 128], [3, 3, 64], [7, 1, 24], [2, 1, 256]];
/// Decode rows, drafts and short prefills.
const MIXED_ROWS: [usize; 7] = [1, 1, 1, 1, 5, 8, 40];

pub fn nested_and_partly_shared_prefixes_change_no_bit<B: Backend>(backend: &mut B) {
    for heads in HEADS {
        let mut tree = Tree::new(backend, heads, None);
        let [system, unrelated] = [600, 300].map(|tokens| tree.root(tokens, false));
        let [document, other] = [2150, 1024].map(|tokens| tree.extended(&system, tokens));
        tree.add_leaves(&document, 2150, &MIXED_ROWS);
        tree.add_leaves(&document, 1300, &[1, 3]);
        tree.add_leaves(&other, 1024, &[1, 1, 130]);
        tree.add_leaves(&system, 600, &[1]);
        tree.add_leaves(&system, 200, &[1, 2]);
        tree.add_leaves(&unrelated, 300, &[1]);
        tree.check(&format!("{heads:?}"));
    }
}

pub fn many_streams_on_one_prefix_change_no_bit<B: Backend>(backend: &mut B) {
    for heads in &HEADS[..2] {
        let mut tree = Tree::new(backend, *heads, None);
        let document = tree.root(1100, false);
        tree.add_leaves(&document, 1100, &[1; 45]);
        tree.check(&format!("{heads:?}"));
    }
}

pub fn shared_packed_prefixes_change_no_bit<B: Backend>(backend: &mut B) {
    for heads in &HEADS[..3] {
        let mut tree = Tree::new(backend, *heads, None);
        let [packed, plain] = [true, false].map(|packed| tree.root(1100, packed));
        tree.add_leaves(&packed, 0, &MIXED_ROWS);
        tree.add_leaves(&packed, 1100, &[1, 1, 4]);
        tree.add_leaves(&plain, 1100, &[1, 1]);
        // The same pages without the packed prefix are other work.
        tree.add_leaves(&Sequence { packed: false, ..packed }, 1100, &[1]);
        tree.check(&format!("{heads:?}"));
    }
}

pub fn prefixes_shared_within_a_window_change_no_bit<B: Backend>(backend: &mut B) {
    for (heads, window) in HEADS.into_iter().zip([1200, 513, 700, 100]) {
        let mut tree = Tree::new(backend, heads, Some(window));
        let document = tree.root(1800, false);
        tree.add_leaves(&document, 1800, &MIXED_ROWS);
        tree.add_leaves(&document, 1536, &[1, 1, 1, 6]);
        tree.add_leaves(&document, 520, &[1, 1]);
        for (leaf, slots) in &mut tree.leaves {
            leaf.table[..(slots.start + 1).saturating_sub(window) / PAGE_TOKENS].fill(NO_PAGE);
        }
        tree.check(&format!("{heads:?} within {window}"));
    }
}
