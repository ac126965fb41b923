//! The tensors of a recurrent layer.

use rekindle_kernels::state::Recurrence;

use super::list::{Linear, Name, TensorList};
use crate::spec::RecurrentSpec;
use crate::weights::Role;

pub(crate) struct RecurrentTensors {
    /// The projections that give an input row but for its per-head columns, and those that give these.
    pub inputs: Vec<Linear>,
    pub per_head: Vec<Linear>,
    pub conv: Linear,
    /// `None` if the layer has no matrices.
    pub heads: Option<HeadTensors>,
    pub output: Linear,
}

pub(crate) struct HeadTensors {
    pub decay_rates: String,
    pub step_bias: String,
    pub skip: Option<String>,
    /// The gains of one head, which all heads share, or else of all heads.
    pub norm: String,
}

impl TensorList {
    pub(super) fn recurrent(&mut self, spec: &RecurrentSpec, hidden: usize) -> RecurrentTensors {
        let (shape, heads, values) = (spec.shape, spec.shape.value_heads, spec.shape.value_width());
        let (module, inputs, per_head): (_, &[_], &[_]) = match shape.kind {
            Recurrence::DeltaNet => (
                "linear_attn",
                &[("in_proj_qkv", "attn_qkv", shape.conv_channels()), ("in_proj_z", "attn_gate", values)],
                &[("in_proj_b", "ssm_beta", heads), ("in_proj_a", "ssm_alpha", heads)],
            ),
            // All files hold these two as one tensor. Apart, the second can keep more bits than the first.
            Recurrence::Mamba2 => (
                "mamba",
                &[("in_proj_zxbc", "ssm_in_zxbc", values + shape.conv_channels())],
                &[("in_proj_dt", "ssm_in_dt", heads)],
            ),
            Recurrence::ShortConv => ("conv", &[("in_proj", "shortconv.in_proj", shape.input_width())], &[]),
            Recurrence::TokenShift => unreachable!("a token shift has no weights, and is no model's layer"),
        };
        let (conv, output) = match shape.kind {
            Recurrence::ShortConv => (Name("conv", "shortconv.conv"), Name("out_proj", "shortconv.out_proj")),
            _ => (Name("conv1d", "ssm_conv1d"), Name("out_proj", "ssm_out")),
        };

        let layer_prefix = self.prefixes[0].clone();
        self.prefixes[0] += &format!("{module}.");
        let mut projections = |parts: &[(&str, &str, usize)], role| {
            let projection = |&(name, gguf_name, rows): &(&str, &str, usize)| {
                self.linear(Name(name, gguf_name), [rows, hidden], role, spec.projection_bias)
            };
            parts.iter().map(projection).collect()
        };
        let is_mamba = shape.kind == Recurrence::Mamba2;
        let tensors = RecurrentTensors {
            inputs: projections(inputs, Role::Matrix),
            per_head: projections(per_head, Role::PerHead),
            conv: self.linear(conv, [shape.conv_channels(), shape.taps], Role::Vector, spec.conv_bias),
            heads: (shape.matrix_values() > 0).then(|| HeadTensors {
                decay_rates: self.tensor(Name("A_log", "ssm_a"), &[heads], Role::Vector),
                step_bias: self.tensor(Name("dt_bias", "ssm_dt.bias"), &[heads], Role::Vector),
                skip: is_mamba.then(|| self.tensor(Name("D", "ssm_d"), &[heads], Role::Vector)),
                norm: self.norm(Name("norm", "ssm_norm"), if is_mamba { values } else { shape.value_dim }),
            }),
            output: self.linear(output, [hidden, values], Role::Matrix, spec.projection_bias),
        };
        self.prefixes[0] = layer_prefix;
        tensors
    }
}
