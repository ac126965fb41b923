//! Products with quantized weights, in integers. `docs/quantization.md` describes their arithmetic.

mod dot;
mod inputs;
mod kernel;
mod layout;
mod matmul;
#[cfg(test)]
mod tests;
mod tile;
mod weights;
#[cfg(target_arch = "x86_64")]
mod x86;

use kernel::IntegerKernel;
pub(super) use matmul::rounded_bytes;

use super::kernel::Isa;
use super::matrix::Packer;
use super::memory::Region;
use crate::quant::{BLOCK, Quant};
use crate::{Result, Tensor};

/// Outputs of a matrix that have one block type.
pub(super) struct Segment {
    kernel: Box<dyn IntegerKernel>,
    memory: Region,
    panels: usize,
    /// The panels that are as wide as one of floats. A task takes whole ones, since they pair gates with their ups.
    grain: usize,
    blocks: usize,
    pub outputs: usize,
}

impl Segment {
    /// `source` gives each output's row, of `inputs` weights in `quant`. Outputs without one stay zero.
    pub fn pack<'t>(
        packer: &mut Packer,
        quant: Quant,
        [outputs, inputs]: [usize; 2],
        source: impl Fn(usize) -> Option<Tensor<'t>> + Sync,
    ) -> Result<Self> {
        assert!(inputs.is_multiple_of(quant.group()), "rows are not whole groups");
        *packer.quantized = true;
        let (kernel, blocks) = (kernel::choose(packer.isa, quant), inputs / BLOCK);
        let (width, stride) = (kernel.layout().panel_width(), kernel.layout().panel_bytes(blocks));
        let grain = packer.layout.panel_width().div_ceil(width);
        let panels = outputs.div_ceil(width).next_multiple_of(grain);
        let memory = packer.arena.take(panels.saturating_mul(stride))?;
        packer.pool.run(panels, |index, _| {
            // SAFETY: each task has one panel.
            let panel = unsafe { memory.claim::<u8>(index * stride..(index + 1) * stride) };
            for output in 0..width {
                let Some(row) = source(index * width + output) else { continue };
                kernel.put_output(panel, output, row.bytes, blocks);
            }
        });
        Ok(Self { kernel, memory, panels, grain, blocks, outputs })
    }

    pub fn look_up(&self, output: usize, out: &mut [f32]) {
        let width = self.kernel.layout().panel_width();
        self.kernel.get_output(self.starting_at(output / width, 0), output % width, out);
    }

    /// Everything from this block of this panel on. The block starts a group.
    fn starting_at(&self, panel: usize, block: usize) -> &[u8] {
        &self.memory[self.kernel.layout().panel_bytes(panel * self.blocks + block)..]
    }
}

/// The operations that one thread's multipliers do in `turns` turns of a loop that reads no memory.
pub(super) fn multiply_in_registers(isa: Isa, turns: usize) -> usize {
    kernel::choose(isa, Quant::Q8_0).multiply_in_registers(turns)
}
