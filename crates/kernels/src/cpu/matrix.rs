//! Weights, packed into panels at load.

use super::buffers::Operand;
use super::float_panels::FloatPanels;
use super::kernel::Kernel;
use super::packer::{Packer, Stack};
use super::quant::QuantizedPanels;
use super::tasks::{Assignment, Finish, Inputs};
use super::thread_pool::ThreadPool;
use crate::{Quant, Result, Tensor};

/// The weights and bias of a linear layer, or an embedding table.
pub struct Matrix {
    pub(super) panels: Panels,
    pub(super) inputs: usize,
    pub(super) outputs: usize,
    pub(super) bias: Option<Vec<f32>>,
}

/// The gate and up matrices of one or more MLPs. Each panel holds a vector of gates and then the same outputs' ups.
pub struct GatedMatrix {
    pub(super) panels: Panels,
    pub(super) outputs: usize,
}

pub(super) enum Panels {
    Float(FloatPanels),
    /// Runs of outputs that have one block type each.
    Quantized(Vec<QuantizedPanels>),
}

impl Panels {
    /// `quant` is the type of all rows. Without one they are floats of any format.
    pub fn pack(packer: &mut Packer, quant: Option<Quant>, stack: Stack) -> Result<Self> {
        Ok(match quant {
            Some(quant) => Self::Quantized(vec![QuantizedPanels::pack(packer, quant, stack)?]),
            None => Self::Float(FloatPanels::pack(packer, stack)?),
        })
    }

    /// Multiplies all rows of `x` with the first matrix.
    pub fn multiply(&self, kernel: &dyn Kernel, pool: &mut ThreadPool, x: &Operand, finish: Finish) {
        let assignments = &[Assignment { matrix: 0, rows: 0..x.rows }];
        self.multiply_assigned(kernel, pool, Inputs { operand: x, assignments, gathered_from: None }, finish);
    }

    /// Calls `finish` once for each assigned row and group of panels.
    pub fn multiply_assigned(&self, kernel: &dyn Kernel, pool: &mut ThreadPool, inputs: Inputs, finish: Finish) {
        match self {
            Self::Float(panels) => panels.multiply(kernel, pool, inputs, finish),
            Self::Quantized(parts) => {
                let mut earlier = 0;
                for part in parts {
                    part.multiply(pool, inputs, &|row, first, sums| finish(row, earlier + first, sums));
                    earlier += part.outputs;
                }
            }
        }
    }
}

impl Matrix {
    pub(super) fn pack(packer: &mut Packer, parts: &[Tensor], bias: Option<&[f32]>) -> Result<Self> {
        let (outputs, inputs) = (height(parts), parts[0].columns);
        assert!(bias.is_none_or(|bias| bias.len() == outputs), "the bias has another width");
        assert!(inputs > 0 && parts.iter().all(|part| part.columns == inputs), "the parts differ in width");
        let whole = Stack { matrices: 1, outputs, inputs, row: &|_, output| row_among(parts, output) };
        let panels = if parts.iter().all(|part| part.encoding.quant().is_none()) {
            Panels::Float(FloatPanels::pack(packer, whole)?)
        } else {
            let packed = parts.chunk_by(|a, b| a.encoding == b.encoding).map(|parts| {
                let quant = parts[0].encoding.quant().expect("floats are not stacked with quantized weights");
                let stack = Stack { outputs: height(parts), row: &|_, output| row_among(parts, output), ..whole };
                QuantizedPanels::pack(packer, quant, stack)
            });
            Panels::Quantized(packed.collect::<Result<_>>()?)
        };
        Ok(Self { panels, inputs, outputs, bias: bias.map(<[f32]>::to_vec) })
    }

    /// Reads one output's weights, so that a tied embedding needs no table of its own.
    pub(super) fn look_up(&self, mut output: usize, out: &mut [f32]) {
        assert!(output < self.outputs, "token {output} is not in the table");
        match &self.panels {
            Panels::Float(panels) => panels.look_up(output, out),
            Panels::Quantized(parts) => {
                for part in parts {
                    if output < part.outputs {
                        return part.look_up(output, out);
                    }
                    output -= part.outputs;
                }
            }
        }
    }
}

fn height(parts: &[Tensor]) -> usize {
    parts.iter().map(|part| part.rows).sum()
}

pub(super) fn row_among<'t>(parts: &[Tensor<'t>], mut row: usize) -> Option<Tensor<'t>> {
    parts.iter().find_map(|part| {
        let found = (row < part.rows).then(|| part.slice(row..row + 1));
        row = row.saturating_sub(part.rows);
        found
    })
}

impl GatedMatrix {
    /// Stacks these pairs of a gate and an up matrix.
    pub(super) fn pack(packer: &mut Packer, pairs: &[[Tensor; 2]]) -> Result<Self> {
        let (Tensor { encoding, rows, columns, .. }, lanes) = (pairs[0][0], packer.layout.lanes);
        for part in pairs.as_flattened() {
            assert!(columns > 0 && [part.rows, part.columns] == [rows, columns], "gate and up differ in shape");
            assert_eq!(part.encoding.quant(), encoding.quant(), "gate and up differ in type");
        }
        let row = &|matrix: usize, output| {
            let (part, row) = Self::source(output, lanes);
            row_among(&pairs[matrix][part..=part], row)
        };
        let stack = Stack { matrices: pairs.len(), outputs: 2 * rows.next_multiple_of(lanes), inputs: columns, row };
        Ok(Self { panels: Panels::pack(packer, encoding.quant(), stack)?, outputs: rows })
    }

    /// Whether an output of the panels is a gate (0) or an up (1), and which.
    pub(super) fn source(output: usize, lanes: usize) -> (usize, usize) {
        let (vector, lane) = (output / lanes, output % lanes);
        (vector % 2, vector / 2 * lanes + lane)
    }
}
