//! The part of a fingerprint that stands for a spec.
//!
//! Context files name their model by its fingerprint, so a model's fingerprint must never change. The first fields
//! describe a model whose layers are all Llama's. Every other setting is hashed only where it differs from that, so a
//! new setting leaves the models without it as they were.

use rekindle_kernels::state::{Recurrence, RecurrentShape};
use rekindle_kernels::{Gating, KeyHeadOrder};

use super::fields::Fields;
use crate::spec::{
    AttentionSpec, ExpertsSpec, Ffn, HeadSpec, LayerSpec, Llama3Scaling, Mixer, ModelSpec, RecurrentSpec, Rope,
    RopeScaling, RouterScoring, Yarn,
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
    let (_, first) = spec.attention_layers().next().expect("every model has attention");
    let mlp_size = layers[0].dense_size().unwrap_or(0);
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
    let &LayerSpec { ref mixer, ffn, gating, gate_projection, post_norms, branch_scale, output_scale } = layer;
    let mut settings = match mixer {
        Some(Mixer::Attention(attention)) => attention_settings(attention),
        Some(Mixer::Recurrent(recurrent)) => recurrent_settings(recurrent),
        None => vec![("no mixer", Vec::new())],
    };
    settings.extend([
        match gating {
            Gating::Silu => ("silu", Vec::new()),
            Gating::Gelu => ("gelu", Vec::new()),
            Gating::Relu => ("relu", Vec::new()),
            Gating::GeluTanh => ("tanh gelu", Vec::new()),
            Gating::ClampedSwiglu { alpha, limit } => ("clamped swiglu", floats([alpha, limit])),
        },
        ("post norms", vec![post_norms.into()]),
        ("branch scale", floats([branch_scale])),
        ("output scale", vec![output_scale.into()]),
        ("mlp size", sizes(layer.dense_size())),
        ("gate projection", vec![gate_projection.into()]),
    ]);
    if let Some(Ffn::Experts(experts)) = ffn {
        settings.extend(expert_settings(experts));
    }
    settings
}

/// The assumed layer has no experts to differ from, so these are listed only where they are switched on.
fn expert_settings(experts: ExpertsSpec) -> Vec<Setting> {
    let ExpertsSpec {
        count,
        top_k,
        intermediate_size,
        scoring,
        renormalize,
        routed_scale,
        biases,
        expert_scales,
        shared_size: _,
        shared_gate,
        latent_size,
        separate_norms,
    } = experts;
    let mut settings = vec![("experts", sizes([count, top_k, intermediate_size]))];
    let switches = [
        ("renormalized routing", renormalize),
        ("expert biases", biases),
        ("expert scales", expert_scales),
        ("separate expert norms", separate_norms),
        ("shared expert gate", shared_gate),
    ];
    settings.extend(switches.into_iter().filter(|&(_, is_on)| is_on).map(|(name, _)| (name, Vec::new())));
    if let RouterScoring::Sigmoid { choice_bias, epsilon } = scoring {
        settings.push(("sigmoid routing", floats([choice_bias.into(), epsilon])));
    }
    settings.extend((routed_scale != 1.0).then(|| ("routed scale", floats([routed_scale]))));
    settings.extend(latent_size.map(|size| ("latent size", sizes([size]))));
    settings
}

fn recurrent_settings(recurrent: &RecurrentSpec) -> Vec<Setting> {
    let &RecurrentSpec {
        shape: RecurrentShape { kind, key_heads, key_dim, value_heads, value_dim, taps },
        key_head_order,
        log_decay_rates,
        conv_bias,
        projection_bias,
    } = recurrent;
    let kind = match kind {
        Recurrence::DeltaNet => "gated deltanet",
        Recurrence::Mamba2 => "mamba-2",
        Recurrence::ShortConv => "short convolution",
        Recurrence::TokenShift => "token shift",
    };
    let switches = [key_head_order == KeyHeadOrder::Tiled, log_decay_rates, conv_bias, projection_bias];
    vec![
        (kind, sizes([key_heads, key_dim, value_heads, value_dim, taps])),
        ("recurrent switches", switches.map(u8::from).to_vec()),
    ]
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
        output_gate,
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
        ("output gate", vec![output_gate.into()]),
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
