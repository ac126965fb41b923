//! The operations that every model is written against.

use std::sync::Arc;

use crate::run::{Gained, Lane, LaneChain};
use crate::sampling::{Pick, SampleBatch};
use crate::selection::{Blocks, Chain, Selection, Vocabulary};
use crate::{AttentionShape, Batch, Format, Limits, Mask, PackedKv, PageCopy, PagePort, Result, SheetMap, Tensor};

/// Rises whenever a CPU kernel or a model's code changes a bit of a result or the layout of a page, so that cached
/// pages are not reused. Every device's [`Backend::arithmetic`] names it, since all of them run the same model code.
pub(crate) const ARITHMETIC_VERSION: u32 = 1;

/// The weights of an RMS norm: `x / sqrt(mean(x²) + epsilon) × gain`.
pub struct Norm<B: Backend> {
    pub gain: B::Vector,
    pub epsilon: f32,
}

impl<B: Backend> Norm<B> {
    /// Only turns rows into an operand. Its epsilon drowns the mean square, and its gain undoes that exactly.
    pub fn identity(backend: &mut B, width: usize) -> Result<Self> {
        const SCALE: f32 = (1u64 << 40) as f32;
        Ok(Self { gain: backend.vector(&vec![SCALE; width])?, epsilon: SCALE * SCALE })
    }
}

/// Norms of width `head_dim` that every query head and every key head passes before its rotation.
pub struct HeadNorms<B: Backend> {
    pub query: Norm<B>,
    pub key: Norm<B>,
}

/// The measured limits of a device, against which benchmarks report their share.
#[derive(Debug, Clone, Copy)]
pub struct Ceilings {
    /// Bytes a second, streaming through far more memory than the caches hold.
    pub read_bandwidth: f64,
    /// Floating-point operations a second, with the instructions that this format's products use.
    pub matrix_rate: f64,
    /// Bytes a second from pinned host memory, if the device has memory of its own.
    pub host_to_device: Option<f64>,
}

