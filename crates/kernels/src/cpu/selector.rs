//! The steps of [`crate::selection`]. Each position reads the Markov matrix once, for all chains.

use std::ops::Range;
use std::sync::{Mutex, PoisonError};

use half::bf16;

use super::buffers::Floats;
use super::kernel::Kernel;
use super::markov::{PANEL, WORDS};
use super::memory::Region;
use super::thread_pool::ThreadPool;
use crate::Result;
use crate::selection::{Blocks, CANDIDATES, Chain, Selection, TILE, Vocabulary};

pub struct Selector {
    tokens: Vec<u32>,
    tiles: Vec<Range<usize>>,
    rank: usize,
    embeddings: Vec<bf16>,
    /// `W2` in panels, tile by tile.
    panels: Region,
}

impl Selector {
    pub(super) fn new(vocabulary: Vocabulary) -> Result<Self> {
        let (tiles, rank) = (vocabulary.tiles(), vocabulary.rank());
        let mut panels = Region::new(2 * tiles.len() * TILE * rank.max(1), "weights")?;
        let mut embeddings = Vec::new();
        if let Some([w1, w2]) = vocabulary.markov {
            embeddings.extend(w1.values().map(bf16::from_f32));
            let (halves, mut values) = (panels.get_mut::<u16>(0..tiles.len() * TILE * rank), w2.values());
            for column in tiles.iter().enumerate().flat_map(|(index, tile)| index * TILE..index * TILE + tile.len()) {
                let first = column / PANEL * PANEL * rank + column % WORDS * 2 + column % PANEL / WORDS;
                for (k, value) in values.by_ref().take(rank).enumerate() {
                    halves[first + k * PANEL] = bf16::from_f32(value).to_bits();
                }
            }
        }
        Ok(Self { tokens: vocabulary.tokens.to_vec(), tiles, rank, embeddings, panels })
    }

    pub(super) fn select(
        &self,
        kernel: &dyn Kernel,
        pool: &mut ThreadPool,
        logits: &Floats,
        blocks: &Blocks,
        chains: &[Chain],
    ) -> Vec<Selection> {
        let mut selected: Vec<Vec<Selection>> = vec![Vec::new(); chains.len()];
        for (index, position) in blocks.positions.clone().enumerate() {
            let embedding = |(chain, earlier): (&Chain, &Vec<Selection>)| {
                let previous = earlier.last().map_or(chain.anchor, |last| last.map_or(0, |drawn| drawn.token));
                self.embeddings[previous as usize * self.rank..][..self.rank].iter().map(|x| x.to_f32()).collect()
            };
            let embeddings: Vec<Vec<f32>> = chains.iter().zip(&selected).map(embedding).collect();
            let rows: Vec<_> = (0..chains.len()).map(|chain| logits.row(chain * blocks.rows + position)).collect();
            let best = self.best_keys(kernel, pool, &rows, &embeddings);
            for ((chain, selected), mut keys) in chains.iter().zip(&mut selected).zip(best) {
                keys.sort_unstable_by(|a, b| b.cmp(a));
                let candidate = |key: u64| (self.tokens[!(key as u32) as usize], value_of(key));
                selected.push(chain.draw(index, std::array::from_fn(|rank| candidate(keys[rank]))));
            }
        }
        selected.concat()
    }

    /// For each row, the keys of its candidates, in no order.
    fn best_keys(
        &self,
        kernel: &dyn Kernel,
        pool: &mut ThreadPool,
        rows: &[&[f32]],
        embeddings: &[Vec<f32>],
    ) -> Vec<Vec<u64>> {
        let best = Vec::from_iter(rows.iter().map(|_| Mutex::new(Vec::new())));
        pool.run(self.tiles.len(), |tile, scratch| {
            let (columns, [biases]) = (self.tiles[tile].clone(), scratch.split([rows.len() * TILE]));
            for first in (0..columns.len()).step_by(PANEL) {
                let start = (tile * TILE + first) / 2 * self.rank;
                let panel = self.panels.get(start..start + WORDS * self.rank);
                for (embedding, biases) in embeddings.iter().zip(biases.chunks_mut(TILE)) {
                    kernel.markov_bias(panel, embedding, &mut biases[first..first + PANEL]);
                }
            }
            for (index, (row, biases)) in rows.iter().zip(biases.chunks_mut(TILE)).enumerate() {
                for (x, &logit) in biases.iter_mut().zip(&row[columns.clone()]) {
                    *x = round(round(logit) + round(*x)).min(f32::INFINITY) + 0.0;
                }
                // Once a list is full, its last key is its worst. No other thread waits while this tile is searched.
                let lock = || best[index].lock().unwrap_or_else(PoisonError::into_inner);
                let least = lock().get(CANDIDATES - 1).copied().map_or(f32::NEG_INFINITY, value_of);
                let found = columns.clone().zip(&*biases).filter(|(_, x)| **x >= least).map(|(at, &x)| key_of(x, at));
                let mut found = Vec::from_iter(found);
                keep_best(&mut found);
                let mut keys = lock();
                keys.append(&mut found);
                keep_best(&mut keys);
            }
        });
        best.into_iter().map(|keys| keys.into_inner().unwrap_or_else(PoisonError::into_inner)).collect()
    }
}

/// If there are enough keys, keeps the candidates' with the worst of them last.
fn keep_best(keys: &mut Vec<u64>) {
    if keys.len() >= CANDIDATES {
        keys.select_nth_unstable_by(CANDIDATES - 1, |a, b| b.cmp(a));
        keys.truncate(CANDIDATES);
    }
}

fn round(x: f32) -> f32 {
    bf16::from_f32(x).to_f32()
}

/// Rises with `x`, and then as the column falls.
fn key_of(x: f32, column: usize) -> u64 {
    let bits = if x.is_sign_negative() { !x.to_bits() } else { x.to_bits() | 1 << 31 };
    u64::from(bits) << 32 | u64::from(!(column as u32))
}

fn value_of(key: u64) -> f32 {
    let bits = (key >> 32) as u32;
    f32::from_bits(if bits >> 31 == 0 { !bits } else { bits ^ 1 << 31 })
}
