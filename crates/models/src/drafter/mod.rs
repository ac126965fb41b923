//! DSpark and DFlash drafters, written once for every back end.
//!
//! A drafter never reads tokens before the last. Its keys and values come from *features*: the target's residual
//! stream at a few depths. Over those, one pass drafts a whole block.

mod checkpoint;
mod config;

pub use checkpoint::DrafterCheckpoint;
use checkpoint::{CONFIDENCE, MARKOV};
pub use config::DrafterConfig;
use rekindle_kernels::run::LaneChain;
use rekindle_kernels::selection::{Chain, Drawn, Vocabulary};
use rekindle_kernels::{Backend, Norm, Result, Rotary, Tensor};

use crate::Decoder;
use crate::layer::{Layer, Loader, Stream};

/// A drafted token.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Drafted {
    pub drawn: Drawn,
    /// The drafter's own estimate that it is accepted, if all before it are. It does not depend on the token drawn.
    pub confidence: Option<f32>,
}

pub struct Drafter<B: Backend> {
    config: DrafterConfig,
    /// For each tap, its columns of the matrix that fuses the features.
    fusers: Vec<B::Matrix>,
    identity: Norm<B>,
    feature_norm: Norm<B>,
    layers: Vec<Layer<B>>,
    final_norm: Norm<B>,
    /// `None` if the target's serves.
    head: Option<B::Matrix>,
    rotary: Rotary<B>,
    selector: B::Selector,
    confidence: Option<Confidence<B>>,
    buffers: Buffers<B>,
}

/// A linear function of a row's hidden state and of the previous token's Markov embedding.
struct Confidence<B: Backend> {
    of_hidden: B::Matrix,
    /// Empty if the token plays no part.
    of_previous: Vec<f32>,
    logits: B::Floats,
}

struct Buffers<B: Backend> {
    /// For the rows of the target's last batch.
    features: B::Floats,
    angles: B::Floats,
    normed: B::Operand,
    qkv: B::Floats,
    gated: B::Operand,
    stream: Stream<B>,
    logits: B::Floats,
}

impl<B: Backend> Drafter<B> {
    /// Packs the weights, with room for the features of `rows` rows and for `chains` blocks, which have no more.
    pub fn load(backend: &mut B, checkpoint: &DrafterCheckpoint, rows: usize, chains: usize) -> crate::Result<Self> {
        let DrafterCheckpoint { config, weights, tokens } = checkpoint;
        let (backbone, block_rows) = (&config.backbone, chains * config.blocks.rows);
        let (hidden, attention) = (backbone.hidden_size, backbone.attention);
        let mut loader = Loader { backend, weights, config: backbone };
        let markov = if config.markov_rank > 0 {
            Some([loader.weight("", MARKOV[0])?, loader.weight("", MARKOV[1])?])
        } else {
            None
        };
        let markov = markov.as_ref().map(|both| both.each_ref().map(|matrix| matrix.tensor()));
        let has_confidence = config.confidence_inputs > 0;
        Ok(Self {
            fusers: fusers(&mut loader)?,
            feature_norm: loader.norm("", "hidden_norm")?,
            layers: (0..attention.layers)
                .map(|index| loader.layer("", index, config.masks[index]))
                .collect::<crate::Result<_>>()?,
            final_norm: loader.norm("", "norm")?,
            head: config.has_own_head().then(|| loader.linear("", &["lm_head"], false)).transpose()?,
            confidence: has_confidence.then(|| Confidence::load(&mut loader, markov, block_rows)).transpose()?,
            selector: backend.selector(Vocabulary { tokens, shard_starts: &[], markov })?,
            identity: Norm::identity(backend, hidden)?,
            rotary: Rotary::plain(backend, &backbone.rope.frequencies(attention.head_dim))?,
            buffers: Buffers {
                features: backend.floats(rows, hidden)?,
                angles: backend.floats(rows, attention.head_dim)?,
                normed: backend.operand(rows, hidden)?,
                qkv: backend.floats(rows, attention.qkv_width())?,
                gated: backend.operand(block_rows, backbone.mlp_size)?,
                stream: Stream::new(backend, rows, hidden, attention)?,
                logits: backend.floats(block_rows, config.vocab_size)?,
            },
            config: config.clone(),
        })
    }

    /// Takes what it needs of the target's residual stream after `depth` layers. See [`Decoder::forward_tapped`].
    pub fn tap(&mut self, backend: &mut B, depth: usize, residual: &B::Floats) -> Result<()> {
        let Buffers { features, normed, .. } = &mut self.buffers;
        for index in (0..self.fusers.len()).filter(|&index| self.config.taps[index] == depth) {
            let project = if index == 0 { B::project } else { B::project_add };
            backend.rms_norm(residual, &self.identity, normed)?;
            project(backend, normed, &self.fusers[index], features)?;
        }
        Ok(())
    }

