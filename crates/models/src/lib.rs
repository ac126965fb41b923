//! Rekindle's models: finding and checking a [`Checkpoint`], its [`Tokenizer`] and [`ChatTemplate`], and the
//! [`Decoder`], [`Drafter`] and [`Encoder`] that run on any back end. This crate knows neither scheduling nor HTTP.

mod checkpoint;
mod config;
mod decoder;
mod drafter;
mod encoder;
mod error;
mod families;
mod fingerprint;
mod generation_config;
mod gguf;
mod hub;
mod json;
mod processor;
mod reasoning;
mod source;
mod spec;
mod stop_tokens;
mod storage;
mod template;
mod tensors;
mod tokenizer;
mod weights;

pub use checkpoint::Checkpoint;
pub use decoder::Decoder;
pub use drafter::{DraftVocabulary, Drafted, Drafter, DrafterCheckpoint, DrafterConfig, MtpCheckpoint, MtpHead};
pub use encoder::{Encoder, EncoderCheckpoint, EncoderConfig, EncoderFamily, LayaSettings, QuestionType, RowTokens};
pub use error::{Error, Result};
pub use generation_config::SamplingDefaults;
pub use gguf::local_path;
pub use hub::DownloadProgress;
pub use processor::Processor;
pub use reasoning::{Harmony, Marker, ReasoningFormat, ReasoningParser, Separated, Tags, Thinking, settled_before};
pub use spec::{
    AttentionSpec, ExpertsSpec, Ffn, HeadSpec, LayerSpec, Llama3Scaling, Mixer, ModelSpec, QueryScaling, RecurrentSpec,
    Rope, RopeScaling, RouterScoring, Yarn,
};
pub use storage::Storage;
pub use template::{
    CONSTRAINED_JSON, ChatTemplate, Conversation, ENABLE_THINKING, Frame, REASONING_EFFORT, Seam, python_json, spelled,
};
pub use tokenizer::Tokenizer;
