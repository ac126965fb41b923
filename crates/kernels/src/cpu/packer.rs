//! What packing weights at load needs of the back end.

use super::isa::Isa;
use super::memory::Arena;
use super::panel_layout::PanelLayout;
use super::streaming::Streaming;
use super::thread_pool::ThreadPool;
use crate::Tensor;

pub struct Packer<'a> {
    pub isa: Isa,
    pub layout: PanelLayout,
    pub streaming: Streaming,
    /// Set when a quantized matrix is packed.
    pub quantized: &'a mut bool,
    pub pool: &'a mut ThreadPool,
    pub arena: &'a mut Arena,
}

/// A *stack* of matrices that have one shape, such as a layer's experts. A linear layer is a stack of one.
#[derive(Clone, Copy)]
pub struct Stack<'a, 't> {
    pub matrices: usize,
    pub outputs: usize,
    pub inputs: usize,
    /// Takes a matrix and an output, and gives that row. Outputs without one stay zero.
    pub row: &'a (dyn Fn(usize, usize) -> Option<Tensor<'t>> + Sync),
}
