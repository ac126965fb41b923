//! A device's memory, and how a step reaches it.

use crate::{Batch, Format, KvGroup, Limits, Result};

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

pub trait DeviceOps: Sized + Send + 'static {
    /// Constants in f32.
    type Vector: Send;
    /// Rows in f32: the residual stream, and the results of products.
    type Floats: Send;
    /// Rows as a product reads them: in f32, or rounded to the back end's format.
    type Operand: Send;
    /// A [`Batch`] as the device reads it, with whatever is recorded to run it faster.
    type Batch: Send;

    /// The processor or card and the kernels in use, for people: `NVIDIA H200`, `AMD EPYC, 2 threads, AVX2`.
    fn describe(&self) -> String;
    /// Names all that decides the bits of this back end's results and the layout of its pages: the format, the
    /// instruction set or the GPU and its libraries' versions, and the version of the kernels. Cache keys start from it.
    fn arithmetic(&self) -> String;
    /// The format of matrices, and of KV before any [`KvFormat`](crate::KvFormat) rounds it further.
    fn format(&self) -> Format;
    /// The bytes that can still be allocated on the device.
    fn free_memory(&self) -> Result<usize>;
    /// Measures the device, which takes about a second.
    fn measure_ceilings(&mut self) -> Result<Ceilings>;

    fn vector(&mut self, values: &[f32]) -> Result<Self::Vector>;
    /// A buffer for up to `rows` rows.
    fn floats(&mut self, rows: usize, width: usize) -> Result<Self::Floats>;
    /// A buffer for up to `rows` rows.
    fn operand(&mut self, rows: usize, width: usize) -> Result<Self::Operand>;
    /// A buffer for any batch within `limits` that has page tables for these `groups`.
    fn batch(&mut self, limits: Limits, groups: &[KvGroup]) -> Result<Self::Batch>;

    /// Does now what would otherwise slow the first step of each size within `limits`, for the matrices made so far.
    fn warm_up(&mut self, _limits: Limits) -> Result<()> {
        Ok(())
    }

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

    /// Waits for all earlier operations.
    fn wait(&mut self) -> Result<()> {
        Ok(())
    }

    /// The first `rows` rows of `x`, on the host.
    fn read(&mut self, x: &Self::Floats, rows: usize) -> Result<Vec<f32>>;
    /// The values of `x` at these rows and columns, on the host.
    fn read_at(&mut self, x: &Self::Floats, places: &[[u32; 2]]) -> Result<Vec<f32>>;
}
