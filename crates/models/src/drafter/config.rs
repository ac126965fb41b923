//! A drafter's `config.json`, in the layouts of DeepSpec, z-lab and speculators.

use rekindle_kernels::Mask;
use rekindle_kernels::selection::{Blocks, CANDIDATES, MAX_COLUMNS, MAX_DEPTH, MAX_RANK};

use crate::config::Config;
use crate::json::Settings;
use crate::weights::Quantization;
use crate::{Error, ModelSpec, Result, families};

const KINDS: &str = "a DSpark or DFlash drafter with Qwen3's layers";

#[derive(Debug, Clone, PartialEq)]
pub struct DrafterConfig {
    /// Its own layers, which are Qwen3's whatever the target's are.
    pub backbone: ModelSpec,
    /// For each of them, what the rows of a block see.
    pub(super) masks: Vec<Mask>,
    /// For each feature, how many of the target's layers the residual stream has passed. Rising.
    pub(crate) taps: Vec<usize>,
    /// The layers of the target that it was made for, if it says.
    pub(super) target_layers: Option<usize>,
    /// A block is the anchor and then mask tokens. Its `positions` are the rows that draft.
    pub blocks: Blocks,
    pub mask_token: u32,
    /// Below the target's if it has a head of its own for the commonest tokens.
    pub vocab_size: usize,
    /// 0 without a Markov head.
    pub(super) markov_rank: usize,
    /// The width of the confidence head's input, or 0 without one.
    pub(super) confidence_inputs: usize,
}

#[derive(Clone, Copy, PartialEq)]
enum Publisher {
    DeepSpec,
    ZLab,
    Speculators { dspark: bool },
}

impl DrafterConfig {
    pub(super) fn read(config: &Settings) -> Result<Self> {
        let publisher = Publisher::read(config)?;
        // z-lab keeps some keys in a section, which wins over the top level.
        let config = &config.with(config.get::<serde_json::Map<_, _>>("dflash_config")?.unwrap_or_default());
        let layers = &config.section("transformer_layer_config")?.unwrap_or_else(|| config.clone());
        let backbone = backbone(layers)?;
        refuse_unimplemented(config)?;

        let dspark = publisher == Publisher::Speculators { dspark: true };
        let from_anchor = config.get("sample_from_anchor")?.unwrap_or(dspark || publisher == Publisher::DeepSpec);
        let first = usize::from(!from_anchor);
        let rows = config.size("block_size", (publisher == Publisher::ZLab).then_some(16), MAX_DEPTH + first)?;
        if rows == first {
            return Err(config.damaged("block_size is 1, which leaves nothing to draft".into()));
        }
        let markov_rank = config.get("markov_rank")?.unwrap_or(if dspark { 256 } else { 0 });
        if markov_rank > MAX_RANK {
            return Err(config.unsupported("markov_rank", "a drafter whose rank is at most 512"));
        }
        if markov_rank > 0 && !matches!(config.get("markov_head_type")?, None | Some("vanilla")) {
            return Err(config.unsupported("markov_head_type", "a drafter whose Markov head is vanilla"));
        }
        let sees_markov = config.get("confidence_head_with_markov")?.unwrap_or(dspark);
        let confidence_inputs = match config.get("enable_confidence_head")?.unwrap_or(dspark) {
            true => backbone.hidden_size + if sees_markov { markov_rank } else { 0 },
            false => 0,
        };
        let vocab_size =
            config.size("draft_vocab_size", Some(backbone.vocab_size), backbone.vocab_size.min(MAX_COLUMNS))?;
        if vocab_size < CANDIDATES {
            return Err(config.damaged(format!("its vocabulary has fewer than {CANDIDATES} tokens")));
        }
        Ok(Self {
            masks: masks(config, layers, publisher, backbone.layers.len())?,
            taps: taps(config, publisher, backbone.layers.len())?,
            target_layers: config.get("num_target_layers")?,
            blocks: Blocks { rows, positions: first..rows },
            mask_token: config.require("mask_token_id")?,
            vocab_size,
            markov_rank,
            confidence_inputs,
            backbone,
        })
    }

    /// Why it cannot draft for `target`, if it cannot.
    pub(super) fn misfit(&self, target: &ModelSpec) -> Option<String> {
        let layers = target.layers.len();
        let sizes = [
            ("a hidden size of", self.backbone.hidden_size, target.hidden_size),
            ("a vocabulary of", self.backbone.vocab_size, target.vocab_size),
            ("a depth of", self.target_layers.unwrap_or(layers), layers),
        ];
        if let Some((what, own, targets)) = sizes.into_iter().find(|(_, own, targets)| own != targets) {
            return Some(format!("it was made for {what} {own}, not {targets}"));
        }
        if let Some(tap) = self.taps.last().filter(|&&tap| tap >= layers) {
            return Some(format!(
                "it reads the state after {tap} layers, and {layers} layers offer it after up to {}",
                layers - 1
            ));
        }
        (self.mask_token as usize >= target.vocab_size).then(|| "its mask_token_id is outside the vocabulary".into())
    }
}

