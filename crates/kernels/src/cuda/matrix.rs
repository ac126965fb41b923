//! The weights of a linear layer on the card.

use super::buffers::{Vector, padded_width, upload_rows};
use super::memory::Memory;
use super::quant::Quantized;
use super::stream::Stream;
use crate::{Format, Result, Tensor};

/// Row-major weights, padded in both directions.
pub struct Matrix {
    pub(super) memory: Memory,
    pub(super) bias: Option<Vector>,
    pub(super) inputs: usize,
    /// Of one block.
    pub(super) outputs: usize,
    /// If the weights are quantized, `memory` holds them only during a product of many rows.
    pub(super) quantized: Option<Quantized>,
}

impl Matrix {
    /// Stacks the parts of each block, and then the equally large blocks, each padded by itself.
    pub(super) fn new(stream: &Stream, format: Format, blocks: &[&[Tensor]], bias: Option<&[f32]>) -> Result<Self> {
        let height = |block: &[Tensor]| block.iter().map(|part| part.rows).sum::<usize>();
        let (inputs, outputs) = (blocks[0][0].columns, height(blocks[0]));
        assert!(bias.is_none_or(|bias| bias.len() == outputs) && blocks.iter().all(|block| height(block) == outputs));
        let row_bytes = padded_width(inputs) * format.size();
        let memory = stream.zeroed(blocks.len() * padded_width(outputs) * row_bytes, "weights")?;
        for (index, block) in blocks.iter().enumerate() {
            let mut row = index * padded_width(outputs);
            for part in *block {
                assert!(part.columns == inputs && part.encoding.quant().is_none());
                upload_rows(stream, *part, format, &memory, row * row_bytes)?;
                row += part.rows;
            }
        }
        let bias = bias.map(|bias| Vector::new(stream, bias)).transpose()?;
        Ok(Self { memory, bias, inputs, outputs, quantized: None })
    }

    pub(super) fn from_quantized(stream: &Stream, quantized: Quantized, bias: Option<&[f32]>) -> Result<Self> {
        let Quantized { inputs, outputs, .. } = quantized;
        assert!(bias.is_none_or(|bias| bias.len() == outputs), "the bias has another width");
        let bias = bias.map(|bias| Vector::new(stream, bias)).transpose()?;
        Ok(Self { memory: quantized.expanded.clone(), bias, inputs, outputs, quantized: Some(quantized) })
    }
}