    /// Stores keys and values for the batch's slots. Its outputs name, row for row, rows of the target's last batch.
    pub fn store_features(&mut self, backend: &mut B, batch: &B::Batch, pages: &mut B::Pages) -> Result<()> {
        let Buffers { features, angles, normed, qkv, stream, .. } = &mut self.buffers;
        backend.gather(batch, features, &mut stream.residual)?;
        backend.angles(batch, &self.rotary, angles)?;
        backend.rms_norm(&stream.residual, &self.feature_norm, normed)?;
        for layer in &self.layers {
            backend.project(normed, &layer.qkv, qkv)?;
            backend.rotate_and_store(batch, &layer.attention, qkv, angles, pages)?;
        }
        Ok(())
    }

    /// Computes the logits of a batch of blocks. Their keys and values lie in slots that features overwrite later.
    pub fn forward(
        &mut self,
        backend: &mut B,
        batch: &B::Batch,
        pages: &mut B::Pages,
        target: &Decoder<B>,
    ) -> Result<()> {
        let Buffers { angles, normed, qkv, gated, stream, logits, .. } = &mut self.buffers;
        backend.embed(batch, target.embedding(), 1.0, &mut stream.residual)?;
        backend.angles(batch, &self.rotary, angles)?;
        for layer in &self.layers {
            backend.rms_norm(&stream.residual, &layer.attention_norm, normed)?;
            backend.project(normed, &layer.qkv, qkv)?;
            backend.rotate_and_store(batch, &layer.attention, qkv, angles, pages)?;
            backend.attend(batch, &layer.attention, qkv, pages, &mut stream.attended)?;
            layer.finish(backend, stream, normed, gated)?;
        }
        backend.rms_norm(&stream.residual, &self.final_norm, normed)?;
        if let Some(Confidence { of_hidden, logits, .. }) = &mut self.confidence {
            backend.project(normed, of_hidden, logits)?;
        }
        backend.project(normed, self.head.as_ref().unwrap_or(target.head()), logits)
    }

    /// One row for each row of the last blocks, before the Markov bias.
    pub fn logits(&self) -> &B::Floats {
        &self.buffers.logits
    }

    /// Gives the lanes of a run their drafts, one from each of the last blocks.
    pub fn queue_drafts(&mut self, backend: &mut B, chains: &[LaneChain]) -> Result<()> {
        backend.queue_drafts(&mut self.selector, &self.buffers.logits, &self.config.blocks, chains)
    }

    /// Draws a chain from each of the last blocks. A chain ends before its first fault.
    pub fn select(&mut self, backend: &mut B, chains: &[Chain]) -> Result<Vec<Vec<Drafted>>> {
        let blocks = &self.config.blocks;
        let selections = backend.select(&mut self.selector, &self.buffers.logits, blocks, chains)?;
        let read = |head: &Confidence<B>| backend.read(&head.logits, chains.len() * blocks.rows);
        let of_hidden = self.confidence.as_ref().map(read).transpose()?.unwrap_or_default();

        let mut drafts = vec![Vec::<Drafted>::new(); chains.len()];
        for (index, (draft, selections)) in drafts.iter_mut().zip(selections.chunks(blocks.positions.len())).enumerate()
        {
            for (row, drawn) in blocks.positions.clone().zip(selections.iter().map_while(|selection| selection.ok())) {
                let previous = draft.last().map_or(chains[index].anchor, |last| last.drawn.token);
                let confidence = self.confidence.as_ref().map(|head| {
                    let logit =
                        of_hidden[index * blocks.rows + row] + head.of_previous.get(previous as usize).unwrap_or(&0.0);
                    1.0 / (1.0 + (-logit).exp())
                });
                draft.push(Drafted { drawn, confidence: confidence.filter(|confidence| !confidence.is_nan()) });
            }
        }
        Ok(drafts)
    }
}

fn fusers<B: Backend>(loader: &mut Loader<B>) -> crate::Result<Vec<B::Matrix>> {
    let (fc, hidden) = (loader.weight("", "fc")?, loader.config.hidden_size);
    let (values, taps) = (Vec::from_iter(fc.tensor().values()), fc.tensor().columns / hidden);
    let part = |tap| {
        let columns: Vec<f32> = values.chunks(hidden).skip(tap).step_by(taps).flatten().copied().collect();
        Ok(loader.backend.matrix(&[Tensor::from_f32(&columns, hidden)], None)?)
    };
    (0..taps).map(part).collect()
}

impl<B: Backend> Confidence<B> {
    fn load(loader: &mut Loader<B>, markov: Option<[Tensor; 2]>, rows: usize) -> crate::Result<Self> {
        let values = |part| {
            let mapped = loader.weights.map(&format!("{CONFIDENCE}.{part}"));
            mapped.map(|mapped| Vec::from_iter(mapped.tensor().values()))
        };
        let (weights, bias) = (values("weight")?, values("bias")?);
        let (of_hidden, of_embedding) = weights.split_at(loader.config.hidden_size);
        let of_previous = markov.filter(|_| !of_embedding.is_empty()).map_or(Vec::new(), |[w1, _]| {
            let dot = |token| w1.slice(token..token + 1).values().zip(of_embedding).map(|(a, b)| a * b).sum();
            (0..w1.rows).map(dot).collect()
        });
        Ok(Self {
            of_hidden: loader.backend.matrix(&[Tensor::from_f32(of_hidden, of_hidden.len())], Some(&bias))?,
            of_previous,
            logits: loader.backend.floats(rows, 1)?,
        })
    }
}
