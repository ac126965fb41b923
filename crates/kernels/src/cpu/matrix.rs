//! Weights, packed into panels at load.

use super::layout::Layout;
use super::memory::{Arena, Region};
use super::pool::Pool;
use crate::{Result, Tensor};

/// The blocks of a panel that are packed together. They stay in the first-level cache while every output visits them.
const PACKING_BLOCKS: usize = 8;

/// The weights and bias of a linear layer, or an embedding table.
pub struct Matrix {
    pub(super) panels: Panels,
    pub(super) outputs: usize,
    pub(super) bias: Option<Vec<f32>>,
}

/// The gate and up matrices of an MLP. Each panel holds a vector of gates and then the same outputs' ups.
pub struct GatedMatrix {
    pub(super) panels: Panels,
    pub(super) outputs: usize,
}

pub(super) struct Panels {
    memory: Region,
    pub layout: Layout,
    pub count: usize,
    pub inputs: usize,
}

impl Matrix {
    pub(super) fn pack(packer: Packer, parts: &[Tensor], bias: Option<&[f32]>) -> Result<Self> {
        let outputs = parts.iter().map(|part| part.rows).sum();
        assert!(bias.is_none_or(|bias| bias.len() == outputs), "the bias has another width");
        let panels = packer.pack(parts, outputs, |mut output| {
            parts.iter().find_map(|part| {
                let found = (output < part.rows).then_some((part, output));
                output = output.saturating_sub(part.rows);
                found
            })
        })?;
        Ok(Self { panels, outputs, bias: bias.map(<[f32]>::to_vec) })
    }

    /// Reads one output's weights, so that a tied embedding needs no table of its own.
    pub(super) fn look_up(&self, output: usize, out: &mut [f32]) {
        assert!(output < self.outputs, "token {output} is not in the table");
        let (layout, width) = (self.panels.layout, self.panels.layout.panel_width());
        layout.get_output(self.panels.starting_at(output / width, 0), output % width, out);
    }
}

impl GatedMatrix {
    pub(super) fn pack(packer: Packer, gate: Tensor, up: Tensor) -> Result<Self> {
        assert_eq!(gate.rows, up.rows, "gate and up differ in shape");
        let (parts, lanes) = ([gate, up], packer.layout.lanes);
        let panels = packer.pack(&parts, 2 * gate.rows.next_multiple_of(lanes), |output| {
            let (vector, lane) = (output / lanes, output % lanes);
            let row = vector / 2 * lanes + lane;
            (row < gate.rows).then_some((&parts[vector % 2], row))
        })?;
        Ok(Self { panels, outputs: gate.rows })
    }
}

impl Panels {
    pub fn blocks(&self) -> usize {
        self.layout.blocks(self.inputs)
    }

    /// The bytes from one panel to the next.
    pub fn stride(&self) -> usize {
        self.layout.panel_bytes(self.blocks())
    }

    /// Everything from this block of this panel on.
    pub fn starting_at(&self, panel: usize, block: usize) -> &[u8] {
        self.memory.get(panel * self.stride() + self.layout.panel_bytes(block)..self.memory.len())
    }
}

/// What packing needs of the back end.
pub(super) struct Packer<'a> {
    pub layout: Layout,
    pub pool: &'a mut Pool,
    pub arena: &'a mut Arena,
}

impl Packer<'_> {
    /// `source` names the one of `parts`, and the row in it, that each output takes. Outputs without one stay zero.
    fn pack<'t>(
        self,
        parts: &'t [Tensor<'t>],
        outputs: usize,
        source: impl Fn(usize) -> Option<(&'t Tensor<'t>, usize)> + Sync,
    ) -> Result<Panels> {
        let (layout, inputs) = (self.layout, parts[0].columns);
        assert!(inputs > 0 && parts.iter().all(|part| part.columns == inputs), "the parts differ in width");
        let (width, stride) = (layout.panel_width(), layout.panel_bytes(layout.blocks(inputs)));
        let count = outputs.div_ceil(width);
        let memory = self.arena.take(count.saturating_mul(stride), "weights")?;

        let run = PACKING_BLOCKS * layout.block_inputs();
        self.pool.run(count, |index, scratch| {
            // SAFETY: each task has one panel.
            let panel = unsafe { memory.claim::<u8>(index * stride..(index + 1) * stride) };
            let [widened, rounded] = scratch.split([run; 2]);
            for (first, blocks) in (0..inputs).step_by(run).zip(panel.chunks_mut(layout.panel_bytes(PACKING_BLOCKS))) {
                let columns = run.min(inputs - first);
                for output in 0..width {
                    let Some((part, row)) = source(index * width + output) else { continue };
                    let size = part.format.size();
                    let mut bytes = &part.bytes[(row * inputs + first) * size..][..columns * size];
                    if part.format != layout.format {
                        let values = Tensor { format: part.format, rows: 1, columns, bytes }.values();
                        widened.iter_mut().zip(values).for_each(|(to, value)| *to = value);
                        bytes = layout.encode(&widened[..columns], rounded);
                    }
                    layout.put_output(blocks, output, bytes);
                }
            }
        });
        Ok(Panels { memory, layout, count, inputs })
    }
}
