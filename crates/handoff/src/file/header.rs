//! What a context file says of itself. `docs/context-format.md` documents every field.

use rekindle_kernels::state::{MAX_STATE_CHUNK, RecurrentShape};
use rekindle_kernels::{Format, KvFormat};
use safetensors::Dtype;
use serde::{Deserialize, Serialize};

use crate::{Error, Method, Recipe, Result};

/// Rises with any change that an earlier release would misread. Every earlier version must still open.
const VERSION: u64 = 3;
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
    /// Files that are searched, and perhaps a conversation about them.
    Sections,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct KvHeader {
    /// The sender's name for its model, which is only a hint: the fingerprint decides.
    pub model: String,
    /// Of the weights, their config and any conversion, in hexadecimal.
    pub fingerprint: String,
    /// The hash of the sender's chat template, unless that was the checkpoint's own.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub chat_template: Option<String>,
    pub dtype: Dtype,
    /// How the sender's cache held the KV. The file has what that cache gave back, in `dtype`.
    #[serde(default, with = "CacheFormat", skip_serializing_if = "is_full")]
    pub cache_format: KvFormat,
    /// The shape of the full-attention layers. All of it is zero if there are none.
    pub layers: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    /// The tokens that the KV stands for.
    pub positions: usize,
    /// The tokens after those, which the receiver computes.
    pub recomputed: usize,
    /// The keys in all those layers and heads together.
    pub entries: usize,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub windows: Vec<WindowHeader>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub state: Option<StateHeader>,
}

/// The names that a [`KvFormat`] has in a file.
#[derive(Serialize, Deserialize)]
#[serde(remote = "KvFormat", rename_all = "snake_case")]
enum CacheFormat {
    Full,
    Q8,
}

fn is_full(format: &KvFormat) -> bool {
    *format == KvFormat::Full
}

/// A group of layers that attend to a sliding window.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct WindowHeader {
    pub window: usize,
    pub layers: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    /// The file has their KV for so many of its last positions.
    pub positions: usize,
}

/// The recurrent layers.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct StateHeader {
    pub kind: String,
    pub layers: usize,
    /// Each head has a matrix of `key_dim × value_dim`, which is empty for a convolution.
    pub heads: usize,
    pub key_dim: usize,
    pub value_dim: usize,
    /// So many of the last positions are not yet in the matrices.
    pub pending: usize,
    /// The file has the layers' inputs for so many of its last positions.
    pub inputs: usize,
    pub input_width: usize,
}

impl StateHeader {
    /// A matrix is stored in tiles of so many columns.
    pub(crate) const TILE_COLUMNS: usize = 16;
}

// A state goes into a file as it lies in a page, so another layout there would need a conversion here.
const _: () = assert!(StateHeader::TILE_COLUMNS == RecurrentShape::TILE_COLUMNS);

impl Header {
    /// It has the earliest version that can hold its content, so that as many releases as possible open it.
    pub fn new(recipe: Recipe, source: SourceKind, kv: Option<KvHeader>) -> Self {
        let version = if source == SourceKind::Sections { 3 } else { kv.as_ref().map_or(1, KvHeader::version) };
        Self { version, recipe, source, kv }
    }

    pub fn parse(json: &str) -> Result<Self> {
        #[derive(Deserialize)]
        struct Versioned {
            version: u64,
        }
        let wrong = |cause| Error::damaged(format!("its header is wrong ({cause})"));
        match serde_json::from_str::<Versioned>(json).map_err(wrong)?.version {
            1..=VERSION => {}
            0 => return Err(Error::damaged("it claims version 0")),
            newer => {
                let versions = format!("has format version {newer}, but this Rekindle reads up to {VERSION}");
                return Err(Error::Refused(format!("{versions}; upgrade Rekindle")));
            }
        }
        let header: Self = serde_json::from_str(json).map_err(wrong)?;
        let recipe = header.recipe.resolved().map_err(|cause| Error::damaged(format!("in its recipe, {cause}")))?;
        let needs_text_method = header.source == SourceKind::Sections && recipe.method != Method::Text;
        if (recipe.method == Method::Kv) != header.kv.is_some() || needs_text_method {
            return Err(Error::damaged("its method and its content disagree"));
        }
        if header.kv.as_ref().is_some_and(|kv| kv.version() > header.version) {
            return Err(Error::damaged(
                "it has windows, a state, a chat template or q8 KV, which its version does not know",
            ));
        }
        header.kv.iter().try_for_each(KvHeader::check)?;
        Ok(Self { recipe, ..header })
    }
}

impl KvHeader {
    /// Whether the weights of this `fingerprint` made it.
    pub fn is_for(&self, fingerprint: [u8; 32]) -> bool {
        self.fingerprint == blake3::Hash::from_bytes(fingerprint).to_string()
    }

