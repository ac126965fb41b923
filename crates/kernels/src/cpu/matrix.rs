//! Weights, packed into panels at load.

use std::array::from_fn;

use super::kernel::Isa;
use super::layout::Layout;
use super::memory::{Arena, Region};
use super::pool::Pool;
use super::quant::Segment;
use super::simd::MAX_LANES;
use crate::{Conversion, Encoding, Result, Tensor};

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
    pub inputs: usize,
    pub weights: Weights,
}

pub(super) enum Weights {
    Float(FloatPanels),
    /// One after another.
    Quantized(Vec<Segment>),
}

pub(super) struct FloatPanels {
    memory: Region,
    pub layout: Layout,
    pub count: usize,
    pub inputs: usize,
}

impl Matrix {
    pub(super) fn pack(mut packer: Packer, parts: &[Tensor], bias: Option<&[f32]>) -> Result<Self> {
        let (outputs, inputs) = (height(parts), parts[0].columns);
        assert!(bias.is_none_or(|bias| bias.len() == outputs), "the bias has another width");
        assert!(inputs > 0 && parts.iter().all(|part| part.columns == inputs), "the parts differ in width");
        let weights = if parts.iter().all(|part| part.encoding.quant().is_none()) {
            Weights::Float(packer.pack([outputs, inputs], |output| row_among(parts, output))?)
        } else {
            let segments = parts.chunk_by(|a, b| a.encoding == b.encoding).map(|parts| {
                let quant = parts[0].encoding.quant().expect("floats are not stacked with quantized weights");
                Segment::pack(&mut packer, quant, [height(parts), inputs], |output| row_among(parts, output))
            });
            Weights::Quantized(segments.collect::<Result<_>>()?)
        };
        Ok(Self { panels: Panels { inputs, weights }, outputs, bias: bias.map(<[f32]>::to_vec) })
    }

    /// Reads one output's weights, so that a tied embedding needs no table of its own.
    pub(super) fn look_up(&self, mut output: usize, out: &mut [f32]) {
        assert!(output < self.outputs, "token {output} is not in the table");
        match &self.panels.weights {
            Weights::Float(panels) => {
                let width = panels.layout.panel_width();
                panels.layout.get_output(panels.starting_at(output / width, 0), output % width, out);
            }
            Weights::Quantized(segments) => {
                for segment in segments {
                    if output < segment.outputs {
                        return segment.look_up(output, out);
                    }
                    output -= segment.outputs;
                }
            }
        }
    }
}

fn height(parts: &[Tensor]) -> usize {
    parts.iter().map(|part| part.rows).sum()
}

fn row_among<'t>(parts: &[Tensor<'t>], mut row: usize) -> Option<Tensor<'t>> {
    parts.iter().find_map(|part| {
        let found = (row < part.rows).then(|| part.slice(row..row + 1));
        row = row.saturating_sub(part.rows);
        found
    })
}

impl GatedMatrix {
    pub(super) fn pack(mut packer: Packer, gate: Tensor, up: Tensor) -> Result<Self> {
        assert!(gate.columns > 0 && [gate.rows, gate.columns] == [up.rows, up.columns], "gate and up differ in shape");
        assert_eq!(gate.encoding.quant(), up.encoding.quant(), "gate and up differ in type");
        let (parts, lanes, inputs) = ([gate, up], packer.layout.lanes, gate.columns);
        let shape = [2 * gate.rows.next_multiple_of(lanes), inputs];
        let source = |output: usize| {
            let (vector, lane) = (output / lanes, output % lanes);
            let row = vector / 2 * lanes + lane;
            (row < gate.rows).then(|| parts[vector % 2].slice(row..row + 1))
        };
        let weights = match gate.encoding.quant() {
            Some(quant) => Weights::Quantized(vec![Segment::pack(&mut packer, quant, shape, source)?]),
            None => Weights::Float(packer.pack(shape, source)?),
        };
        Ok(Self { panels: Panels { inputs, weights }, outputs: gate.rows })
    }
}

impl FloatPanels {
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
    pub isa: Isa,
    pub layout: Layout,
    /// Set when a quantized matrix is packed.
    pub quantized: &'a mut bool,
    pub pool: &'a mut Pool,
    pub arena: &'a mut Arena,
}

impl Packer<'_> {
    /// `source` gives each output's row of floats. Outputs without one stay zero.
    fn pack<'t>(
        self,
        [outputs, inputs]: [usize; 2],
        source: impl Fn(usize) -> Option<Tensor<'t>> + Sync,
    ) -> Result<FloatPanels> {
        let layout = self.layout;
        let (width, stride) = (layout.panel_width(), layout.panel_bytes(layout.blocks(inputs)));
        let count = outputs.div_ceil(width);
        let memory = self.arena.take(count.saturating_mul(stride))?;

        let run = PACKING_BLOCKS * layout.block_inputs();
        self.pool.run(count, |index, scratch| {
            // SAFETY: each task has one panel.
            let panel = unsafe { memory.claim::<u8>(index * stride..(index + 1) * stride) };
            let [converted] = scratch.split([run]);
            let rows: [_; 2 * MAX_LANES] =
                from_fn(|output| (output < width).then(|| source(index * width + output))?);
            for (first, blocks) in (0..inputs).step_by(run).zip(panel.chunks_mut(layout.panel_bytes(PACKING_BLOCKS))) {
                let columns = run.min(inputs - first);
                for (output, row) in rows.iter().enumerate() {
                    let Some(row) = row else { continue };
                    let mut bytes = &row.bytes[row.encoding.bytes(first)..row.encoding.bytes(first + columns)];
                    if row.encoding != Encoding::Float(layout.format) {
                        let converted = &mut bytemuck::cast_slice_mut(converted)[..columns * layout.format.size()];
                        Tensor { columns, bytes, ..*row }.convert(Conversion::Float(layout.format), converted);
                        bytes = converted;
                    }
                    layout.put_output(blocks, output, bytes);
                }
            }
        });
        Ok(FloatPanels { memory, layout, count, inputs })
    }
}
