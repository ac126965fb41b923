//! The part of a fingerprint that stands for a spec.
//!
//! Context files name their model by its fingerprint, so a model's fingerprint must never change. The first fields
//! describe a model whose layers are all Llama's. Every other setting is hashed only where it differs from that, so a
//! new setting leaves the models without it as they were.

use rekindle_kernels::Gating;

use super::fields::Fields;
use crate::spec::{
    AttentionSpec, ExpertsSpec, Ffn, HeadSpec, LayerSpec, Llama3Scaling, Mixer, ModelSpec, Rope, RopeScaling, Yarn,
};

/// A setting's name and its value.
type Setting = (&'static str, Vec<u8>);

pub(super) fn spec_fields(spec: &ModelSpec) -> Fields {
    // Without `..`, a new setting does not compile until it is hashed.
    let &ModelSpec {
        vocab_size,
        context_length,
        hidden_size,
        embedding_scale,
        per_layer_embedding,
        ref layers,
        norm_epsilon,
        norm_offset,
        head: HeadSpec { tied, logit_divisor, soft_cap },
    } = spec;
    let (Mixer::Attention(first), mlp_size) = (&layers[0].mixer, layers[0].ffn.dense_size().unwrap_or(0));
    let &AttentionSpec { query_heads, kv_heads, head_dim, qkv_bias, output_bias, qk_norms, ref rope, .. } = first;

    let mut fields = Fields::new("rekindle decoder checkpoint 1");
    let counts = [vocab_size, context_length, hidden_size, mlp_size, layers.len(), query_heads, kv_heads, head_dim];
    fields
        .add("sizes", sizes(counts))
        .add("switches", [qkv_bias, output_bias, qk_norms, tied].map(u8::from))
        .add("norm epsilon", norm_epsilon.to_le_bytes())
        .add("rope theta", rope.theta.to_le_bytes());
    if let Some((name, value)) = rope.scaling.as_ref().map(scaling_setting) {
        fields.add(name, value);
    }

    let model_settings = [
        ("embedding scale", embedding_scale, 1.0),
        ("per-layer embedding", per_layer_embedding.unwrap_or(0) as f32, 0.0),
        ("norm offset", norm_offset, 0.0),
        ("logit divisor", logit_divisor, 1.0),
        ("soft cap", soft_cap.unwrap_or(0.0), 0.0),
    ];
    for (name, value, _) in model_settings.into_iter().filter(|(_, value, assumed)| value != assumed) {
        fields.add(name, value.to_le_bytes());
    }

    let rope = Rope { scaling: rope.scaling.clone(), ..Rope::plain(rope.theta, head_dim) };
    let attention = AttentionSpec {
        qkv_bias,
        output_bias,
        qk_norms,
        ..AttentionSpec::plain(query_heads, kv_heads, head_dim, rope)
    };
    let assumed = layer_settings(&LayerSpec::plain(attention, mlp_size));
    for (index, layer) in layers.iter().enumerate() {
        for (name, value) in layer_settings(layer).into_iter().filter(|setting| !assumed.contains(setting)) {
            fields.add(&format!("layer {index}: {name}"), value);
        }
    }
    fields
}

fn layer_settings(layer: &LayerSpec) -> Vec<Setting> {
    let &LayerSpec { mixer: Mixer::Attention(ref attention), ffn, gating, post_norms, branch_scale, output_scale } =
        layer;
    let mut settings = attention_settings(attention);
    settings.extend([
        match gating {
            Gating::Silu => ("silu", Vec::new()),
            Gating::Relu => ("relu", Vec::new()),
            Gating::Gelu => ("gelu", Vec::new()),
            Gating::GeluTanh => ("tanh gelu", Vec::new()),
            Gating::ClampedSwiglu { alpha, limit } => ("clamped swiglu", floats([alpha, limit])),
        },
        ("post norms", vec![post_norms.into()]),
        ("branch scale", floats([branch_scale])),
        ("output scale", vec![output_scale.into()]),
        ("mlp size", sizes(ffn.dense_size())),
    ]);
    if let Ffn::Experts(experts) = ffn {
        let ExpertsSpec {
            count,
            top_k,
            intermediate_size,
            renormalize,
            biases,
            expert_scales,
            shared_size: _,
            separate_norms,
        } = experts;
        settings.push(("experts", sizes([count, top_k, intermediate_size])));
        let switches = [
            ("renormalized routing", renormalize),
            ("expert biases", biases),
            ("expert scales", expert_scales),
            ("separate expert norms", separate_norms),
        ];
        settings.extend(switches.into_iter().filter(|&(_, is_on)| is_on).map(|(name, _)| (name, Vec::new())));
    }
    settings
}

fn attention_settings(attention: &AttentionSpec) -> Vec<Setting> {
    let &AttentionSpec {
        query_heads,
        kv_heads,
        head_dim,
        window,
        rope: Rope { theta, rotary_dim, ref scaling, magnitude },
        score_divisor,
        query_scaling,
        qkv_bias,
        output_bias,
        qk_norms,
        value_norm,
        values_from_keys,
        sinks,
        kv_from,
    } = attention;
    let query_scaling = query_scaling.map(|scaling| [floats([scaling.beta]), sizes([scaling.step])].concat());
    vec![
        ("heads", sizes([query_heads, kv_heads, head_dim])),
        ("window", sizes(window)),
        ("rope", [floats([theta, magnitude]), sizes([rotary_dim])].concat()),
        scaling.as_ref().map_or(("unscaled rope", Vec::new()), scaling_setting),
        ("score divisor", floats([score_divisor])),
        ("query scaling", query_scaling.unwrap_or_default()),
        ("switches", [qkv_bias, output_bias, qk_norms].map(u8::from).to_vec()),
        ("value norm", vec![value_norm.into()]),
        ("values from keys", vec![values_from_keys.into()]),
        ("sinks", vec![sinks.into()]),
        ("kv from", sizes(kv_from)),
    ]
}

fn scaling_setting(scaling: &RopeScaling) -> Setting {
    match *scaling {
        RopeScaling::Llama3(Llama3Scaling { factor, low_turns, high_turns, original_context }) => {
            ("llama3 scaling", floats([factor, low_turns, high_turns, original_context]))
        }
        RopeScaling::Yarn(Yarn { factor, beta_slow, beta_fast, original_context, truncate }) => {
            ("yarn", floats([factor, beta_slow, beta_fast, original_context, truncate.into()]))
        }
        RopeScaling::Divisors(ref divisors) => ("rope divisors", floats(divisors.iter().copied())),
    }
}

fn sizes(values: impl IntoIterator<Item = usize>) -> Vec<u8> {
    values.into_iter().flat_map(|value| (value as u64).to_le_bytes()).collect()
}

fn floats(values: impl IntoIterator<Item = f32>) -> Vec<u8> {
    values.into_iter().flat_map(f32::to_le_bytes).collect()
}
