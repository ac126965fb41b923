//! The structures that the experts' kernels take. See routing.cu and grouped_product.cu.

use crate::cuda::gating::KernelGating;

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Router {
    pub logits: u64,
    pub scales: u64,
    pub live_rows: u64,
    pub weights: u64,
    pub groups: Groups,
    pub stride: u32,
    pub count: u32,
    pub top_k: u32,
    pub renormalize: u32,
    pub choice_bias: u64,
    pub epsilon: f32,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Groups {
    pub sizes: u64,
    pub pairs: u64,
    pub capacity: u32,
}

#[repr(C)]
pub struct Product {
    pub weights: u64,
    pub biases: u64,
    pub x: u64,
    pub out: u64,
    pub tiles: u32,
    pub tile_bytes: u32,
    pub inner: u32,
    pub out_row_bytes: u32,
    pub is_first: u32,
    pub gating: KernelGating,
}

#[repr(C)]
pub struct Staging {
    pub rows: u32,
    pub panels: u32,
    pub stages: u32,
    pub stage_bytes: u32,
}

#[derive(Default)]
#[repr(C)]
pub struct Lookahead {
    pub weights: u64,
    pub expert_bytes: u32,
    pub block_bytes: u32,
}
