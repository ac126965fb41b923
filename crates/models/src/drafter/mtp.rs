//! Qwen3.5's multi-token head: one attention layer that drafts a token in each pass.
//!
//! Its row for a token joins the token's embedding with the hidden state of the token before, and predicts the token
//! after. That hidden state is the target's, after its final norm, or else the head's own from the pass before.
//!
//! The row of the token at position `j` has slot `j`, so a page of keys and values depends only on the tokens up to its
//! end, and is cached like any other. Slot 0 has a hidden state of zeros, as in llama.cpp. The target's last hidden states
//! wait in a [token shift](rekindle_kernels::state::Recurrence::TokenShift), which is cached and rolled back with the
//! model's recurrent layers.

use std::slice;

use rekindle_kernels::multi_step::SequenceChain;
use rekindle_kernels::selection::{Blocks, Chain, Selection, Vocabulary};
use rekindle_kernels::state::RecurrentShape;
use rekindle_kernels::{Backend, Limits, Norm, RecurrentInputs, RecurrentWeights, Result};

use super::mtp_checkpoint::MtpCheckpoint;
use crate::Decoder;
use crate::decoder::{Caches, Layer, Loader, MixerScratch, Scratch};

/// A pass has one row for each chain.
const ONE_ROW: Blocks = Blocks { rows: 1, positions: 0..1 };

/// The tokens that a draft chooses from.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum DraftVocabulary {
    #[default]
    Whole,
    /// All but the [rare](MtpCheckpoint::rare_tokens) ones.
    Common,
}

pub struct MtpHead<B: Backend> {
    embedding: Input<B>,
    hidden: Input<B>,
    shift: TokenShift<B>,
    layer: Layer<B>,
    final_norm: Norm<B>,
    /// By [`DraftVocabulary`].
    outputs: [Output<B>; 2],

    /// The layer's input for the rows of the target's last batch. During a pass it is scratch.
    features: B::Floats,
    residual: B::Floats,
    /// The hidden states of the last pass, normed for the next.
    passed_on: B::Operand,
    mixer_scratch: MixerScratch<B>,
    scratch: Scratch<B>,
}

/// One of the two things that a row joins, with its columns of the matrix that joins them.
struct Input<B: Backend> {
    norm: Norm<B>,
    projection: B::Matrix,
}

/// What turns hidden states into tokens of one vocabulary.
struct Output<B: Backend> {
    /// `None` if the target's serves.
    head: Option<B::Matrix>,
    logits: B::Floats,
    selector: B::Selector,
}

struct TokenShift<B: Backend> {
    layer: B::RecurrentLayer,
    scratch: B::RecurrentScratch,
}

impl<B: Backend> MtpHead<B> {
    /// Packs the weights, with scratch for the target's batches within `limits`, and for passes of `chains` rows.
    pub fn load(backend: &mut B, checkpoint: &MtpCheckpoint, limits: Limits, chains: usize) -> crate::Result<Self> {
        let MtpCheckpoint { spec, state_page, tensors, weights, model_weights } = checkpoint;
        let (width, shape) = (spec.hidden_size, RecurrentShape::token_shift(spec.hidden_size));
        let mut loader = Loader::new(backend, weights, spec, limits.rows, chains)?;
        let projection = weights.map(&tensors.projection)?;
        let mut input = |norm: &str, first_column| -> crate::Result<_> {
            let projection = loader.backend.matrix(&[projection.columns(first_column, width)?.tensor()], None)?;
            Ok(Input { norm: loader.norm(norm)?, projection })
        };
        let (embedding, hidden) = (input(&tensors.embedding_norm, 0)?, input(&tensors.hidden_norm, width)?);
        let (layer, final_norm) =
            (Layer::load(&mut loader, 0, &tensors.layer, 1.0)?, loader.norm(&tensors.final_norm)?);

        let Loader { backend, mixer_scratch, scratch, .. } = loader;
        let shift = RecurrentWeights { shape, layer: *state_page, conv: &[], conv_bias: None, heads: None };
        let (whole, rare) = (0..spec.vocab_size, checkpoint.rare_tokens());
        let (common, head) = ([0..rare.start, rare.end..whole.end], model_weights.map(checkpoint.output_head())?);
        let parts = common.iter().filter(|rows| !rows.is_empty()).map(|rows| head.tensor().slice(rows.clone()));
        let common_head = backend.matrix(&Vec::from_iter(parts), None)?;
        Ok(Self {
            embedding,
            hidden,
            shift: TokenShift {
                layer: backend.recurrent_layer(shift)?,
                scratch: backend.recurrent_scratch(limits.rows, limits.outputs, shape)?,
            },
            layer,
            final_norm,
            outputs: [
                Output::new(backend, None, whole, chains)?,
                Output::new(backend, Some(common_head), common.into_iter().flatten(), chains)?,
            ],
            features: backend.floats(limits.rows, width)?,
            residual: backend.floats(limits.rows, width)?,
            passed_on: backend.operand(chains, width)?,
            mixer_scratch,
            scratch,
        })
    }

