//! The decision encoders: ModernBERT under a head that scores marked options, as Decision-1.0 and Laya lay it out.

mod checkpoint;
mod config;
mod family;
mod load;
mod network;
mod stream;
mod tensor_names;
mod weights;
mod yarn;

pub use checkpoint::{EncoderCheckpoint, RowTokens};
pub use config::EncoderConfig;
pub use family::{EncoderFamily, LayaSettings};
pub use network::Encoder;

/// The type of a question, which chooses an encoder's weights.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum QuestionType {
    Choice,
    /// Yes or no.
    Noul,
    Score,
}

impl QuestionType {
    pub const ALL: [Self; 3] = [Self::Choice, Self::Noul, Self::Score];

    /// As requests, prompts and tensor names spell it.
    pub fn name(self) -> &'static str {
        ["choice", "noul", "score"][self as usize]
    }
}
