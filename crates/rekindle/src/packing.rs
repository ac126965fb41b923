//! How a document is packed.

use rekindle_handoff::Recipe;

use crate::{Codec, Method, Select};

/// Settings for [`Model::pack`](crate::Model::pack). The default is the whole KV, which loses nothing.
///
/// A value out of range, or one that the method has no use for, is refused when packing starts.
#[derive(Debug, Clone, Default)]
#[must_use]
pub struct Packing(pub(crate) Recipe);

impl Packing {
    /// What the receiver gets.
    pub fn method(mut self, method: Method) -> Self {
        self.0.method = method;
        self
    }

    /// Quantizes the KV to 8, 4, 3 or 2 bits.
    pub fn bits(mut self, bits: u8) -> Self {
        self.0.bits = Some(bits);
        self
    }

    /// Keeps this share of the KV, above 0 and at most 1.
    pub fn keep(mut self, share: f64) -> Self {
        self.0.keep = Some(share);
        self
    }

    /// How the share to keep is chosen. The default is [`Select::Replay`].
    pub fn select(mut self, select: Select) -> Self {
        self.0.select = Some(select);
        self
    }

    /// Leaves this share of the tokens, the last ones, for the receiver to compute on top of the kept KV.
    pub fn recompute(mut self, share: f64) -> Self {
        self.0.recompute = Some(share);
        self
    }

    /// Leaves the text out of a KV file, which then serves only the sender's weights.
    pub fn without_text(mut self) -> Self {
        self.0.no_text = true;
        self
    }

    /// The most tokens that a method which shortens the text leaves. The default is 512.
    pub fn budget(mut self, tokens: usize) -> Self {
        self.0.budget = Some(tokens);
        self
    }

    /// How a text method stores its text. The default is [`Codec::None`].
    pub fn codec(mut self, codec: Codec) -> Self {
        self.0.codec = Some(codec);
        self
    }

    /// The most passages of a digest that the receiver fetches for one question. The default is 6.
    pub fn max_lookups(mut self, passages: usize) -> Self {
        self.0.max_lookups = Some(passages);
        self
    }

    /// The most bytes in those passages together. The default is 2,000.
    pub fn max_fetch_bytes(mut self, bytes: usize) -> Self {
        self.0.max_fetch_bytes = Some(bytes);
        self
    }

    /// Keeps what this question needs.
    pub fn question(mut self, question: impl Into<String>) -> Self {
        self.0.question = Some(question.into());
        self
    }
}
