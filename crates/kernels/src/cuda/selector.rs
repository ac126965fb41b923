//! The selector on the card: one launch for each position, and one graph for the whole chain.

use std::collections::HashMap;

use bytemuck::{Pod, Zeroable};
use half::bf16;

use super::buffers::{Rows, padded_width};
use super::compile::{Target, Unit};
use super::defines::SELECTOR_THREADS;
use super::memory::{Memory, Pinned};
use super::module::{Kernel, Module};
use super::multi_step::MultiStepState;
use super::sample_request::token_or_fault;
use super::stream::{Argument, ByValue, Graph, Grid, Stream};
use crate::multi_step::SequenceChain;
use crate::selection::{Blocks, CANDIDATES, Chain, Draw, Drawn, MAX_CHAINS, MAX_DEPTH, Selection, TILE, Vocabulary};
use crate::{Result, Tensor};

/// See select.cu.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct DeviceChain {
    temperature: f32,
    anchor: u32,
    seed: [u32; 2],
    choice: u32,
    position: u32,
    by_ticket: u32,
    round: [u32; 2],
}

impl From<&Chain> for DeviceChain {
    fn from(&Chain { anchor, temperature, noise, draw }: &Chain) -> Self {
        let (by_ticket, round) = match draw {
            Draw::SharedNoise => (0, [0; 2]),
            Draw::Ticket { round } => (1, bytemuck::cast(round)),
        };
        let (seed, choice, position) = (bytemuck::cast(noise.seed), noise.choice, noise.position);
        Self { temperature, anchor, seed, choice, position, by_ticket, round }
    }
}

/// `Call` in select.cu.
#[repr(C)]
struct Call {
    addresses: [u64; 10],
    sizes: [u32; 8],
}

pub struct Selector {
    /// For 1, 2, 4, 8 and 16 chains.
    kernels: Vec<Kernel>,
    follow_chains: Kernel,
    take_drafts: Kernel,
    /// By the logits' address, the number of chains, and their rows.
    graphs: HashMap<(u64, usize, Blocks), Graph>,
    width: usize,
    tile_count: usize,
    embedding_count: usize,
    /// Padded with zeros.
    rank: usize,
    columns: Memory,
    embeddings: Memory,
    tiles: Memory,
    tokens: Memory,
    chains: Memory,
    previous: Memory,
    candidates: Memory,
    tiles_done: Memory,
    drawn: Pinned,
}

impl Selector {
    pub(super) fn new(stream: &Stream, target: Target, vocabulary: Vocabulary) -> Result<Self> {
        let module = Module::load(stream.card, Unit::Selection, target)?;
        let (tiles, rank) = (vocabulary.tiles(), padded_width(vocabulary.rank()));
        assert!(tiles.len() * CANDIDATES <= 1 << 16, "a key has 16 bits for its index");
        let (mut columns, mut embeddings) = (vec![0; tiles.len() * TILE * rank], Vec::new());
        if let Some([w1, w2]) = vocabulary.markov {
            embeddings = padded(w1, rank);
            let slots = tiles.iter().enumerate().flat_map(|(index, tile)| (0..tile.len()).map(move |at| (index, at)));
            for ((tile, column), row) in slots.zip(padded(w2, rank).chunks(rank)) {
                for (eighth, elements) in row.chunks(8).enumerate() {
                    columns[tile * TILE * rank + (eighth * TILE + column) * 8..][..8].copy_from_slice(elements);
                }
            }
        }
        let bounds: Vec<[u32; 2]> = tiles.iter().map(|tile| [tile.start as u32, tile.len() as u32]).collect();
        let constant = |bytes: &[u8]| stream.uploaded(bytes, "weights");
        let zeroed = |bytes| stream.zeroed(bytes, "the selector");
        let kernel = |power| module.kernel(&format!("select_{}", 1 << power));
        let selector = Self {
            kernels: (0..=MAX_CHAINS.ilog2()).map(kernel).collect::<Result<_>>()?,
            follow_chains: module.kernel("follow_chains")?,
            take_drafts: module.kernel("take_drafts")?,
            graphs: HashMap::new(),
            width: vocabulary.tokens.len(),
            tile_count: tiles.len(),
            embedding_count: vocabulary.markov.map_or(0, |[w1, _]| w1.rows),
            rank,
            columns: constant(bytemuck::cast_slice::<u16, _>(&columns))?,
            embeddings: constant(bytemuck::cast_slice(&embeddings))?,
            tiles: constant(bytemuck::cast_slice(&bounds))?,
            tokens: constant(bytemuck::cast_slice(vocabulary.tokens))?,
            chains: zeroed(MAX_CHAINS * size_of::<DeviceChain>())?,
            previous: zeroed(MAX_CHAINS * 4)?,
            candidates: zeroed(MAX_CHAINS * tiles.len() * CANDIDATES * 4)?,
            tiles_done: zeroed(4)?,
            drawn: Pinned::zeroed(stream.card, MAX_CHAINS * MAX_DEPTH * size_of::<Drawn>())?,
        };
        stream.wait().map(|()| selector)
    }

