//! What a checkpoint's weights take once they are loaded.

use rekindle_kernels::{Encoding, Format};

use crate::Checkpoint;
use crate::layout::{self, EMBEDDING};

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Storage {
    /// For people: `bf16`, `q8`, `Q4_K_M`.
    pub name: String,
    pub bytes: usize,
    /// Those of matrix products, which each decoded token reads: the layers' matrices and the head.
    pub product_bytes: usize,
    pub embedding_bytes: usize,
}

impl Checkpoint {
    /// On a back end that keeps unquantized weights in `format`.
    pub fn storage(&self, format: Format) -> Storage {
        let (mut bytes, mut product_bytes, mut embedding_bytes, mut is_quantized) = (0, 0, 0, false);
        for (name, shape) in layout::tensors(self.config()) {
            let quant = self.weights.loaded_encoding(&name).expect("the tensors were checked").quant();
            let size = quant.map_or(Encoding::Float(format), Encoding::Quantized).bytes(shape.iter().product());
            let is_multiplied = shape.len() == 2 && (name != EMBEDDING || self.config().tied_head);
            bytes += size;
            product_bytes += if is_multiplied { size } else { 0 };
            embedding_bytes += if name == EMBEDDING { size } else { 0 };
            is_quantized |= quant.is_some();
        }
        let name = match self.weights.conversion {
            _ if !is_quantized => format.to_string(),
            Some(conversion) => conversion.to_string(),
            None => self.mixture.unwrap_or("mixed types").to_owned(),
        };
        Storage { name, bytes, product_bytes, embedding_bytes }
    }
}
