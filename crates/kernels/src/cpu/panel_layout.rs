//! Where a kernel expects each weight and each input of a product.
//!
//! **Weights** are cut into *panels* of two vectors of outputs. A panel is a run of *steps*, each holding all its
//! outputs' weights for one input, or for two where the instruction multiplies pairs. A lane is thus one output.
//!
//! **Inputs** are cut into *tiles* of rows. A tile is a run of *blocks*, each holding one cache line from every row:
//! the inputs of [`BLOCK_STEPS`] steps. A product thus reads both of its sides front to back.
//!
//! Both sides are padded with zeros to whole blocks.

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use crate::Format;

/// Bytes in a cache line.
pub const LINE: usize = 64;
/// Steps in a block. A row gives four bytes to each.
pub const BLOCK_STEPS: usize = LINE / 4;

/// The order of the weights within a step.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Order {
    /// By output.
    Plain,
    /// A lane's low half belongs to the first vector and its high half to the second: a shift and a mask widen both.
    Halves,
    /// A lane holds one output's weights for two inputs. The inputs are bf16 too.
    Pairs,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct PanelLayout {
    pub format: Format,
    pub order: Order,
    pub lanes: usize,
    pub tile_rows: usize,
}

impl PanelLayout {
    /// Outputs in a panel.
    pub const fn panel_width(&self) -> usize {
        2 * self.lanes
    }

    /// The most panels that a tile of few rows takes at a time. Narrow vectors need more sums under way to multiply as
    /// fast as memory supplies the weights.
    pub const fn panels_at_once(&self) -> usize {
        if self.lanes <= 4 && self.tile_rows >= 12 { 4 } else { 2 }
    }

    /// Inputs in a step.
    pub const fn step_inputs(&self) -> usize {
        if matches!(self.order, Order::Pairs) { 2 } else { 1 }
    }

    /// The bytes of one step of a panel.
    #[inline(always)]
    pub fn step_bytes(&self) -> usize {
        self.panel_width() * self.step_inputs() * self.format.size()
    }

    /// Inputs in a block.
    pub const fn block_inputs(&self) -> usize {
        BLOCK_STEPS * self.step_inputs()
    }

    /// The blocks that cover `inputs`.
    pub const fn blocks(&self, inputs: usize) -> usize {
        inputs.div_ceil(self.block_inputs())
    }

    /// The bytes of `blocks` blocks of one panel.
    #[inline(always)]
    pub fn panel_bytes(&self, blocks: usize) -> usize {
        blocks * BLOCK_STEPS * self.step_bytes()
    }

    /// Few rows have too few sums to hide the latency of an addition, so they take two panels at a time.
    pub const fn takes_two_panels(&self, rows: usize) -> bool {
        2 * rows < self.tile_rows
    }

    /// The bytes of `blocks` blocks of one tile.
    pub const fn tile_bytes(&self, blocks: usize) -> usize {
        blocks * self.tile_rows * LINE
    }

    /// Where the first line of `row` lies among tiles that are `blocks` long.
    pub fn row_offset(&self, row: usize, blocks: usize) -> usize {
        row / self.tile_rows * self.tile_bytes(blocks) + row % self.tile_rows * LINE
    }

    /// Where `input` lies, from the start of its row's first line.
    #[inline(always)]
    pub fn input_offset(&self, input: usize) -> usize {
        let byte = input * 4 / self.step_inputs();
        self.tile_bytes(byte / LINE) + byte % LINE
    }

    /// Where a panel keeps the weight of its `output` for `input`, in elements.
    #[inline(always)]
    pub fn weight_index(&self, output: usize, input: usize) -> usize {
        let width = self.panel_width();
        match self.order {
            Order::Plain => input * width + output,
            Order::Halves if output < self.lanes => input * width + 2 * output,
            Order::Halves => input * width + 2 * (output - self.lanes) + 1,
            Order::Pairs => (input & !1) * width + 2 * output + (input & 1),
        }
    }

    /// Writes one output's weights, which are `elements` of this format, from the start of `panel` on.
    pub fn put_output(&self, panel: &mut [u8], output: usize, elements: &[u8]) {
        fn scatter<const N: usize>(from: &[u8], to: &mut [u8], stride: usize) {
            let (units, rest) = from.as_chunks::<N>();
            assert!(units.is_empty() || (units.len() - 1) * stride + N <= to.len());
            for (index, unit) in units.iter().enumerate() {
                // SAFETY: the last unit's place was checked above. A check for each would double a model's load time.
                unsafe { to.as_mut_ptr().add(index * stride).cast::<[u8; N]>().write(*unit) };
            }
            if !rest.is_empty() {
                to[units.len() * stride..][..rest.len()].copy_from_slice(rest);
            }
        }
        let to = &mut panel[self.weight_index(output, 0) * self.format.size()..];
        match self.format.size() * self.step_inputs() {
            2 => scatter::<2>(elements, to, self.step_bytes()),
            _ => scatter::<4>(elements, to, self.step_bytes()),
        }
    }

    /// Writes the weights that the first outputs of `panel` give to one input.
    pub fn put_input(&self, panel: &mut [u8], input: usize, elements: &[u8]) {
        if self.order == Order::Plain {
            return panel[input * self.step_bytes()..][..elements.len()].copy_from_slice(elements);
        }
        let panel = panel.as_chunks_mut::<2>().0;
        if self.order == Order::Halves && elements.len() == 2 * self.panel_width() {
            let (low, high) = elements.as_chunks().0.split_at(self.lanes);
            let step = panel[input * self.panel_width()..].as_chunks_mut().0;
            return step.iter_mut().zip(low.iter().zip(high)).for_each(|(lane, (&low, &high))| *lane = [low, high]);
        }
        for (output, element) in elements.as_chunks().0.iter().enumerate() {
            panel[self.weight_index(output, input)] = *element;
        }
    }

    /// Reads one output's weights back.
    pub fn get_output(&self, panel: &[u8], output: usize, out: &mut [f32]) {
        for (input, value) in out.iter_mut().enumerate() {
            let index = self.weight_index(output, input);
            *value = match self.format {
                Format::F32 => bytemuck::cast_slice::<u8, f32>(panel)[index],
                Format::F16 => bytemuck::cast_slice::<u8, f16>(panel)[index].to_f32(),
                Format::Bf16 => bytemuck::cast_slice::<u8, bf16>(panel)[index].to_f32(),
            };
        }
    }

    /// `values` as elements of this format, in `staging` if they have to be rounded. It is at least as long.
    pub fn encode<'a>(&self, values: &'a [f32], staging: &'a mut [f32]) -> &'a [u8] {
        let count = values.len();
        match self.format {
            Format::F32 => return bytemuck::cast_slice(values),
            Format::F16 => bytemuck::cast_slice_mut::<f32, f16>(staging)[..count].convert_from_f32_slice(values),
            Format::Bf16 => bytemuck::cast_slice_mut::<f32, bf16>(staging)[..count].convert_from_f32_slice(values),
        }
        &bytemuck::cast_slice(staging)[..2 * count]
    }
}
