//! An MLP that every token passes.

use rekindle_kernels::{Backend, Gating, Result};

use super::loader::Loader;
use super::scratch::{BySize, FfnScratch};
use crate::tensors::{Linear, MlpTensors};

pub(super) struct Mlp<B: Backend> {
    gate_and_up: GateAndUp<B>,
    gating: Gating,
    /// The projection to the logit whose sigmoid scales the output, and its buffer.
    output_gate: Option<(B::Matrix, usize)>,
    down: B::Matrix,
    gated_buffer: usize,
}

enum GateAndUp<B: Backend> {
    Fused(B::GatedMatrix),
    /// Each with its buffer. There may be no gate, or one of another type than `up`: some files choose a type for
    /// each tensor.
    Apart {
        gate: Option<(B::Matrix, usize)>,
        up: (B::Matrix, usize),
    },
}

impl<B: Backend> Mlp<B> {
    pub fn load(
        loader: &mut Loader<B>,
        tensors: &MlpTensors,
        gating: Gating,
        output_gate: Option<&Linear>,
    ) -> crate::Result<Self> {
        let output_gate = output_gate.map(|gate| loader.linear(gate)).transpose()?;
        let Loader { backend, weights, ffn_rows: rows, scratch, .. } = loader;
        let gate = tensors.gate.as_ref().map(|gate| weights.map(&gate.weight)).transpose()?;
        let up = weights.map(&tensors.up.weight)?;
        let (gate, up, size) = (gate.as_ref().map(|gate| gate.tensor()), up.tensor(), up.tensor().rows);
        let gate_and_up = match gate {
            Some(gate) if gate.encoding.quant() == up.encoding.quant() => {
                GateAndUp::Fused(backend.gated_matrix(gate, up)?)
            }
            _ => {
                let mut apart = |tensor, buffers: &mut BySize<usize, B::Floats>| -> Result<_> {
                    Ok((backend.matrix(&[tensor], None)?, buffers.reserve(size, || backend.floats(*rows, size))?))
                };
                let gate = gate.map(|gate| apart(gate, &mut scratch.ffn.gates)).transpose()?;
                GateAndUp::Apart { gate, up: apart(up, &mut scratch.ffn.ups)? }
            }
        };
        let output_gate = output_gate
            .map(|gate| scratch.ffn.shared_gate.reserve(1, || backend.floats(*rows, 1)).map(|buffer| (gate, buffer)));
        let output_gate = output_gate.transpose()?;
        let gated_buffer = scratch.ffn.gated.reserve(size, || backend.operand(*rows, size))?;
        Ok(Self { gate_and_up, gating, output_gate, down: loader.linear(&tensors.down)?, gated_buffer })
    }

    /// Writes its output for `x` to `out`, or adds it if `accumulate` is set.
    pub fn apply(
        &self,
        backend: &mut B,
        x: &B::Operand,
        scratch: &mut FfnScratch<B>,
        accumulate: bool,
        out: &mut B::Floats,
    ) -> Result<()> {
        let gated = scratch.gated.get(self.gated_buffer);
        match &self.gate_and_up {
            GateAndUp::Fused(matrix) => backend.project_gated(x, matrix, self.gating, gated)?,
            GateAndUp::Apart { gate, up: (up, ups_buffer) } => {
                let ups = scratch.ups.get(*ups_buffer);
                backend.project(x, up, ups)?;
                let mut gates = &*ups;
                if let Some((gate, buffer)) = gate {
                    let own = scratch.gates.get(*buffer);
                    backend.project(x, gate, own)?;
                    gates = own;
                }
                backend.gate(gates, ups, self.gating, gated)?;
            }
        }
        // The down projection has no bias, so scaling its input scales its output.
        if let Some((gate, buffer)) = &self.output_gate {
            let logits = scratch.shared_gate.get(*buffer);
            backend.project(x, gate, logits)?;
            backend.scale_by_sigmoid(logits, gated)?;
        }
        if accumulate { backend.project_add(gated, &self.down, out) } else { backend.project(gated, &self.down, out) }
    }
}
