//! Launches a grouped product: each expert's matrix times the rows that were routed to it.

use super::matrices::{COUPLES, ExpertMatrices, Projection};
use super::parameters::{Lookahead, Product, Router, Staging};
use crate::cuda::buffers::Rows;
use crate::cuda::card::Card;
use crate::cuda::compile::{Target, Unit};
use crate::cuda::defines::{
    ExpertFeatures, GROUPED_LOADERS, GROUPED_TILES, MAX_STAGE_PANELS, MAX_STAGES, ROW_GRANULE, SELF_ROUTED_ROWS,
    max_slice_rows,
};
use crate::cuda::gating::KernelGating;
use crate::cuda::module::{Kernel, Module};
use crate::cuda::quant::form::PANEL_COLUMNS;
use crate::cuda::stream::{ByValue, Grid, Stream};
use crate::cuda::streamed::{ROW_BYTES, SWIZZLE_BYTES};
use crate::{Format, Result};

/// With fewer stages, multiplying waits for loads.
const MIN_STAGES: usize = 3;
/// How much of the next product's weights a block brings to L2. Memory supplies that much in the gap between the two.
const LOOKAHEAD_BYTES: usize = 64 << 10;

enum Kernels {
    /// In f32.
    Plain(Kernel),
    /// See grouped_product.cu.
    TensorCores { grouped: Kernel, routed: Kernel, max_rows: usize },
}

pub struct GroupedProduct {
    matrices: ExpertMatrices,
    kernels: Kernels,
    gating: KernelGating,
}

/// What both products of a layer are given.
#[derive(Clone, Copy)]
pub struct Routes {
    pub router: Router,
    /// Padding included.
    pub rows: usize,
}

impl GroupedProduct {
    pub fn new(
        stream: &Stream,
        target: Target,
        features: ExpertFeatures,
        matrices: ExpertMatrices,
        gating: KernelGating,
    ) -> Result<Self> {
        let kernels = if target.format == Format::F32 {
            Kernels::Plain(Module::load(stream.card, Unit::Routing(features), target)?.kernel("grouped_product_f32")?)
        } else {
            let module = Module::load(stream.card, Unit::GroupedProduct(matrices.form, features), target)?;
            Kernels::TensorCores {
                grouped: module.staged_kernel("grouped_product")?,
                routed: module.staged_kernel("routed_product")?,
                max_rows: max_slice_rows(target.hopper),
            }
        };
        Ok(Self { matrices, kernels, gating })
    }

    /// Whether it needs no launch of `route` before it.
    pub fn routes_itself(&self, Routes { router, rows }: Routes) -> bool {
        let pairs_fit_a_byte = rows * router.top_k as usize <= 1 << u8::BITS;
        rows <= SELF_ROUTED_ROWS && pairs_fit_a_byte && matches!(self.kernels, Kernels::TensorCores { .. })
    }

