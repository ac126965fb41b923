//! The format and the size of a checkpoint's weights once they are loaded.

use rekindle_kernels::{Encoding, Format, Quant};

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
    /// The format of the layers' matrices in the files, or bf16 if any is loaded quantized.
    pub fn stored_format(&self) -> Format {
        if self.any_quantized(&layout::layer_tensors("model.", self.config())) {
            return Format::Bf16;
        }
        self.weights.format("model.layers.0.mlp.down_proj.weight").expect("the tensors were checked")
    }

    /// On a back end that keeps unquantized weights in `format`.
    pub fn storage(&self, format: Format) -> Storage {
        let tensors = layout::tensors(self.config());
        let (mut bytes, mut product_bytes, mut embedding_bytes) = (0, 0, 0);
        for (name, shape) in &tensors {
            let size =
                self.quant(name).map_or(Encoding::Float(format), Encoding::Quantized).bytes(shape.iter().product());
            let is_multiplied = shape.len() == 2 && (name != EMBEDDING || self.config().tied_head);
            bytes += size;
            product_bytes += if is_multiplied { size } else { 0 };
            embedding_bytes += if name == EMBEDDING { size } else { 0 };
        }
        let name = match self.weights.conversion {
            _ if !self.any_quantized(&tensors) => format.to_string(),
            Some(conversion) => conversion.to_string(),
            None => self.mixture.unwrap_or("mixed types").to_owned(),
        };
        Storage { name, bytes, product_bytes, embedding_bytes }
    }

    fn any_quantized(&self, tensors: &[(String, Vec<usize>)]) -> bool {
        tensors.iter().any(|(name, _)| self.quant(name).is_some())
    }

    fn quant(&self, tensor: &str) -> Option<Quant> {
        self.weights.loaded_encoding(tensor).expect("the tensors were checked").quant()
    }
}
