//! Mixtures of experts.
//!
//! A step's rows are sorted by expert, so that each expert multiplies whole tiles. All experts' gate and up products
//! are one job for the threads, and their down products another. A row sums its experts' outputs from the best down.

mod routing;

use routing::{Router, Routing};

use super::buffers::{Floats, Operand};
use super::kernel::Kernel;
use super::matmul::{add_to, write_gated};
use super::matrix::{GatedMatrix, Panels, row_among};
use super::packer::{Packer, Stack};
use super::panel_layout::PanelLayout;
use super::tasks::Inputs;
use super::thread_pool::ThreadPool;
use crate::{ExpertLayer, ExpertShape, Gating, Result};

/// The rows in a task that sums experts' outputs. Fewer are not worth another thread.
const SUM_GRAIN: usize = 4;

/// A layer's experts, as two stacks of matrices.
pub struct Experts {
    shape: ExpertShape,
    gate_up: GatedMatrix,
    down: Panels,
    /// For each expert, those of `gate_up` in the order of its panels, and those of `down`.
    biases: Option<Vec<[Vec<f32>; 2]>>,
    gating: Gating,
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
        let ExpertLayer { shape, experts, gating, renormalize, scales } = layer;
        let (ExpertShape { count, hidden_size: hidden, intermediate_size: intermediate, .. }, lanes) =
            (shape, packer.layout.lanes);
        let scales = scales.map_or(vec![1.0; count], <[f32]>::to_vec);
        assert!(
            experts.len() == count && scales.len() == count && (1..=count).contains(&shape.top_k),
            "the count is wrong"
        );
        let quant = experts[0].down.encoding.quant();
        for expert in experts {
            let sizes = [expert.gate.rows, expert.gate.columns, expert.down.rows, expert.down.columns];
            assert_eq!(sizes, [intermediate, hidden, hidden, intermediate], "an expert has another shape");
            assert_eq!(expert.down.encoding.quant(), quant, "the experts differ in type");
        }

        let gate_up =
            GatedMatrix::pack(packer, &Vec::from_iter(experts.iter().map(|expert| [expert.gate, expert.up])))?;
        let row = &|expert: usize, output| row_among(&[experts[expert].down], output);
        let down = Panels::pack(packer, quant, Stack { matrices: count, outputs: hidden, inputs: intermediate, row })?;
        let biases = experts.iter().map(|expert| {
            let biases = expert.biases?;
            let lengths = [biases.gate, biases.up, biases.down].map(<[f32]>::len);
            assert_eq!(lengths, [intermediate, intermediate, hidden], "a bias has another width");
            let interleaved = (0..2 * intermediate.next_multiple_of(lanes)).map(|output| {
                let (part, row) = GatedMatrix::source(output, lanes);
                [biases.gate, biases.up][part].get(row).copied().unwrap_or(0.0)
            });
            Some([interleaved.collect(), biases.down.to_vec()])
        });
        Ok(Self { shape, gate_up, down, biases: biases.collect(), gating, router: Router { renormalize, scales } })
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
        *experts_read += routing.assignments.len() as u64;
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
        self.gate_up.panels.multiply_assigned(kernel, pool, inputs, &|place, first, sums| {
            add_bias(0, place, first, sums);
            // SAFETY: each row and column of the product is finished once.
            write_gated(kernel, self.gating, first, sums, unsafe { gated.claim(place) });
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
        pool.run_rows(rows, SUM_GRAIN, |row, scratch| {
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