    /// Does what [`Decoder::forward`] does, and makes the head's input for each row. Every batch of the target must come
    /// this way, and each of its sequences has one more state page than the target has recurrent layers.
    pub fn forward_target(
        &mut self,
        backend: &mut B,
        batch: &B::Batch,
        target: &mut Decoder<B>,
        pages: &mut [B::Pages],
        states: &mut B::StatePages,
    ) -> Result<()> {
        let Self { embedding, hidden, shift, features, residual, scratch: Scratch { normed, .. }, .. } = self;
        let hidden_states = target.forward_to_hidden_states(backend, batch, pages, Some(states))?;
        backend.rms_norm_in_place(hidden_states, &hidden.norm)?;
        shift.apply(backend, batch, hidden_states, states, normed)?;
        backend.project(normed, &hidden.projection, features)?;
        target.embed(backend, batch, residual)?;
        embedding.add_to(backend, residual, normed, features)
    }

    /// Stores keys and values for the batch's slots, which takes neither the layer's attention nor its MLP. The batch's
    /// outputs name, row for row, rows of the target's last batch.
    pub fn store_features(&mut self, backend: &mut B, batch: &B::Batch, pages: &mut B::Pages) -> Result<()> {
        let Self { layer, features, residual, mixer_scratch, scratch, .. } = self;
        backend.gather(batch, features, residual)?;
        mixer_scratch.compute_angles(backend, batch)?;
        layer.store(backend, batch, residual, mixer_scratch, scratch, slice::from_mut(pages))
    }

    /// Computes the logits after one token of each sequence. The keys and values lie in slots that features overwrite.
    ///
    /// A draft's first pass is given the `states`, and its batch has a state span for each row that confirms nothing. In
    /// a later pass, the batch's outputs name, row for row, rows of the pass before.
    pub fn pass(
        &mut self,
        backend: &mut B,
        batch: &B::Batch,
        target: &Decoder<B>,
        pages: &mut B::Pages,
        states: Option<&mut B::StatePages>,
        vocabulary: DraftVocabulary,
    ) -> Result<()> {
        let Self { features: embedded, residual, passed_on, mixer_scratch, scratch, .. } = self;
        target.embed(backend, batch, embedded)?;
        match states {
            // What this logs is of no use, and the target's next step replaces it.
            Some(states) => self.shift.apply(backend, batch, embedded, states, &mut scratch.normed)?,
            None => backend.gather_operand(batch, passed_on, &mut scratch.normed)?,
        }
        backend.project(&scratch.normed, &self.hidden.projection, residual)?;
        self.embedding.add_to(backend, embedded, &mut scratch.normed, residual)?;

        mixer_scratch.compute_angles(backend, batch)?;
        self.layer.forward(
            backend,
            batch,
            residual,
            mixer_scratch,
            scratch,
            &mut Caches::new(slice::from_mut(pages)),
        )?;
        backend.rms_norm(residual, &self.final_norm, &mut scratch.normed)?;
        let Output { head, logits, .. } = &mut self.outputs[vocabulary as usize];
        backend.project(&scratch.normed, head.as_ref().unwrap_or(target.head()), logits)?;
        backend.rms_norm_in_place(residual, &self.final_norm)?;
        backend.rms_norm(residual, &self.hidden.norm, passed_on)
    }

    /// One row for each row of the last pass, which had this `vocabulary`.
    pub fn logits(&self, vocabulary: DraftVocabulary) -> &B::Floats {
        &self.outputs[vocabulary as usize].logits
    }

    /// Draws a token from each row of those logits.
    pub fn select(&mut self, backend: &mut B, vocabulary: DraftVocabulary, chains: &[Chain]) -> Result<Vec<Selection>> {
        let Output { selector, logits, .. } = &mut self.outputs[vocabulary as usize];
        backend.select(selector, logits, &ONE_ROW, chains)
    }

    /// The same in a multi-step decode, where each sequence's draft has `drafted` tokens so far.
    pub fn queue_drafts(
        &mut self,
        backend: &mut B,
        vocabulary: DraftVocabulary,
        chains: &[SequenceChain],
        drafted: usize,
    ) -> Result<()> {
        let Output { selector, logits, .. } = &mut self.outputs[vocabulary as usize];
        backend.queue_drafts(selector, logits, &ONE_ROW, chains, drafted)
    }
}

impl<B: Backend> Output<B> {
    fn new(backend: &mut B, head: Option<B::Matrix>, tokens: impl Iterator<Item = usize>, rows: usize) -> Result<Self> {
        let tokens = Vec::from_iter(tokens.map(|token| token as u32));
        let selector = backend.selector(Vocabulary { tokens: &tokens, shard_starts: &[], markov: None })?;
        Ok(Self { head, logits: backend.floats(rows, tokens.len())?, selector })
    }
}

impl<B: Backend> Input<B> {
    fn add_to(&self, backend: &mut B, rows: &B::Floats, normed: &mut B::Operand, out: &mut B::Floats) -> Result<()> {
        backend.rms_norm(rows, &self.norm, normed)?;
        backend.project_add(normed, &self.projection, out)
    }
}

impl<B: Backend> TokenShift<B> {
    fn apply(
        &mut self,
        backend: &mut B,
        batch: &B::Batch,
        rows: &B::Floats,
        states: &mut B::StatePages,
        out: &mut B::Operand,
    ) -> Result<()> {
        backend.recur(batch, &self.layer, RecurrentInputs { rows, per_head: None }, states, &mut self.scratch, out)
    }
}
