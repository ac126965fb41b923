//! llama.cpp's names for things.

/// What Llama 3's rope scaling divides each frequency by.
pub const ROPE_DIVISORS: &str = "rope_freqs.weight";

const MODULES: [(&str, &str); 14] = [
    ("model.embed_tokens", "token_embd"),
    ("model.norm", "output_norm"),
    ("lm_head", "output"),
    ("input_layernorm", "attn_norm"),
    ("self_attn.q_proj", "attn_q"),
    ("self_attn.k_proj", "attn_k"),
    ("self_attn.v_proj", "attn_v"),
    ("self_attn.o_proj", "attn_output"),
    ("self_attn.q_norm", "attn_q_norm"),
    ("self_attn.k_norm", "attn_k_norm"),
    ("post_attention_layernorm", "ffn_norm"),
    ("mlp.gate_proj", "ffn_gate"),
    ("mlp.up_proj", "ffn_up"),
    ("mlp.down_proj", "ffn_down"),
];

/// A file's name for the tensor that transformers calls `name`.
pub fn in_file(name: &str) -> String {
    let renamed = MODULES.iter().find(|(module, _)| name.contains(module));
    renamed.map_or(name.to_owned(), |(from, to)| name.replace(from, to)).replace("model.layers.", "blk.")
}

/// Whether the decoder has a use for tensors of this kind. Others are biases, scales or heads that it would ignore.
pub fn is_implemented(stored: &str) -> bool {
    let in_layer = stored.strip_prefix("blk.").and_then(|rest| rest.split_once('.'));
    match in_layer.map_or(stored, |(_, name)| name).split_once('.') {
        Some((module, "weight")) => stored == ROPE_DIVISORS || MODULES.iter().any(|&(_, known)| known == module),
        Some((module, "bias")) => ["attn_q", "attn_k", "attn_v", "attn_output"].contains(&module),
        _ => false,
    }
}

/// The name of a `general.file_type`.
pub fn mixture(file_type: u32) -> Option<&'static str> {
    Some(match file_type {
        2 => "Q4_0",
        3 => "Q4_1",
        7 => "Q8_0",
        8 => "Q5_0",
        9 => "Q5_1",
        10 => "Q2_K",
        11 => "Q3_K_S",
        12 => "Q3_K_M",
        13 => "Q3_K_L",
        14 => "Q4_K_S",
        15 => "Q4_K_M",
        16 => "Q5_K_S",
        17 => "Q5_K_M",
        18 => "Q6_K",
        21 => "Q2_K_S",
        25 => "IQ4_NL",
        26 => "IQ3_S",
        27 => "IQ3_M",
        30 => "IQ4_XS",
        38 => "MXFP4_MOE",
        _ => return None,
    })
}
