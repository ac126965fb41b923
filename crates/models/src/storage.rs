//! The format and the size of a checkpoint's weights once they are loaded.

use rekindle_kernels::{Backend, Encoding, Format, Quant};

use crate::tensors::{EMBEDDING, ModelTensors, TensorSpec};
use crate::weights::{Role, Weights};
use crate::{Checkpoint, ModelSpec};

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Storage {
    /// For people: `bf16`, `q8`, `Q4_K_M`.
    pub name: String,
    pub bytes: usize,
    /// Those of the matrix products that one token passes: the layers', with its own experts only, and the head.
    pub product_bytes: usize,
    /// Those of one expert, on average. Zero in a dense model.
    pub expert_bytes: usize,
    pub embedding_bytes: usize,
}

impl ModelSpec {
    /// All weights, with a tied head counted once.
    pub fn parameters(&self) -> usize {
        ModelTensors::of(self).list.parameters()
    }
}

impl Checkpoint {
    /// The format of the layers' matrices in the files, or bf16 if any is loaded quantized.
    pub fn stored_format(&self) -> Format {
        let tensors = ModelTensors::of(self.spec()).list.tensors;
        let matrices = || tensors.iter().filter(|tensor| matches!(tensor.role, Role::Matrix | Role::Expert));
        if matrices().any(|tensor| self.quant(&tensor.name).is_some()) {
            return Format::Bf16;
        }
        let first_down = matrices().find(|tensor| tensor.name.ends_with("down_proj.weight"));
        let sample = first_down.or_else(|| matrices().next()).expect("every model has attention");
        self.weights.format(&sample.name).expect("the tensors were checked")
    }

    /// On a back end that keeps unquantized weights in `format`.
    pub fn storage(&self, format: Format) -> Storage {
        let (spec, tensors) = (self.spec(), ModelTensors::of(self.spec()).list.tensors);
        let (mut bytes, mut dense_bytes, mut all_expert_bytes, mut embedding_bytes) = (0, 0, 0, 0);
        for tensor in &tensors {
            let encoding = self.quant(&tensor.name).map_or(Encoding::Float(format), Encoding::Quantized);
            let size = encoding.bytes(tensor.shape.iter().product());
            bytes += size;
            match tensor.role {
                Role::Head | Role::Matrix | Role::PerHead | Role::Router => dense_bytes += size,
                Role::Expert => all_expert_bytes += size,
                Role::Embedding if tensor.name == EMBEDDING => embedding_bytes = size,
                Role::Embedding | Role::Vector => {}
            }
        }
        let expert_bytes = all_expert_bytes / spec.expert_layers().map(|experts| experts.count).sum::<usize>().max(1);
        let chosen_bytes = expert_bytes * spec.expert_layers().map(|experts| experts.top_k).sum::<usize>();
        let product_bytes = dense_bytes + chosen_bytes + if spec.head.tied { embedding_bytes } else { 0 };
        let name = match self.weights.conversion {
            _ if tensors.iter().all(|tensor| self.quant(&tensor.name).is_none()) => format.to_string(),
            Some(conversion) => conversion.to_string(),
            None => self.mixture.unwrap_or("mixed types").to_owned(),
        };
        Storage { name, bytes, product_bytes, expert_bytes, embedding_bytes }
    }

    /// The memory that the weights take on `backend`, with its own layout of quantized rows.
    pub fn bytes_on<B: Backend>(&self, backend: &B) -> usize {
        let bytes = |tensor: TensorSpec| self.weights.bytes_on(backend, &tensor.name, &tensor.shape);
        ModelTensors::of(self.spec()).list.tensors.into_iter().map(bytes).sum()
    }

    fn quant(&self, tensor: &str) -> Option<Quant> {
        self.weights.loaded_encoding(tensor).expect("the tensors were checked").quant()
    }
}

impl Weights {
    /// The memory that the checked tensor `name` takes on `backend`, or that as much of it as `shape` says would.
    pub(crate) fn bytes_on<B: Backend>(&self, backend: &B, name: &str, shape: &[usize]) -> usize {
        match (self.loaded_encoding(name).expect("the tensors were checked").quant(), shape) {
            (Some(quant), &[rows, columns]) => rows * backend.quantized_row_bytes(quant, columns),
            _ => shape.iter().product::<usize>() * backend.format().size(),
        }
    }
}
