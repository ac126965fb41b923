//! Runs planned steps on a device. It knows neither queues nor policy.

mod candidates;
mod device;
mod drafting;
mod encoder;
mod error;
mod executor;
mod multi_step;
mod options;
mod placement;
mod ranks;
mod runner;
mod states;
mod step;
mod tiers;
mod transfer;

pub use device::{Opened, load, measure_ceilings, open};
pub use drafting::{Block, DraftCapacity, DraftMethod};
pub use encoder::{EncoderExecutor, EncoderPlacement, load_encoder};
pub use error::Error;
pub use executor::{Executor, Loaded};
pub use multi_step::{MultiStepDecode, ScheduledSequence, SequenceSlots};
pub use options::{Device, Draft, Options, Verify};
pub use placement::{Capacity, Placement};
pub use rekindle_cache::PageOp;
pub use rekindle_models::{DraftVocabulary, Drafted};
pub use step::Step;
pub use transfer::{Export, Import, KvTransfer, PreparedPrefix, SequenceKv};
