//! The operations that every model is written against, in one trait for each job.

mod attention;
mod device;
mod experts;
mod kv_storage;
mod linear;
mod recurrent;
mod rows;
mod sampling;

pub use attention::{AttentionLayer, AttentionOps, HeadNorms, PositionScales, Rotary};
pub use device::{Ceilings, DeviceOps};
pub(crate) use experts::SigmoidScoring;
pub use experts::{Expert, ExpertBiases, ExpertLayer, ExpertOps, ExpertShape, Scoring};
pub use kv_storage::{KvStorage, PrefixPacker};
pub use linear::LinearOps;
pub use recurrent::{HeadWeights, KeyHeadOrder, RecurrentInputs, RecurrentOps, RecurrentWeights};
pub use rows::{Branch, Gating, Norm, RowOps};
pub use sampling::SamplingOps;

/// Rises whenever a CPU kernel or a model's code changes a bit of a result or the layout of a page, so that cached
/// pages are not reused. Every device's [`DeviceOps::arithmetic`] names it, since all of them run the same model code.
pub(crate) const ARITHMETIC_VERSION: u32 = 2;

/// A device that runs models in one [`Format`](crate::Format).
///
/// # Exactness
/// The bits of an output row depend on that row's inputs alone, under attention on the keys and values that it sees and
/// on their slots, and in a recurrent layer on its sequence's earlier inputs. They never depend on the other rows or
/// their number, on where a span starts or ends, on page ids, on what unseen slots hold, or on the thread count. A NaN
/// reaches every output that depends on it, and no other.
///
/// # Buffers
/// An operation sets the row count of the buffer that it writes, from the batch or from its input, and that count may
/// be zero. Operations may run asynchronously, in the order of their calls. A wrong width or an index out of range is
/// the caller's bug and may panic, but never touches memory out of bounds.
pub trait Backend: RowOps + LinearOps + AttentionOps + RecurrentOps + ExpertOps + SamplingOps {}

impl<B: RowOps + LinearOps + AttentionOps + RecurrentOps + ExpertOps + SamplingOps> Backend for B {}
