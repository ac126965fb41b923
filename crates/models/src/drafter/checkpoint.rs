//! A drafter's files, found and checked against each other and against the target.

use std::sync::Arc;

use super::DrafterConfig;
use crate::json::Settings;
use crate::source::Source;
use crate::tensors::TensorList;
use crate::weights::Weights;
use crate::{DownloadProgress, Error, ModelSpec, Result};

pub(super) const MARKOV: [&str; 2] = ["markov_head.markov_w1", "markov_head.markov_w2"];
pub(super) const CONFIDENCE: &str = "confidence_head.proj";
/// Copies of what the target has, and the inverse of `d2t`.
const REDUNDANT: [&str; 6] =
    ["embed_tokens.weight", "lm_head.weight", "verifier_lm_head.weight", "verifier_norm.weight", "t2d", "d2t"];

/// A drafter on this machine that is known to fit its target. None of its weights is in memory yet.
#[derive(Debug, Clone)]
pub struct DrafterCheckpoint {
    pub(crate) config: DrafterConfig,
    pub(crate) weights: Weights,
    /// The token that each column of its logits stands for.
    pub(super) tokens: Vec<u32>,
}

impl DrafterCheckpoint {
    /// Opens a folder or a Hugging Face name. One that does not fit `target` is refused before its weights are fetched.
    pub(crate) fn open(
        drafter: &str,
        target_name: &str,
        target: &ModelSpec,
        progress: Option<Arc<dyn DownloadProgress>>,
    ) -> Result<Self> {
        let source = Source::find(drafter, progress)?;
        let config = DrafterConfig::read(&Settings::read(&source.required("config.json")?)?)?;
        if let Some(problem) = config.misfit(target) {
            return Err(Error::Misfit { drafter: drafter.to_owned(), target: target_name.to_owned(), problem });
        }
        let weights = Weights::open(drafter, source.weights()?)?;
        weights.check(config.tensors(), |name| REDUNDANT.contains(&name))?;

        let offsets = if config.has_own_head() { weights.integers("d2t")? } else { vec![0; config.vocab_size] };
        let token = |(offset, column): (&i64, i64)| u32::try_from(offset.checked_add(column)?).ok();
        let tokens: Vec<u32> = offsets.iter().zip(0..).map_while(token).collect();
        let in_range = tokens.last().is_some_and(|&last| (last as usize) < target.vocab_size);
        if tokens.len() != config.vocab_size || !in_range || !tokens.is_sorted_by(|a, b| a < b) {
            let problem = "d2t does not map the draft vocabulary to rising tokens of the target".to_owned();
            return Err(Error::Mismatched { model: drafter.to_owned(), problem });
        }
        Ok(Self { config, weights, tokens })
    }

    pub fn config(&self) -> &DrafterConfig {
        &self.config
    }
}

impl DrafterConfig {
    /// The weights that it does not share with the target.
    pub fn parameters(&self) -> usize {
        self.tensors().iter().map(|(_, shape)| shape.iter().product::<usize>()).sum()
    }

    pub(super) fn has_own_head(&self) -> bool {
        self.vocab_size < self.backbone.vocab_size
    }

    fn tensors(&self) -> Vec<(String, Vec<usize>)> {
        let (hidden, rank) = (self.backbone.hidden_size, self.markov_rank);
        let modules = [
            (true, "fc", vec![hidden, self.taps.len() * hidden]),
            (true, "hidden_norm", vec![hidden]),
            (true, "norm", vec![hidden]),
            (self.has_own_head(), "lm_head", vec![self.vocab_size, hidden]),
            (rank > 0, MARKOV[0], vec![self.backbone.vocab_size, rank]),
            (rank > 0, MARKOV[1], vec![self.vocab_size, rank]),
            (self.confidence_inputs > 0, CONFIDENCE, vec![1, self.confidence_inputs]),
        ];
        let weights = modules.into_iter().filter(|module| module.0);
        let weights = weights.map(|(_, module, shape)| (format!("{module}.weight"), shape));
        let bias = (self.confidence_inputs > 0).then(|| (format!("{CONFIDENCE}.bias"), vec![1]));
        let mut layers = TensorList::default();
        layers.layers("", &self.backbone);
        weights.chain(bias).chain(layers.tensors.into_iter().map(|tensor| (tensor.name, tensor.shape))).collect()
    }
}
