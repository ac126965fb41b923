//! The encoding that each tensor is given to a back end in, and the conversion to it.

use std::num::NonZeroUsize;
use std::thread;

use memmap2::MmapMut;
use rekindle_kernels::{Conversion, Encoding, Quant, Tensor};

use super::{Weights, anonymous};
use crate::Result;
use crate::layout::{EMBEDDING, HEAD};

/// Fewer values than this are not worth another thread.
const THREAD_VALUES: usize = 1 << 16;

impl Weights {
    /// The encoding that [`map`](Self::map) gives.
    pub fn loaded_encoding(&self, name: &str) -> Result<Encoding> {
        Ok(self.conversion_of(name)?.map_or(self.encoding(name)?, Conversion::encoding))
    }

    /// `None` if the tensor goes to the back end as it is stored.
    pub fn conversion_of(&self, name: &str) -> Result<Option<Conversion>> {
        let conversion = if self.is_ill_matched(name)? { Some(Conversion::Q8) } else { self.asked_conversion(name)? };
        let stored = self.encoding(name)?;
        Ok(conversion.filter(|conversion| conversion.encoding() != stored))
    }

    fn asked_conversion(&self, name: &str) -> Result<Option<Conversion>> {
        let is_quantized = self.encoding(name)?.quant().is_some();
        let has_blocks = matches!(self.shape(name)?, [_, columns] if columns.is_multiple_of(Quant::Q8_0.group()));
        Ok(match self.conversion {
            // A back end rounds floats itself.
            Some(Conversion::Float(_)) => self.conversion.filter(|_| is_quantized),
            // At 4 bits, these two would cost more accuracy than all the layers.
            Some(Conversion::Q4) if [EMBEDDING, HEAD].contains(&name) => {
                (has_blocks && !is_quantized).then_some(Conversion::Q8)
            }
            conversion => conversion.filter(|_| has_blocks),
        })
    }

    /// Whether a back end could not multiply this matrix together with its partners. In 8 bits it can.
    fn is_ill_matched(&self, name: &str) -> Result<bool> {
        let quants = |modules: &[&str]| -> Result<Vec<Option<Quant>>> {
            let Some(layer) = modules.iter().find_map(|module| name.strip_suffix(module)) else {
                return Ok(Vec::new());
            };
            let quant = |name: String| {
                Ok(self.asked_conversion(&name)?.map_or(self.encoding(&name)?, Conversion::encoding).quant())
            };
            modules.iter().map(|module| quant(format!("{layer}{module}"))).collect()
        };
        let stacked = quants(&["q_proj.weight", "k_proj.weight", "v_proj.weight"])?;
        let gated = quants(&["gate_proj.weight", "up_proj.weight"])?;
        Ok(stacked.windows(2).any(|pair| pair[0].is_some() != pair[1].is_some()) || gated.first() != gated.last())
    }
}

pub fn convert(tensor: Tensor, conversion: Conversion) -> Result<MmapMut> {
    let row_bytes = conversion.encoding().bytes(tensor.columns);
    let mut bytes = anonymous(tensor.rows * row_bytes)?;
    let threads = thread::available_parallelism().map_or(1, NonZeroUsize::get);
    let rows = tensor.rows.div_ceil(threads).max(THREAD_VALUES.div_ceil(tensor.columns));
    thread::scope(|scope| {
        for (index, out) in bytes.chunks_mut(rows * row_bytes).enumerate() {
            let part = tensor.slice(index * rows..index * rows + out.len() / row_bytes);
            scope.spawn(move || part.convert(conversion, out));
        }
    });
    Ok(bytes)
}
