//! DSpark and DFlash drafters, written once for every back end. A model's own multi-token head is in `mtp`.
//!
//! A drafter never reads tokens before the last. Its keys and values come from *features*: the target's residual
//! stream at a few depths. Over those, one pass drafts a whole block.

mod checkpoint;
mod config;
mod mtp;
mod mtp_checkpoint;

use std::slice;

pub use checkpoint::DrafterCheckpoint;
use checkpoint::{CONFIDENCE, MARKOV};
pub use config::DrafterConfig;
pub use mtp::{DraftVocabulary, MtpHead};
pub use mtp_checkpoint::MtpCheckpoint;
use rekindle_kernels::multi_step::SequenceChain;
use rekindle_kernels::selection::{Chain, Drawn, Vocabulary};
use rekindle_kernels::{Backend, Norm, Result, Tensor};

use crate::Decoder;
use crate::decoder::{Caches, Layer, Loader, MixerScratch, Scratch};
use crate::tensors::TensorList;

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
    residual: B::Floats,
    mixer_scratch: MixerScratch<B>,
    scratch: Scratch<B>,
    logits: B::Floats,
}

impl<B: Backend> Drafter<B> {
    /// Packs the weights, with scratch for the features of `rows` rows and for `chains` blocks, which have no more.
    pub fn load(backend: &mut B, checkpoint: &DrafterCheckpoint, rows: usize, chains: usize) -> crate::Result<Self> {
        let DrafterCheckpoint { config, weights, tokens } = checkpoint;
        let (backbone, block_rows) = (&config.backbone, chains * config.blocks.rows);
        let hidden = backbone.hidden_size;
        let mut loader = Loader::new(backend, weights, backbone, rows, block_rows)?;
        let markov = if config.markov_rank > 0 {
            Some([weights.map(&format!("{}.weight", MARKOV[0]))?, weights.map(&format!("{}.weight", MARKOV[1]))?])
        } else {
            None
        };
        let markov = markov.as_ref().map(|both| both.each_ref().map(|matrix| matrix.tensor()));
        let has_confidence = config.confidence_inputs > 0;
        let mut layers = Vec::new();
        for (index, tensors) in TensorList::default().layers("", backbone).iter().enumerate() {
            layers.push(Layer::load(&mut loader, index, tensors, 1.0)?);
            layers[index].attention().layer.mask = config.masks[index];
        }
        Ok(Self {
            fusers: fusers(&mut loader)?,
            feature_norm: loader.norm("hidden_norm.weight")?,
            layers,
            final_norm: loader.norm("norm.weight")?,
            head: config.has_own_head().then(|| loader.matrix("lm_head.weight")).transpose()?,
            confidence: has_confidence.then(|| Confidence::load(&mut loader, markov, block_rows)).transpose()?,
            selector: loader.backend.selector(Vocabulary { tokens, shard_starts: &[], markov })?,
            identity: Norm::identity(loader.backend, hidden)?,
            buffers: Buffers {
                features: loader.backend.floats(rows, hidden)?,
                residual: loader.backend.floats(rows, hidden)?,
                logits: loader.backend.floats(block_rows, config.vocab_size)?,
                mixer_scratch: loader.mixer_scratch,
                scratch: loader.scratch,
            },
            config: config.clone(),
        })
    }

    /// Takes what it needs of the target's residual stream after `depth` layers. See [`Decoder::forward_tapped`].
    pub fn tap(&mut self, backend: &mut B, depth: usize, residual: &B::Floats) -> Result<()> {
        let Buffers { features, scratch: Scratch { normed, .. }, .. } = &mut self.buffers;
        for index in (0..self.fusers.len()).filter(|&index| self.config.taps[index] == depth) {
            let project = if index == 0 { B::project } else { B::project_add };
            backend.rms_norm(residual, &self.identity, normed)?;
            project(backend, normed, &self.fusers[index], features)?;
        }
        Ok(())
    }

    /// Stores keys and values for the batch's slots. Its outputs name, row for row, rows of the target's last batch.
    pub fn store_features(&mut self, backend: &mut B, batch: &B::Batch, pages: &mut B::Pages) -> Result<()> {
        let Buffers { features, residual, mixer_scratch, scratch, .. } = &mut self.buffers;
        backend.gather(batch, features, residual)?;
        mixer_scratch.compute_angles(backend, batch)?;
        backend.rms_norm(residual, &self.feature_norm, &mut scratch.normed)?;
        for layer in &mut self.layers {
            layer.attention().store(backend, batch, &scratch.normed, mixer_scratch, slice::from_mut(pages))?;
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
        let Buffers { residual, mixer_scratch, scratch, logits, .. } = &mut self.buffers;
        let mut caches = Caches::new(slice::from_mut(pages));
        target.embed(backend, batch, residual)?;
        mixer_scratch.compute_angles(backend, batch)?;
        for layer in &self.layers {
            layer.forward(backend, batch, residual, mixer_scratch, scratch, &mut caches)?;
        }
        let normed = &mut scratch.normed;
        backend.rms_norm(residual, &self.final_norm, normed)?;
        if let Some(Confidence { of_hidden, logits, .. }) = &mut self.confidence {
            backend.project(normed, of_hidden, logits)?;
        }
        backend.project(normed, self.head.as_ref().unwrap_or(target.head()), logits)
    }

    /// One row for each row of the last blocks, before the Markov bias.
    pub fn logits(&self) -> &B::Floats {
        &self.buffers.logits
    }

    /// Gives the sequences of a multi-step decode their drafts, one from each of the last blocks.
    pub fn queue_drafts(&mut self, backend: &mut B, chains: &[SequenceChain]) -> Result<()> {
        backend.queue_drafts(&mut self.selector, &self.buffers.logits, &self.config.blocks, chains, 0)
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
    let (fc, hidden) = (loader.weights.map("fc.weight")?, loader.spec.hidden_size);
    let part = |tap| Ok(loader.backend.matrix(&[fc.columns(tap * hidden, hidden)?.tensor()], None)?);
    (0..fc.tensor().columns / hidden).map(part).collect()
}

impl<B: Backend> Confidence<B> {
    fn load(loader: &mut Loader<B>, markov: Option<[Tensor; 2]>, rows: usize) -> crate::Result<Self> {
        let values = |part| loader.weights.values(&format!("{CONFIDENCE}.{part}"));
        let (weights, bias) = (values("weight")?, values("bias")?);
        let (of_hidden, of_embedding) = weights.split_at(loader.spec.hidden_size);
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
