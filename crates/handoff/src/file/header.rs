//! What a context file says of itself. `docs/context-format.md` documents every field.

use rekindle_kernels::Format;
use safetensors::Dtype;
use serde::{Deserialize, Serialize};

use crate::{Error, Recipe, Result};

/// Rises with any change that an earlier release would misread. Every earlier version must still open.
pub(crate) const VERSION: u64 = 1;
/// Over ten million tokens, which no model's context holds.
pub(crate) const MAX_TEXT_BYTES: usize = 64 << 20;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Header {
    pub version: u64,
    pub recipe: Recipe,
    pub source: SourceKind,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub kv: Option<KvHeader>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum SourceKind {
    Document,
    Conversation,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct KvHeader {
    /// The sender's name for its model, which is only a hint: the fingerprint decides.
    pub model: String,
    /// Of the weights, their config and any conversion, in hexadecimal.
    pub fingerprint: String,
    pub dtype: Dtype,
    pub layers: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    /// The tokens that the KV stands for.
    pub positions: usize,
    /// The tokens after those, which the receiver computes.
    pub recomputed: usize,
    /// The keys in all layers and heads together.
    pub entries: usize,
}

impl Header {
    pub fn parse(json: &str) -> Result<Self> {
        #[derive(Deserialize)]
        struct Versioned {
            version: u64,
        }
        let wrong = |cause| Error::damaged(format!("its header is wrong ({cause})"));
        match serde_json::from_str::<Versioned>(json).map_err(wrong)?.version {
            VERSION => {}
            0 => return Err(Error::damaged("it claims version 0")),
            newer => {
                let versions = format!("has format version {newer}, but this Rekindle reads up to {VERSION}");
                return Err(Error::Refused(format!("{versions}; upgrade Rekindle")));
            }
        }
        let header: Self = serde_json::from_str(json).map_err(wrong)?;
        let recipe = header.recipe.resolved().map_err(|cause| Error::damaged(format!("in its recipe, {cause}")))?;
        if (recipe.method == crate::Method::Kv) != header.kv.is_some() {
            return Err(Error::damaged("its method and its content disagree"));
        }
        header.kv.iter().try_for_each(KvHeader::check)?;
        Ok(Self { recipe, ..header })
    }
}

impl KvHeader {
    /// The length of the whole context.
    pub fn tokens(&self) -> usize {
        self.positions + self.recomputed
    }

    pub(crate) fn heads(&self) -> usize {
        self.layers * self.kv_heads
    }

    pub fn format(&self) -> Result<Format> {
        let format = Format::ALL.into_iter().find(|&format| dtype(format) == self.dtype);
        format.ok_or_else(|| Error::damaged(format!("it claims KV in {}", self.dtype)))
    }

    /// Bounds every size, far above any model's, so that no product of them overflows.
    fn check(&self) -> Result<()> {
        let within = |name: &str, size: usize, least: usize, most: usize| {
            let absurd = || Error::damaged(format!("it claims {size} {name}, outside {least} to {most}"));
            (least..=most).contains(&size).then_some(()).ok_or_else(absurd)
        };
        within("layers", self.layers, 1, 1 << 10)?;
        within("KV heads", self.kv_heads, 1, 1 << 10)?;
        within("dimensions in a head", self.head_dim, 2, 1 << 12)?;
        within("positions", self.positions, 1, 1 << 24)?;
        within("recomputed positions", self.recomputed, 0, 1 << 24)?;
        within("entries", self.entries, 1, self.heads() * self.positions)?;
        self.format().map(drop)
    }
}

pub(crate) fn dtype(format: Format) -> Dtype {
    match format {
        Format::F32 => Dtype::F32,
        Format::F16 => Dtype::F16,
        Format::Bf16 => Dtype::BF16,
    }
}