    pub(super) fn select(
        &mut self,
        stream: &Stream,
        logits: &Rows,
        blocks: &Blocks,
        chains: &[Chain],
    ) -> Result<Vec<Selection>> {
        self.upload(stream, chains.iter())?;
        self.replay(stream, logits, blocks, chains.len())?;
        stream.wait()?;
        let drawn: &[Drawn] =
            bytemuck::cast_slice(&self.drawn[..chains.len() * blocks.positions.len() * size_of::<Drawn>()]);
        Ok(drawn.iter().map(|&drawn| token_or_fault(drawn.token).map(|_| drawn)).collect())
    }

    pub(super) fn queue_drafts(
        &mut self,
        stream: &Stream,
        logits: &Rows,
        blocks: &Blocks,
        chains: &[SequenceChain],
        drafted: usize,
        multi_step: &MultiStepState,
    ) -> Result<()> {
        let (mut owners, count, depth) = (ByValue([0; MAX_CHAINS]), chains.len(), blocks.positions.len());
        for (index, own) in chains.iter().enumerate() {
            assert!(multi_step.sequence(own.sequence_id).rows > 1 + drafted);
            owners.0[index] = own.sequence_id as u32;
        }
        self.upload(stream, chains.iter().map(|own| &own.chain))?;
        // SAFETY: the chains have been uploaded, and their sequences exist.
        unsafe {
            stream.launch(
                &self.follow_chains,
                Grid::new([count, 1, 1], 1),
                &[&multi_step.progress, &owners, &drafted, &self.chains],
            )
        }?;
        self.replay(stream, logits, blocks, count)?;
        let drawn = ByValue(self.drawn.address());
        let arguments: [&dyn Argument; _] =
            [&multi_step.progress, &owners, &self.chains, &drawn, &drafted, &depth, &multi_step.tests];
        // SAFETY: no sequence takes more tokens than its chain has drawn, and each can hold them.
        unsafe { stream.launch(&self.take_drafts, Grid::new([count, 1, 1], 512), &arguments) }
    }

    fn upload<'a>(&self, stream: &Stream, chains: impl Iterator<Item = &'a Chain>) -> Result<()> {
        stream.upload(bytemuck::cast_slice(&Vec::from_iter(chains.map(DeviceChain::from))), self.chains.start())
    }

    /// Draws the first `count` of the chains that were uploaded.
    fn replay(&mut self, stream: &Stream, logits: &Rows, blocks: &Blocks, count: usize) -> Result<()> {
        let depth = blocks.positions.len();
        assert!((1..=MAX_CHAINS).contains(&count) && (1..=MAX_DEPTH).contains(&depth) && logits.width == self.width);
        assert!(blocks.positions.end <= blocks.rows && count * blocks.rows <= logits.capacity());
        let key = (logits.row(0).address(0), count, blocks.clone());
        if !self.graphs.contains_key(&key) {
            stream.begin_recording()?;
            let graph = self.launch(stream, logits, blocks, count).and(stream.end_recording())?;
            self.graphs.insert(key.clone(), graph);
        }
        stream.replay(&self.graphs[&key])
    }

    fn launch(&self, stream: &Stream, logits: &Rows, blocks: &Blocks, count: usize) -> Result<()> {
        let Self { columns, embeddings, tiles, tokens, chains, previous, candidates, tiles_done, .. } = self;
        let buffers = [columns, embeddings, tiles, tokens, &logits.memory, chains, previous, candidates, tiles_done];
        let mut addresses = [self.drawn.address(); 10];
        addresses.iter_mut().zip(buffers).for_each(|(address, memory)| *address = stream.address(memory.start(), 0));
        let (kernel, depth) = (&self.kernels[count.next_power_of_two().ilog2() as usize], blocks.positions.len());
        for index in 0..depth {
            let (first_row, embeddings) = (blocks.positions.start, self.embedding_count);
            let sizes = [self.rank, embeddings, logits.stride, count, blocks.rows, first_row, index, depth];
            let call = ByValue(Call { addresses, sizes: sizes.map(|size| size as u32) });
            // SAFETY: the buffers were made for the most chains and positions, and `replay` has checked the logits.
            unsafe { stream.launch(kernel, Grid::new([self.tile_count, 1, 1], SELECTOR_THREADS), &[&call]) }?;
        }
        Ok(())
    }
}

/// The rows in bf16, each filled up with zeros to `width`.
fn padded(matrix: Tensor, width: usize) -> Vec<u16> {
    let (mut rows, mut values) = (vec![0; matrix.rows * width], matrix.values());
    for row in rows.chunks_mut(width) {
        row[..matrix.columns].iter_mut().zip(&mut values).for_each(|(to, x)| *to = bf16::from_f32(x).to_bits());
    }
    rows
}
