//! The multi-token head among a checkpoint's tensors.

use std::ops::Range;
use std::sync::Arc;

use rekindle_kernels::Backend;
use rekindle_kernels::selection::{CANDIDATES, MAX_COLUMNS};

use crate::tensors::{EMBEDDING, HEAD, MtpTensors};
use crate::weights::Weights;
use crate::{Checkpoint, Error, ModelSpec, Result};

/// The rare tokens start and end at multiples of this, so that the rows around them fill whole tiles of a product.
const ROW_ALIGNMENT: usize = 64;

/// A checkpoint's own multi-token head, whose tensors are known to fit the model. None of them is in memory yet.
pub struct MtpCheckpoint {
    /// The model's, with the head's one layer in place of its own.
    pub spec: ModelSpec,
    /// Which of a sequence's state pages holds its last hidden states: the one after those of the model's layers.
    pub(super) state_page: usize,
    pub(super) tensors: MtpTensors,
    pub(super) weights: Weights,
    pub(super) model_weights: Arc<Weights>,
}

impl Checkpoint {
    /// Its multi-token head in Qwen3.5's layout, or `None` if its files have none, whatever its config says.
    pub fn mtp_head(&self) -> Result<Option<MtpCheckpoint>> {
        let (model, is_gguf) = (self.spec(), self.naming.is_gguf);
        let has_tensor = |names: [String; 2]| self.weights.contains(&names[usize::from(is_gguf)]);
        if !has_tensor(MtpTensors::projection_names(model)) {
            return Ok(None);
        }
        let unsupported = |what: &str| Error::Unsupported {
            what: format!("the multi-token head of {}, {what},", self.name()),
            instead: "--draft suffix",
        };
        if has_tensor(MtpTensors::second_layer_names(model)) {
            return Err(unsupported("which has several layers"));
        }
        if !(CANDIDATES..=MAX_COLUMNS).contains(&model.vocab_size) {
            return Err(unsupported(&format!("whose vocabulary is not of {CANDIDATES} to {MAX_COLUMNS} tokens")));
        }
        // The head is built like an attention layer of the model, and keeps its input among the recurrent states.
        let (Some((attention, _)), Some(_)) = (model.attention_layers().last(), model.recurrent_shape()) else {
            return Err(unsupported("which is not a Qwen3.5 model"));
        };
        let spec = ModelSpec { layers: vec![model.layers[attention].clone()], ..model.clone() };
        let (tensors, mut weights) = (MtpTensors::of(&spec, model), Weights::clone(&self.weights));
        self.naming.resolve(&tensors.list, &mut weights)?;
        let (state_page, model_weights) = (model.recurrent_layer_count(), self.weights.clone());
        Ok(Some(MtpCheckpoint { spec, state_page, tensors, weights, model_weights }))
    }
}

impl MtpCheckpoint {
    /// The tokens that a draft of common tokens leaves out, which spares it most of the output head.
    ///
    /// Byte-pair encoding numbers tokens in the order of their merges, so the first are the commonest in the text that it
    /// was trained on. The last are the control tokens.
    pub fn rare_tokens(&self) -> Range<usize> {
        let size = self.spec.vocab_size;
        let end = (size - size / 256) / ROW_ALIGNMENT * ROW_ALIGNMENT;
        (size * 2 / 5).next_multiple_of(ROW_ALIGNMENT).min(end)..end
    }

    /// The memory that its weights take on `backend`, with its copy of the output head's rows for common tokens.
    pub fn bytes_on<B: Backend>(&self, backend: &B) -> usize {
        let common_rows = [self.spec.vocab_size - self.rare_tokens().len(), self.spec.hidden_size];
        let own = self.tensors.list.tensors.iter().map(|own| self.weights.bytes_on(backend, &own.name, &own.shape));
        own.sum::<usize>() + self.model_weights.bytes_on(backend, self.output_head(), &common_rows)
    }

    /// Its name among the model's weights.
    pub(super) fn output_head(&self) -> &'static str {
        if self.spec.head.tied { EMBEDDING } else { HEAD }
    }
}