impl Publisher {
    fn read(config: &Settings) -> Result<Self> {
        let classes: Vec<&str> = config.get("architectures")?.unwrap_or_default();
        match (config.get("speculators_model_type")?, &classes[..]) {
            (Some(kind @ ("dflash" | "dspark")), _) => Ok(Self::Speculators { dspark: kind == "dspark" }),
            (Some(_), _) => Err(config.unsupported("speculators_model_type", KINDS)),
            (None, ["Qwen3DSparkModel"]) => Ok(Self::DeepSpec),
            (None, ["DFlashDraftModel"]) => Ok(Self::ZLab),
            (None, other) => Err(Error::Unsupported { what: format!("drafting with {other:?}"), instead: KINDS }),
        }
    }
}

/// Reads the sizes as those of a Qwen3 model, without the keys whose meaning differs in a drafter.
fn backbone(layers: &Settings) -> Result<ModelSpec> {
    let cleared = ["layer_types", "is_causal", "use_sliding_window"];
    let settings = layers.with(cleared.map(|key| (key.to_owned(), serde_json::Value::Null)));
    if Quantization::read(&settings)?.is_some() {
        return Err(settings.unsupported("quantization_config", "a drafter in bf16, f16 or f32"));
    }
    families::QWEN3.spec(&mut Config::json(&settings)?)
}

fn refuse_unimplemented(config: &Settings) -> Result<()> {
    for key in ["input_embedding_scale", "output_multiplier"] {
        if config.get::<f64>(key)?.is_some_and(|factor| factor != 1.0) {
            return Err(config.unsupported(key, KINDS));
        }
    }
    Ok(())
}

fn masks(config: &Settings, layers: &Settings, publisher: Publisher, count: usize) -> Result<Vec<Mask>> {
    let kinds: Vec<&str> = layers.get("layer_types")?.unwrap_or_else(|| vec!["full_attention"; count]);
    if kinds.len() != count {
        return Err(config.damaged(format!("layer_types has {} entries for {count} layers", kinds.len())));
    }
    let mask = |kind| {
        let window = match kind {
            "full_attention" => None,
            "sliding_attention" => Some(layers.size("sliding_window", None, 1 << 24)? as u32),
            _ => return Err(layers.unsupported("layer_types", KINDS)),
        };
        let (reach, causal) = match publisher {
            Publisher::Speculators { .. } => {
                (window, window.is_some() && config.get("sliding_window_non_causal")? != Some(true))
            }
            _ => (window.map(|window| window - 1), config.get("is_causal")?.unwrap_or(window.is_some())),
        };
        let reach = reach.unwrap_or(u32::MAX);
        Ok(Mask { behind: reach, ahead: if causal { 0 } else { reach } })
    };
    kinds.into_iter().map(mask).collect()
}

fn taps(config: &Settings, publisher: Publisher, own_layers: usize) -> Result<Vec<usize>> {
    // speculators counts the embedding as 0, and the others as −1.
    let (key, shift) = match publisher {
        Publisher::Speculators { .. } => ("aux_hidden_state_layer_ids", 0),
        _ => ("target_layer_ids", 1),
    };
    let ids: Vec<i16> = match config.value(key) {
        None if publisher == Publisher::ZLab => {
            evenly_spaced(config.size("num_target_layers", None, 1 << 10)?, own_layers)
        }
        _ => config.require(key)?,
    };
    let taps: Option<Vec<usize>> = ids.iter().map(|&id| usize::try_from(i32::from(id) + shift).ok()).collect();
    let taps = taps.filter(|taps| !taps.is_empty() && taps.is_sorted());
    taps.ok_or_else(|| config.damaged(format!("{key} is {ids:?}, not a rising list of layers")))
}

/// z-lab's default, from the target's second layer to its third last.
fn evenly_spaced(target_layers: usize, count: usize) -> Vec<i16> {
    if count == 1 {
        return vec![target_layers as i16 / 2];
    }
    let id = |index| 1.0 + index as f64 * (target_layers as f64 - 4.0) / (count - 1) as f64;
    (0..count).map(|index| id(index).round_ties_even() as i16).collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn default_taps_are_those_of_the_published_drafters() {
        assert_eq!(super::evenly_spaced(36, 5), [1, 9, 17, 25, 33]);
        assert_eq!(super::evenly_spaced(40, 5), [1, 10, 19, 28, 37]);
    }
}
