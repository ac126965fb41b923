//! What the families with recurrent layers read alike.

use rekindle_kernels::state::{Recurrence, RecurrentShape};
use serde_json::Value;

use super::decoder::MAX_HEADS;
use super::keys::{self, Key};
use super::source::Config;
use crate::Result;
use crate::spec::{MAX_LAYERS, Mixer, ModelSpec, RecurrentSpec};

/// Far above any published model. It keeps products of sizes from overflowing.
const MAX_VALUE_WIDTH: usize = 1 << 20;

/// A family's names in `config.json` for the fields of a [`RecurrentShape`]. GGUF files have the same for all families.
pub(crate) struct StateKeys {
    pub key_heads: &'static str,
    pub key_dim: &'static str,
    pub value_heads: &'static str,
    pub value_dim: &'static str,
    pub taps: &'static str,
}

impl Config<'_> {
    /// Takes the layers of a multi-token prediction head out of a GGUF file's count of layers, and its lists by layer.
    pub fn leave_out_mtp_layers(&mut self) -> Result<()> {
        let Some(mtp_layers) = self.optional_size(keys::MTP_LAYERS, MAX_LAYERS)? else { return Ok(()) };
        let all_layers = self.size(keys::LAYERS, None, MAX_LAYERS)?;
        if mtp_layers >= all_layers {
            return Err(self.damaged(keys::MTP_LAYERS, "leaves the model no layer of its own"));
        }
        let own_layers = all_layers - mtp_layers;
        let by_layer = [keys::KV_HEADS, keys::INTERMEDIATE_SIZE, keys::RECURRENT_LAYERS];
        for key in by_layer {
            if self.is_list(key)? {
                let list: Vec<Value> = self.per_layer(key, all_layers)?.unwrap_or_default();
                self.set(key, &list[..own_layers]);
            }
        }
        self.set(keys::LAYERS, own_layers);
        Ok(())
    }

    /// A GGUF file may list a size by layer, with zeros for the layers that lack the part. Returns which layers lack
    /// it, and replaces the zeros, so that a [plain decoder](Self::plain_decoder) can be read.
    pub fn layers_without(&mut self, key: Key) -> Result<Option<Vec<bool>>> {
        if !(self.is_gguf() && self.is_list(key)?) {
            return Ok(None);
        }
        let sizes: Vec<usize> = self.per_layer(key, self.size(keys::LAYERS, None, MAX_LAYERS)?)?.unwrap_or_default();
        self.set(key, Vec::from_iter(sizes.iter().map(|&size| size.max(1))));
        Ok(Some(sizes.into_iter().map(|size| size == 0).collect()))
    }

    /// Whether each of so many `layers` has one of the `recurrent_types` in `layer_types`, if there is that list.
    pub fn listed_recurrent_layers(&self, layers: usize, recurrent_types: &[&str]) -> Result<Option<Vec<bool>>> {
        let is_recurrent = |kind: &str| match kind {
            "attention" | "full_attention" => Ok(false),
            _ if recurrent_types.contains(&kind) => Ok(true),
            _ => Err(self.unsupported_layer_type(keys::LAYER_TYPES, kind)),
        };
        let kinds = self.per_layer::<&str>(keys::LAYER_TYPES, layers)?;
        kinds.map(|kinds| kinds.into_iter().map(is_recurrent).collect()).transpose()
    }

    pub fn unsupported_layer_type(&self, key: Key, kind: &str) -> crate::Error {
        let what = format!("the layer type {kind:?} of {}", self.name(key));
        self.settings.unsupported(&what, "a model with only the family's usual kinds of layers")
    }

    /// Makes the layers for which `is_recurrent` is set `recurrent`. The others keep their mixers.
    pub fn apply_recurrent_layers(
        &self,
        spec: &mut ModelSpec,
        is_recurrent: &[bool],
        recurrent: RecurrentSpec,
    ) -> Result<()> {
        for (layer, _) in spec.layers.iter_mut().zip(is_recurrent).filter(|&(_, &is_recurrent)| is_recurrent) {
            layer.mixer = Some(Mixer::Recurrent(recurrent));
        }
        // The cache finds a sequence's states through the pages of its keys and values.
        if spec.attention_layers().next().is_none() {
            return Err(self.settings.unsupported("a model without any attention layer", "a hybrid that has one"));
        }
        Ok(())
    }

    /// A layer with matrices, and without biases.
    pub fn recurrent(&self, kind: Recurrence, names: StateKeys) -> Result<RecurrentSpec> {
        let (key_heads_key, key_dim_key) =
            (Key(names.key_heads, "ssm.group_count"), Key(names.key_dim, "ssm.state_size"));
        let (value_heads_key, values_key) =
            (Key(names.value_heads, "ssm.time_step_rank"), Key(names.value_dim, "ssm.inner_size"));
        let (key_heads, value_heads) =
            (self.size(key_heads_key, None, MAX_HEADS)?, self.size(value_heads_key, None, MAX_HEADS)?);
        if !value_heads.is_multiple_of(key_heads) {
            return Err(self.damaged(value_heads_key, format!("is not a multiple of {}", self.name(key_heads_key))));
        }
        let key_dim = self.size(key_dim_key, None, usize::MAX)?;
        if key_dim > RecurrentShape::MAX_KEY_DIM || !key_dim.is_multiple_of(RecurrentShape::TILE_COLUMNS) {
            return Err(self.unsupported(key_dim_key, "a model in which it is a multiple of 16, up to 256"));
        }
        // A GGUF file gives the width of all heads together.
        let heads_in_size = if self.is_gguf() { value_heads } else { 1 };
        let size = self.size(values_key, None, MAX_VALUE_WIDTH / value_heads * heads_in_size)?;
        if !size.is_multiple_of(heads_in_size * RecurrentShape::TILE_COLUMNS) {
            return Err(self.unsupported(values_key, "a model whose recurrent heads are a multiple of 16 wide"));
        }
        let (value_dim, taps) = (size / heads_in_size, self.taps(Key(names.taps, "ssm.conv_kernel"))?);
        let shape = RecurrentShape { kind, key_heads, key_dim, value_heads, value_dim, taps };
        Ok(RecurrentSpec { log_decay_rates: !self.is_gguf(), ..RecurrentSpec::plain(shape) })
    }

    /// A Mamba-2 layer. `conv_bias` and `projection_bias` are the switches' names in `config.json`.
    pub fn mamba2(&self, names: StateKeys, [conv_bias, projection_bias]: [&'static str; 2]) -> Result<RecurrentSpec> {
        self.refuse_time_step_limit()?;
        let has_conv_bias = !self.is_gguf() || self.has_layer_tensor("ssm_conv1d.bias");
        Ok(RecurrentSpec {
            conv_bias: self.get(Key::json(conv_bias))?.unwrap_or(has_conv_bias),
            projection_bias: self.flag(Key::json(projection_bias))?,
            ..self.recurrent(Recurrence::Mamba2, names)?
        })
    }

    /// The tokens that a convolution sees.
    pub fn taps(&self, key: Key) -> Result<usize> {
        match self.size(key, None, usize::MAX)? {
            taps @ 2..=RecurrentShape::MAX_TAPS => Ok(taps),
            _ => Err(self.unsupported(key, "a model whose convolutions see 2 to 8 tokens")),
        }
    }

    fn refuse_time_step_limit(&self) -> Result<()> {
        const LIMIT: Key = Key::json("time_step_limit");
        // Some configs give the largest number that JSON can spell.
        let is_infinite = |bound: &Value| {
            bound["__float__"] == "Infinity" || bound.as_f64().is_some_and(|bound| bound >= f32::MAX.into())
        };
        match self.get::<(f64, Value)>(LIMIT)? {
            Some((least, most)) if least > 0.0 || !is_infinite(&most) => {
                Err(self.unsupported(LIMIT, "a model that does not limit its time steps, with [0.0, Infinity]"))
            }
            _ => Ok(()),
        }
    }
}
