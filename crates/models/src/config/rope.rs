//! Reads a rotary embedding's settings.

use super::keys::{self, Key};
use super::source::Config;
use crate::Result;
use crate::spec::{Llama3Scaling, Rope, RopeScaling, Yarn};

const OLD_KIND: Key = Key::json("rope_parameters.type");
const ROTATED_SHARE: Key = Key::json("rope_parameters.partial_rotary_factor");

impl Config<'_> {
    /// The rope of the layers with full attention, and of all others unless they have a [local](Self::local_rope) one.
    pub fn rope(&self, rotary_dim: usize) -> Result<Rope> {
        let plain = Rope::plain(self.positive(keys::ROPE_THETA)?.unwrap_or(10_000.0), rotary_dim);
        let pairs = rotary_dim / 2;
        let kind_key = if self.get::<&str>(keys::ROPE_TYPE)?.is_some() { keys::ROPE_TYPE } else { OLD_KIND };
        let kind: Option<&str> = self.get(kind_key)?;
        if self.has_tensor("rope_factors_long.weight") || matches!(kind, Some("longrope" | "su")) {
            return self.long_rope(plain);
        }
        let scaling = match kind {
            Some("yarn") => return self.yarn(plain),
            Some("llama3") if !self.is_gguf() => Some(RopeScaling::Llama3(self.llama3_scaling()?)),
            Some("proportional") if !self.is_gguf() => {
                let rotated = (self.positive(ROTATED_SHARE)?.unwrap_or(1.0) * pairs as f32) as usize;
                let factor = self.positive(keys::ROPE_FACTOR)?.unwrap_or(1.0);
                let divisor = |pair| if pair < rotated { factor } else { f32::INFINITY };
                Some(RopeScaling::Divisors((0..pairs).map(divisor).collect()))
            }
            // Ollama writes an empty name where the config has none.
            Some("default" | "none" | "") => {
                self.ignore(keys::ROPE_FACTOR);
                self.divisors(1.0, pairs)?
            }
            // In a GGUF file a factor alone is linear scaling.
            None | Some("linear") if self.is_gguf() => {
                self.divisors(self.positive_if_on(keys::ROPE_FACTOR)?.unwrap_or(1.0), pairs)?
            }
            None => None,
            Some("linear") => self.divisors(self.required(keys::ROPE_FACTOR)?, pairs)?,
            Some(_) => {
                let instead = "a model whose rope scaling is linear, llama3, yarn, longrope or none";
                return Err(self.unsupported(kind_key, instead));
            }
        };
        Ok(Rope { scaling, ..plain })
    }

    /// The unscaled rope that window layers have in some families.
    pub fn local_rope(&self, rotary_dim: usize) -> Result<Rope> {
        let kind = Key::json("rope_parameters.sliding_attention.rope_type");
        if !matches!(self.get(kind)?, None | Some("default")) {
            return Err(self.unsupported(kind, "a model whose window layers have no rope scaling"));
        }
        let theta = self.positive(keys::LOCAL_ROPE_THETA)?;
        let theta = theta.or(self.positive(Key::json("rope_local_base_freq"))?);
        Ok(Rope::plain(theta.unwrap_or(10_000.0), rotary_dim))
    }

    /// How many of a head's elements are rotated, in a family that may leave some out.
    pub fn partial_rotary_dim(&self, head_dim: usize) -> Result<usize> {
        let key = Key(ROTATED_SHARE.0, "rope.dimension_count");
        let rotary_dim = match self.get::<f64>(key)? {
            Some(count) if self.is_gguf() => count as usize,
            Some(share) => (share * head_dim as f64) as usize,
            None => head_dim,
        };
        if !(2..=head_dim).contains(&rotary_dim) || !rotary_dim.is_multiple_of(2) {
            return Err(self.damaged(key, format!("rotates {rotary_dim} of a head's {head_dim} elements")));
        }
        Ok(rotary_dim)
    }

    /// Linear scaling by `factor`, on top of the divisors that a GGUF file may hold.
    fn divisors(&self, factor: f32, pairs: usize) -> Result<Option<RopeScaling>> {
        let stored = self.tensor_list("rope_freqs.weight", pairs)?;
        let divisors = stored.or_else(|| (factor != 1.0).then(|| vec![1.0; pairs]));
        Ok(divisors.map(|divisors| RopeScaling::Divisors(divisors.iter().map(|divisor| divisor * factor).collect())))
    }

    fn llama3_scaling(&self) -> Result<Llama3Scaling> {
        let high_key = Key::json("rope_parameters.high_freq_factor");
        let scaling = Llama3Scaling {
            factor: self.required(keys::ROPE_FACTOR)?,
            low_turns: self.required(Key::json("rope_parameters.low_freq_factor"))?,
            high_turns: self.required(high_key)?,
            original_context: self.required(keys::ORIGINAL_CONTEXT)?,
        };
        if scaling.high_turns <= scaling.low_turns {
            return Err(self.damaged(high_key, "is not above low_freq_factor"));
        }
        Ok(scaling)
    }

    fn yarn(&self, plain: Rope) -> Result<Rope> {
        let beta = |key, usual| self.positive_if_on(key).map(|beta| beta.unwrap_or(usual));
        let yarn = Yarn {
            factor: self.required(keys::ROPE_FACTOR)?,
            beta_fast: beta(keys::YARN_BETA_FAST, 32.0)?,
            beta_slow: beta(keys::YARN_BETA_SLOW, 1.0)?,
            original_context: self.original_context()?,
            truncate: self.get(keys::YARN_TRUNCATE)?.unwrap_or(true),
        };
        let extrapolation = Key("rope_parameters.extrapolation_factor", "rope.scaling.yarn_ext_factor");
        if self.get::<f64>(extrapolation)?.is_some_and(|factor| factor != 1.0) {
            return Err(self.unsupported(extrapolation, "a model with YaRN's usual extrapolation"));
        }

        let magnitude_for = |mscale: f32| 1.0 + 0.1 * f64::from(mscale) * f64::from(yarn.factor.max(1.0)).ln();
        // llama.cpp stores only the second of these, and takes the first for one.
        let mscale_key = Key("rope_parameters.mscale", "rope.scaling.mscale");
        let mscale = if self.is_gguf() && !self.has(mscale_key) { Some(1.0) } else { self.positive_if_on(mscale_key)? };
        let mscale_all_dim = self.positive_if_on(keys::YARN_MSCALE_ALL_DIM)?;
        let usual = match mscale.zip(mscale_all_dim) {
            Some((mscale, all_dim)) => magnitude_for(mscale) / magnitude_for(all_dim),
            None => magnitude_for(1.0),
        };
        let given = self.positive(Key("rope_parameters.attention_factor", "rope.scaling.yarn_attn_factor"))?;
        Ok(Rope { scaling: Some(RopeScaling::Yarn(yarn)), magnitude: given.unwrap_or(usual as f32), ..plain })
    }

    /// transformers switches to the long table when a sequence outgrows the original context, which would make a
    /// token's keys depend on later tokens. Here the model's context length decides, as it does in llama.cpp.
    fn long_rope(&self, plain: Rope) -> Result<Rope> {
        let (pairs, original) = (plain.rotary_dim / 2, self.original_context()?);
        let stretch = self.required(keys::CONTEXT_LENGTH)? / original;
        let table = |key: Key, tensor: &str| -> Result<Vec<f32>> {
            let divisors = self.tensor_list(tensor, pairs)?.or(self.get(key)?).unwrap_or_default();
            if divisors.len() != pairs || !divisors.iter().all(|&divisor| divisor > 0.0 && divisor.is_normal()) {
                let name = if self.is_gguf() { tensor } else { key.0 };
                return Err(self.settings.damaged(format!("{name} is not {pairs} positive numbers")));
            }
            Ok(divisors)
        };
        let short = table(Key::json("rope_parameters.short_factor"), "rope_factors_short.weight")?;
        let long = table(Key::json("rope_parameters.long_factor"), "rope_factors_long.weight")?;

        let factor = f64::from(self.positive(keys::ROPE_FACTOR)?.unwrap_or(stretch).max(1.0));
        let usual = (1.0 + factor.ln() / f64::from(original).ln()).sqrt() as f32;
        let magnitude = self.positive(Key("rope_parameters.attention_factor", "rope.scaling.attn_factor"))?;
        let scaling = Some(RopeScaling::Divisors(if stretch > 1.0 { long } else { short }));
        Ok(Rope { scaling, magnitude: magnitude.unwrap_or(usual), ..plain })
    }

    fn original_context(&self) -> Result<f32> {
        self.positive(keys::ORIGINAL_CONTEXT)?.map_or_else(|| self.required(keys::CONTEXT_LENGTH), Ok)
    }

    fn required(&self, key: Key) -> Result<f32> {
        self.positive(key)?.ok_or_else(|| self.damaged(key, "is missing"))
    }
}
