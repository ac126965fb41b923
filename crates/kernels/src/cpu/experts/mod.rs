//! Mixtures of experts.
//!
//! A step's rows are sorted by expert, so that each expert multiplies whole tiles. All experts' gate and up products
//! are one job for the threads, and their down products another. A row sums its experts' outputs from the best down.

mod router;
mod routing;

use router::Router;
use routing::Routing;

use super::buffers::{Floats, Operand};
use super::kernel::Kernel;
use super::matmul::{add_to, write_gated};
use super::matrix::{GatedMatrix, Panels, row_among};
use super::packer::{Packer, Stack};
use super::panel_layout::PanelLayout;
use super::tasks::{Inputs, rows_per_task};
use super::thread_pool::ThreadPool;
use crate::{ExpertLayer, ExpertShape, Gating, Result, Tensor};

/// A layer's experts, as two stacks of matrices.
pub struct Experts {
    shape: ExpertShape,
    /// The panels of a [`GatedMatrix`], or without `gating` those of the ups alone.
    gate_up: Panels,
    down: Panels,
    /// For each expert, those of `gate_up` in the order of its panels, and those of `down`.
    biases: Option<Vec<[Vec<f32>; 2]>>,
    /// `None` for experts without gates.
    gating: Option<Gating>,
    router: Router,
}

/// A step's routes, and the rows that pass along them, sorted by expert.
pub struct ExpertScratch {
    shape: ExpertShape,
    routing: Routing,
    inputs: Operand,
    gated: Operand,
    outputs: Floats,
    pub(super) experts_read: u64,
}

impl ExpertScratch {
    pub(super) fn new(layout: PanelLayout, rows: usize, shape: ExpertShape) -> Result<Self> {
        let places = Routing::most_places(rows, shape, layout.tile_rows);
        Ok(Self {
            shape,
            routing: Routing::new(rows, shape)?,
            inputs: Operand::new(layout, places, shape.hidden_size)?,
            gated: Operand::new(layout, places, shape.intermediate_size)?,
            outputs: Floats::new(places, shape.hidden_size)?,
            experts_read: 0,
        })
    }
}

impl Experts {
    pub(super) fn pack(packer: &mut Packer, layer: ExpertLayer) -> Result<Self> {
        layer.assert_consistent();
        let (ExpertLayer { shape, experts, gating, .. }, lanes) = (layer, packer.layout.lanes);
        let pairs: Option<Vec<_>> = experts.iter().map(|expert| Some([expert.gate?, expert.up])).collect();
        let gate_up = match &pairs {
            Some(pairs) => GatedMatrix::pack(packer, pairs)?.panels,
            None => pack_stack(packer, &Vec::from_iter(experts.iter().map(|expert| expert.up)))?,
        };
        let down = pack_stack(packer, &Vec::from_iter(experts.iter().map(|expert| expert.down)))?;
        let biases = experts.iter().map(|expert| {
            let biases = expert.biases?;
            let interleaved = (0..2 * shape.intermediate_size.next_multiple_of(lanes)).map(|output| {
                let (part, row) = GatedMatrix::source(output, lanes);
                [biases.gate, biases.up][part].get(row).copied().unwrap_or(0.0)
            });
            Some([interleaved.collect(), biases.down.to_vec()])
        });
        let gating = pairs.is_some().then_some(gating);
        Ok(Self { shape, gate_up, down, biases: biases.collect(), gating, router: Router::new(layer) })
    }

    /// Routes the rows of `x`, and leaves the output of each route in `scratch`.
    pub(super) fn run(
        &self,
        kernel: &dyn Kernel,
        pool: &mut ThreadPool,
        x: &Operand,
        logits: &Floats,
        scratch: &mut ExpertScratch,
    ) {
        assert!(scratch.shape == self.shape && logits.rows == x.rows, "the buffers have another shape");
        let ExpertScratch { routing, inputs, gated, outputs, experts_read, .. } = scratch;
        routing.route(kernel, pool, &self.router, logits);
        *experts_read += routing.assignments.len().saturating_sub(self.router.last_is_shared.into()) as u64;
        inputs.reset(routing.rows.len(), x.width);
        gated.reset(inputs.rows, self.shape.intermediate_size);
        outputs.reset(inputs.rows, x.width);
        let (routing, gated, outputs) = (&*routing, &*gated, &*outputs);
        let add_bias = |product: usize, place: usize, first: usize, sums: &mut [f32]| {
            if let Some(biases) = &self.biases {
                add_to(sums, &biases[routing.experts[place]][product][first..]);
            }
        };

        let inputs =
            Inputs { operand: inputs, assignments: &routing.assignments, gathered_from: Some((x, &routing.rows)) };
        self.gate_up.multiply_assigned(kernel, pool, inputs, &|place, first, sums| {
            add_bias(0, place, first, sums);
            // SAFETY: each row and column of the product is finished once.
            let out = unsafe { gated.claim(place) };
            if let Some(gating) = self.gating {
                write_gated(kernel, gating, first, sums, out);
            } else {
                kernel.squared_relu(sums);
                kernel.write_inputs(&sums[..sums.len().min(gated.width - first)], first, out);
            }
        });
        let inputs = Inputs { operand: gated, gathered_from: None, ..inputs };
        self.down.multiply_assigned(kernel, pool, inputs, &|place, first, sums| {
            add_bias(1, place, first, sums);
            // SAFETY: each row and column of the product is finished once.
            let out = unsafe { outputs.claim(place, first..outputs.width.min(first + sums.len())) };
            out.copy_from_slice(&sums[..out.len()]);
        });
    }
}

/// Packs `matrices` of one shape and type.
fn pack_stack(packer: &mut Packer, matrices: &[Tensor]) -> Result<Panels> {
    let Tensor { encoding, rows, columns, .. } = matrices[0];
    let row = &|matrix: usize, output| row_among(&matrices[matrix..=matrix], output);
    Panels::pack(packer, encoding.quant(), Stack { matrices: matrices.len(), outputs: rows, inputs: columns, row })
}

impl ExpertScratch {
    /// Writes the weighted sums of the last layer's outputs for its `rows` rows to `out`, or adds them to it.
    pub(super) fn sum(
        &self,
        kernel: &dyn Kernel,
        pool: &mut ThreadPool,
        rows: usize,
        accumulate: bool,
        out: &mut Floats,
    ) {
        assert!(!accumulate || out.rows == rows, "the buffers differ in their rows");
        out.reset(rows, self.shape.hidden_size);
        pool.run_rows(rows, rows_per_task(self.shape.top_k * out.width), |row, scratch| {
            let [sums] = scratch.split([out.width]);
            sums.fill(0.0);
            for route in self.routing.of(row) {
                kernel.add_scaled(sums, route.weight, self.outputs.row(route.place as usize));
            }
            // SAFETY: each row is visited once.
            let out = unsafe { out.claim(row, 0..out.width) };
            if accumulate { add_to(out, sums) } else { out.copy_from_slice(sums) }
        });
    }
}