    /// # Safety
    /// The router's buffers are large enough for the routes' rows, and it has as many experts as the matrices. `x` has
    /// those rows, or for the down product one for each pair. `out` has one for each pair, in the width and
    /// format that the product writes.
    pub unsafe fn run(&self, stream: &Stream, routes: Routes, x: &Rows, out: &Rows, next: Option<&Self>) -> Result<()> {
        let ExpertMatrices { projection, weights, biases, tiles, tile_bytes, inner, .. } = &self.matrices;
        assert_eq!(x.stride, *inner);
        let product = ByValue(Product {
            weights: stream.address(weights.start(), 0),
            biases: biases.as_ref().map_or(0, |biases| stream.address(biases.memory.start(), 0)),
            x: stream.address(x.row(0), 0),
            out: stream.address(out.row(0), 0),
            tiles: *tiles as u32,
            tile_bytes: *tile_bytes as u32,
            inner: *inner as u32,
            out_row_bytes: out.row_bytes as u32,
            is_first: (*projection != Projection::Down).into(),
            gating: self.gating,
        });
        let router = ByValue(routes.router);
        match &self.kernels {
            Kernels::Plain(kernel) => {
                let grid = Grid::new([*tiles, routes.router.count as usize, 1], 32 * COUPLES);
                // SAFETY: the caller vouches for the buffers.
                unsafe { stream.launch(kernel, grid, &[&router, &product]) }
            }
            Kernels::TensorCores { grouped, routed, max_rows } => {
                let (staging, shared_bytes) = self.staging(stream.card, routes, *max_rows);
                let threads = 32 * GROUPED_TILES + GROUPED_LOADERS;
                let grid = Grid { blocks: [stream.card.processors, 1, 1], threads, shared_bytes };
                if !self.routes_itself(routes) {
                    // SAFETY: as above.
                    return unsafe { stream.launch(grouped, grid, &[&router, &product, &ByValue(staging)]) };
                }
                let next = ByValue(next.map(|next| next.lookahead(stream)).unwrap_or_default());
                // SAFETY: as above.
                unsafe { stream.launch(routed, grid, &[&router, &product, &ByValue(staging), &next, &routes.rows]) }
            }
        }
    }

    fn lookahead(&self, stream: &Stream) -> Lookahead {
        Lookahead {
            weights: stream.address(self.matrices.weights.start(), 0),
            expert_bytes: self.matrices.expert_bytes() as u32,
            block_bytes: LOOKAHEAD_BYTES as u32,
        }
    }

    /// The ring of a block, and all the shared memory that the block needs.
    fn staging(&self, card: &Card, routes: Routes, max_rows: usize) -> (Staging, usize) {
        let (Routes { router, rows }, routes_itself) = (routes, self.routes_itself(routes));
        let (experts, top_k) = (router.count as usize, router.top_k as usize);
        let panel_bytes = self.matrices.tile_bytes / (self.matrices.inner / PANEL_COLUMNS);
        let table_bytes = experts * (2 * size_of::<u32>() + if routes_itself { SELF_ROUTED_ROWS } else { 0 });
        let spare_bytes = SWIZZLE_BYTES + table_bytes;
        let stage_bytes = |rows: usize, panels: usize| {
            (panels * (rows * ROW_BYTES + GROUPED_TILES * panel_bytes)).next_multiple_of(SWIZZLE_BYTES)
        };
        let stages = |rows, panels| ((card.shared_bytes - spare_bytes) / stage_bytes(rows, panels)).min(MAX_STAGES);

        let slice_rows = if routes_itself {
            rows.next_multiple_of(8)
        } else {
            // Popular experts get several times the mean. A larger group is cut, and reads its weights again.
            let wanted = (3 * rows * top_k).div_ceil(experts).min(rows).min(max_rows);
            let choices = (1..=wanted.div_ceil(ROW_GRANULE)).rev().map(|granules| granules * ROW_GRANULE);
            choices.into_iter().find(|&rows| stages(rows, 1) >= MIN_STAGES).unwrap_or(ROW_GRANULE)
        };
        // Narrow steps gain more from long stages than from many.
        let wanted_stages = if routes_itself { MIN_STAGES } else { MIN_STAGES + 1 };
        let is_deep = |&panels: &usize| stages(slice_rows, panels) >= wanted_stages;
        let panels = [MAX_STAGE_PANELS, 2].into_iter().find(is_deep).unwrap_or(1);
        let (stages, stage_bytes) = (stages(slice_rows, panels), stage_bytes(slice_rows, panels));
        let staging = Staging {
            rows: slice_rows as u32,
            panels: panels as u32,
            stages: stages as u32,
            stage_bytes: stage_bytes as u32,
        };
        // Where two blocks fit, they pair up and leave other multiprocessors idle.
        (staging, (stages * stage_bytes + spare_bytes).max(card.shared_bytes / 2 + SWIZZLE_BYTES))
    }
}