    /// Whether a cache of this format may take the KV. Any cache can round KV that is whole, but rounded KV goes only to
    /// a receiver that has asked for that loss itself.
    pub fn serves_under(&self, cache_format: KvFormat) -> bool {
        is_full(&self.cache_format) || self.cache_format == cache_format
    }

    /// The length of the whole context.
    pub fn tokens(&self) -> usize {
        self.positions + self.recomputed
    }

    /// The share of the full-attention layers' keys that it has.
    pub fn kept_share(&self) -> f64 {
        if self.layers == 0 { 1.0 } else { self.entries as f64 / (self.heads() * self.tokens()) as f64 }
    }

    /// The bytes that the KV of the whole context takes in a cache.
    pub fn whole_bytes(&self) -> usize {
        self.decoded_bytes(self.heads() * self.tokens())
    }

    /// The bytes of the recurrent layers' state, which no recipe makes smaller.
    pub fn state_bytes(&self) -> usize {
        let Some(StateHeader { layers, heads, key_dim, value_dim, inputs, input_width, .. }) = self.state else {
            return 0;
        };
        layers * (heads * key_dim * value_dim * size_of::<f32>() + inputs * input_width * (self.dtype.bitsize() / 8))
    }

    /// The bytes of its windows, its state and so many `entries`. Counted in bits, they could overflow.
    pub(crate) fn decoded_bytes(&self, entries: usize) -> usize {
        self.elements(entries) * (self.dtype.bitsize() / 8) + self.state_bytes()
    }

    /// The numbers in its windows, and in so many `entries` of the full-attention layers.
    pub(crate) fn elements(&self, entries: usize) -> usize {
        let windows = self.windows.iter().map(|own| own.layers * own.kv_heads * own.positions * own.head_dim);
        2 * (entries * self.head_dim + windows.sum::<usize>())
    }

    fn version(&self) -> u64 {
        let only_full_layers = self.windows.is_empty() && self.state.is_none();
        if only_full_layers && self.chat_template.is_none() && is_full(&self.cache_format) { 1 } else { 2 }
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
        let shape = |layers, kv_heads, head_dim| {
            within("layers", layers, 1, 1 << 10)?;
            within("KV heads", kv_heads, 1, 1 << 10)?;
            within("dimensions in a head", head_dim, 2, 1 << 12)
        };
        within("positions", self.positions, 1, 1 << 24)?;
        within("recomputed positions", self.recomputed, 0, 1 << 24)?;
        within("groups of window layers", self.windows.len(), 0, 8)?;
        for window in &self.windows {
            shape(window.layers, window.kv_heads, window.head_dim)?;
            within("positions in a window", window.positions, 0, self.positions)?;
        }
        if let Some(state) = &self.state {
            within("recurrent layers", state.layers, 1, 1 << 10)?;
            within("recurrent heads", state.heads, 1, 1 << 10)?;
            within("key dimensions", state.key_dim, 0, 1 << 12)?;
            within("value dimensions", state.value_dim, 1, 1 << 16)?;
            within("pending tokens", state.pending, 0, self.positions.min(MAX_STATE_CHUNK - 1))?;
            within("recurrent inputs", state.inputs, 1, self.positions)?;
            within("values in a recurrent input", state.input_width, 1, 1 << 20)?;
        }
        if self.windows.is_empty() || [self.layers, self.kv_heads, self.head_dim, self.entries] != [0; 4] {
            shape(self.layers, self.kv_heads, self.head_dim)?;
            within("entries", self.entries, 1, self.heads() * self.positions)?;
        }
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_largest_sizes_that_pass_the_check_do_not_overflow() {
        let (layers, kv_heads, head_dim, positions) = (1 << 10, 1 << 10, 1 << 12, 1 << 24);
        let header = KvHeader {
            model: String::new(),
            fingerprint: String::new(),
            chat_template: None,
            dtype: Dtype::F32,
            cache_format: KvFormat::Full,
            layers,
            kv_heads,
            head_dim,
            positions,
            recomputed: positions,
            entries: layers * kv_heads * positions,
            windows: vec![WindowHeader { window: positions, layers, kv_heads, head_dim, positions }; 8],
            state: Some(StateHeader {
                kind: String::new(),
                layers,
                heads: kv_heads,
                key_dim: head_dim,
                value_dim: 1 << 16,
                pending: 0,
                inputs: positions,
                input_width: 1 << 20,
            }),
        };
        header.check().unwrap();
        assert_eq!(header.whole_bytes(), ((2 + 8) << 59) + (1 << 50) + (1 << 56));
    }
}