/// A device that runs models in one [`Format`].
///
/// # Exactness
/// The bits of an output row depend on that row's inputs alone, and under attention on the keys and values that it
/// sees and on their slots. They never depend on the other rows or their number, on where a span starts or ends, on
/// page ids, on what unseen slots hold, or on the thread count. A NaN reaches every output that depends on it, and
/// no other.
///
/// # Buffers
/// An operation sets the row count of the buffer that it writes, from the batch or from its input, and that count may
/// be zero. Operations may run asynchronously, in the order of their calls. A wrong width or an index out of range is
/// the caller's bug and may panic, but never touches memory out of bounds.
pub trait Backend: Sized + Send + 'static {
    /// The weights and bias of a linear layer, or an embedding table, laid out for this device.
    type Matrix: Send;
    /// The gate and up matrices of an MLP.
    type GatedMatrix: Send;
    /// Constants in f32.
    type Vector: Send;
    /// Rows in f32: the residual stream, and the results of products.
    type Floats: Send;
    /// Rows as a product reads them: in f32, or rounded to the back end's format.
    type Operand: Send;
    /// The page pool of one group, and its packed prefixes.
    type Pages: Send;
    /// A [`Batch`] as the device reads it, with whatever is recorded to run it faster.
    type Batch: Send;
    /// A drafter's vocabulary and Markov head.
    type Selector: Send;

    /// The processor or card and the kernels in use, for people: `NVIDIA H200`, `AMD EPYC, 2 threads, AVX2`.
    fn describe(&self) -> String;
    /// Names all that decides the bits of this back end's results and the layout of its pages: the format, the
    /// instruction set or the GPU and its libraries' versions, and the version of the kernels. Cache keys start from it.
    fn arithmetic(&self) -> String;
    /// The format of matrices and KV.
    fn format(&self) -> Format;
    /// The bytes that can still be allocated on the device.
    fn free_memory(&self) -> Result<usize>;
    /// Measures the device, which takes about a second.
    fn measure_ceilings(&mut self) -> Result<Ceilings>;

    /// Stacks `parts`, which have equally many columns, into one matrix of the back end's format. Quantized parts
    /// stay as they are, and may differ in their type, but cannot be stacked with floats.
    fn matrix(&mut self, parts: &[Tensor], bias: Option<&[f32]>) -> Result<Self::Matrix>;
    /// `gate` and `up` have the same shape, and the same type if they are quantized.
    fn gated_matrix(&mut self, gate: Tensor, up: Tensor) -> Result<Self::GatedMatrix>;
    fn vector(&mut self, values: &[f32]) -> Result<Self::Vector>;
    /// Room for up to `rows` rows.
    fn floats(&mut self, rows: usize, width: usize) -> Result<Self::Floats>;
    /// Room for up to `rows` rows.
    fn operand(&mut self, rows: usize, width: usize) -> Result<Self::Operand>;
    fn selector(&mut self, vocabulary: Vocabulary) -> Result<Self::Selector>;
    /// Room for any batch within `limits`.
    fn batch(&mut self, limits: Limits, shape: AttentionShape) -> Result<Self::Batch>;

    /// The memory that one page takes, padding included.
    fn page_bytes(&self, shape: AttentionShape) -> usize;
    /// A pool of `count` pages. Host memory is taken only as pages are first written.
    fn pages(&mut self, shape: AttentionShape, count: usize) -> Result<Self::Pages>;
    /// The way in and out of `pages` for other threads. It keeps the pool's memory alive.
    fn port(&mut self, pages: &Self::Pages) -> Result<Arc<dyn PagePort>>;
    /// How the bytes that pass through a port are laid out.
    fn sheet_map(&self, shape: AttentionShape) -> Result<SheetMap>;
    /// Makes the copies one after another, so a later one may overwrite an earlier one's source.
    fn copy_pages(&mut self, pages: &mut Self::Pages, copies: &[PageCopy]) -> Result<()>;
    /// Stores a packed prefix beside the pages and returns its id.
    fn add_packed(&mut self, pages: &mut Self::Pages, kv: &PackedKv) -> Result<u32>;
    fn remove_packed(&mut self, pages: &mut Self::Pages, id: u32) -> Result<()>;

    /// Loads `batch` into `loaded` and runs `operations` on it.
    ///
    /// The back end may record the operations and later replay them instead of calling `operations`. So for one
    /// `loaded`, they must be the same operations on the same buffers every time, and must not read results back.
    /// A batch with probes is never recorded.
    fn run(
        &mut self,
        batch: &Batch,
        loaded: &mut Self::Batch,
        operations: impl FnOnce(&mut Self, &Self::Batch) -> Result<()>,
    ) -> Result<()>;

    /// Looks up each token's row of `table`.
    fn embed(&mut self, batch: &Self::Batch, table: &Self::Matrix, out: &mut Self::Floats) -> Result<()>;
    /// For each row, the cosines and then the sines of its position times each frequency, that product taken in f32.
    fn angles(&mut self, batch: &Self::Batch, frequencies: &Self::Vector, out: &mut Self::Floats) -> Result<()>;
    fn rms_norm(&mut self, x: &Self::Floats, norm: &Norm<Self>, out: &mut Self::Operand) -> Result<()>;
    /// `out = x Wᵀ + bias`
    fn project(&mut self, x: &Self::Operand, weights: &Self::Matrix, out: &mut Self::Floats) -> Result<()>;
    /// `out += x Wᵀ + bias`
    fn project_add(&mut self, x: &Self::Operand, weights: &Self::Matrix, out: &mut Self::Floats) -> Result<()>;
    /// `out = silu(x Gateᵀ) × (x Upᵀ)`
    fn project_gated(&mut self, x: &Self::Operand, weights: &Self::GatedMatrix, out: &mut Self::Operand) -> Result<()>;

    /// Normalizes and rotates the queries and keys of `qkv`, and writes each row's keys and values to its slot.
    /// Afterwards `qkv` is good only for [`attend`](Self::attend) and [`weigh_keys`](Self::weigh_keys).
    ///
    /// Rotation pairs element `i` of a head with element `i + head_dim / 2`. A value that is not finite in the KV
    /// format is stored as zero and its head's key as NaN: rows that see the slot still fail, and kernels can give
    /// unseen slots a weight of zero without meeting `0 × NaN`.
    fn rotate_and_store(
        &mut self,
        batch: &Self::Batch,
        qkv: &mut Self::Floats,
        norms: Option<&HeadNorms<Self>>,
        angles: &Self::Floats,
        pages: &mut Self::Pages,
        layer: usize,
    ) -> Result<()>;

    /// `softmax(q Kᵀ / sqrt(head_dim)) V` for each query head, over the span's packed prefix and visible slots.
    fn attend(
        &mut self,
        batch: &Self::Batch,
        qkv: &Self::Floats,
        pages: &Self::Pages,
        layer: usize,
        mask: Mask,
        out: &mut Self::Operand,
    ) -> Result<()>;

    /// Gives `out` one list for each of the batch's probes, and appends to it this layer's weights, head by head.
    fn weigh_keys(
        &mut self,
        batch: &Self::Batch,
        qkv: &Self::Floats,
        pages: &Self::Pages,
        layer: usize,
        out: &mut Vec<Vec<u64>>,
    ) -> Result<()>;

    /// Copies the batch's output rows of `x`, which another batch may have written.
    fn gather(&mut self, batch: &Self::Batch, x: &Self::Floats, out: &mut Self::Floats) -> Result<()>;
    /// Copies the batch's output rows of `x`.
    fn gather_operand(&mut self, batch: &Self::Batch, x: &Self::Operand, out: &mut Self::Operand) -> Result<()>;

    /// Waits for all earlier operations.
    fn wait(&mut self) -> Result<()> {
        Ok(())
    }

    /// Replaces the contents of `picks` with a token from each of the first `requests.rows.len()` rows of `logits`, as
    /// [`sampling`](crate::sampling) defines it. It waits for all earlier operations.
    fn sample(&mut self, logits: &Self::Floats, requests: &SampleBatch, picks: &mut Vec<Pick>) -> Result<()>;
    /// Drafts at least one chain as [`selection`](crate::selection) defines it, and returns them one after another.
    fn select(
        &mut self,
        selector: &mut Self::Selector,
        logits: &Self::Floats,
        blocks: &Blocks,
        chains: &[Chain],
    ) -> Result<Vec<Selection>>;

    /// Starts a [run](crate::run). `requests` has each lane's first row, with neither mask nor draft, and the others are
    /// the [rows after](SampleBatch::row_after) it. Until the run is finished, nothing may be sampled or selected.
    fn start_run(&mut self, lanes: &[Lane], requests: &SampleBatch) -> Result<()>;
    /// Drafts for some lanes as [`select`](Self::select) does, without waiting.
    fn queue_drafts(
        &mut self,
        selector: &mut Self::Selector,
        logits: &Self::Floats,
        blocks: &Blocks,
        chains: &[LaneChain],
    ) -> Result<()>;
    /// Ends a step, without waiting: picks from the lanes' rows, which follow one another, and advances the lanes.
    fn queue_picks(&mut self, logits: &Self::Floats) -> Result<()>;
    /// Waits for the run, and returns what each lane has gained.
    fn finish_run(&mut self) -> Result<Vec<Vec<Gained>>>;

    /// The first `rows` rows of `x`, on the host.
    fn read(&mut self, x: &Self::Floats, rows: usize) -> Result<Vec<f32>>;
    /// The values of `x` at these rows and columns, on the host.
    fn read_at(&mut self, x: &Self::Floats, places: &[[u32; 2]]) -> Result<Vec<f32>>;
}
