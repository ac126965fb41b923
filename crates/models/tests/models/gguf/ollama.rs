//! The families' files, rewritten with the names, keys and orders that the versions of Ollama's converter use.

use rekindle_kernels::reference::Reference;
use rekindle_kernels::{Conversion, Format};
use rekindle_models::{Checkpoint, Conversation};
use serde_json::json;

use super::file::{Parts, Stored, string};
use super::vocabularies::{BYTE, CONTROL, NORMAL, USER_DEFINED, list, made_up, raw_tokens, stop_tokens};
use crate::fixture::{self, Scratch, assert_says};
use crate::parity::Case;

impl Parts {
    /// Replaces `old` in the names of keys and tensors.
    fn renamed(mut self, old: &str, new: &str) -> Self {
        let tensors = self.tensors.iter_mut().map(|tensor| &mut tensor.name);
        let names =
            Vec::from_iter(self.keys.iter_mut().map(|(key, ..)| key).chain(tensors).filter(|n| n.contains(old)));
        assert!(!names.is_empty(), "nothing is named {old}");
        names.into_iter().for_each(|name| *name = name.replace(old, new));
        self
    }

    /// Drops the keys that contain `part`.
    fn dropped(mut self, part: &str) -> Self {
        assert!(self.keys.iter().any(|(key, ..)| key.contains(part)), "no key has {part}");
        self.keys.retain(|(key, ..)| !key.contains(part));
        self
    }

    fn count(self, key: &str, value: u32) -> Self {
        self.set(key, 4, value.to_le_bytes())
    }

    fn real(self, key: &str, value: f32) -> Self {
        self.set(key, 6, value.to_le_bytes())
    }

    fn with_tower(mut self, architecture: &str) -> Self {
        for name in ["v.blk.0.attn_q.weight", "a.blk.0.ln1.weight", "mm.linear_1.weight", "model.vision_tower.std_bias"]
        {
            self.tensors.push(Stored { name: name.into(), shape: vec![3, 3, 2, 2], kind: 1, bytes: vec![0; 72] });
        }
        self.count(&format!("{architecture}.vision.block_count"), 1)
            .count(&format!("{architecture}.mm.tokens_per_image"), 256)
    }

    fn with_tokenizer_of(mut self, other: Self) -> Self {
        self.keys.retain(|(key, ..)| !key.starts_with("tokenizer."));
        self.keys.extend(other.keys.into_iter().filter(|(key, ..)| key.starts_with("tokenizer.")));
        self
    }

    fn unnamed_tokenizer(self) -> Self {
        self.set("tokenizer.ggml.pre", 8, string("default"))
    }
}

fn family(name: &str) -> Parts {
    Parts::of(&format!("families/{name}"))
}

/// Compares `parts` with what transformers computes for the checkpoint `name`.
fn check(name: &str, parts: &Parts) {
    let expected = fixture::read_json(&fixture::path(&format!("families/{name}/expected.json")));
    Case { checkpoint: parts.open().unwrap(), expected }.check(Reference::new(Format::F32));
}

fn gpt_oss(name: &str) -> Parts {
    family(name)
        .set("general.architecture", 8, string("gptoss"))
        .count("general.file_type", 4)
        .renamed("gpt-oss.", "gptoss.")
        .dropped("rope.scaling.type")
        .dropped("rope.scaling.yarn_")
        .dropped("expert_feed_forward_length")
        .renamed("attn_output", "attn_out")
        .renamed("attn_sinks.weight", "attn_sinks")
        .renamed("post_attention_norm", "ffn_norm")
        .unnamed_tokenizer()
}

/// The rows of gate and up take turns, as in the checkpoint. A bias has rows of one element.
fn with_interleaved_experts(mut parts: Parts) -> Parts {
    for (layer, kind) in (0..2).flat_map(|layer| [(layer, "weight"), (layer, "bias")]) {
        let name = |part: &str| format!("blk.{layer}.ffn_{part}_exps.{kind}");
        let [mut fused, up] = ["gate", "up"].map(|part| parts.tensor(&name(part)).clone());
        let rows = fused.shape.len() - 2;
        let row_bytes = fused.bytes.len() / fused.shape[rows..].iter().product::<u64>() as usize;
        let pairs = fused.bytes.chunks(row_bytes).zip(up.bytes.chunks(row_bytes));
        fused.bytes = pairs.flat_map(|(gate, up)| [gate, up].concat()).collect();
        fused.shape[rows] *= 2;
        parts = parts.without(&name("gate")).without(&name("up"));
        parts.tensors.push(Stored { name: name("gate_up"), ..fused });
    }
    parts
}

#[test]
fn gpt_oss_has_yarn_and_may_interleave_its_experts() {
    for name in ["gpt_oss", "gpt_oss-mxfp4"] {
        check(name, &gpt_oss(name));
        check(name, &with_interleaved_experts(gpt_oss(name)));
    }
}

#[test]
fn mxfp4_in_its_early_order_is_refused() {
    let mut parts = gpt_oss("gpt_oss-mxfp4");
    parts.tensor("blk.0.ffn_down_exps.weight").kind = 4;
    assert_says(parts.open().unwrap_err(), &["early MXFP4", "blk.0.ffn_down_exps.weight", "ollama pull"]);
}

fn gemma3_without_rope() -> Parts {
    family("gemma3").dropped("gemma3.rope.")
}

#[test]
fn gemma_3_with_a_tower_has_the_settings_that_the_file_leaves_out() {
    let parts = || gemma3_without_rope().with_tower("gemma3");
    check("gemma3", &parts());
    // Published models have transformers' default, which the fixture has not.
    assert_eq!(parts().dropped("layer_norm_rms_epsilon").open().unwrap().spec().norm_epsilon, 1e-6);
}

/// Repeats the first layer's tensors.
fn with_layers(mut parts: Parts, count: u32) -> Parts {
    let first = Vec::from_iter(parts.tensors.iter().filter(|tensor| tensor.name.starts_with("blk.0.")).cloned());
    parts.tensors.retain(|tensor| !tensor.name.starts_with("blk."));
    for (layer, tensor) in (0..count).flat_map(|layer| first.iter().map(move |tensor| (layer, tensor))) {
        parts.tensors.push(Stored { name: tensor.name.replace("blk.0.", &format!("blk.{layer}.")), ..tensor.clone() });
    }
    parts.count("gemma3.block_count", count)
}

#[test]
fn gemma_3_without_a_tower_stretches_its_rope_by_its_size_and_has_no_cap() {
    let spec = |parts, layers| with_layers(parts, layers).open().unwrap().spec().clone();
    let early = || {
        gemma3_without_rope()
            .real("gemma3.rope.global.freq_base", 2e6)
            .real("gemma3.rope.local.freq_base", 2e4)
            .real("gemma3.final_logit_softcapping", 30.0)
    };
    let usual = || family("gemma3").real("gemma3.rope.freq_base", 2e6).real("gemma3.rope.freq_base_swa", 2e4);
    assert_eq!(spec(early(), 26), spec(usual().dropped("rope.scaling"), 26));
    assert_eq!(spec(early(), 34), spec(usual(), 34));
    assert_ne!(spec(usual().dropped("rope.scaling"), 34), spec(usual(), 34));
    let cut_out = gemma3_without_rope().dropped("layer_norm_rms_epsilon");
    assert_eq!(spec(cut_out, 48), spec(family("gemma3").real("gemma3.attention.layer_norm_rms_epsilon", 1e-6), 48));
    // Later versions write a cap only if the config has one.
    assert_eq!(spec(early().renamed("rope.global.", "rope."), 26).head.soft_cap, Some(30.0));
}

#[test]
fn gemma_3_s_tokens_get_their_types_back_and_no_leading_space() {
    let groups: [(i32, &[&str]); 3] = [
        (CONTROL, &["<bos>", "<eos>"]),
        (NORMAL, &["<start_of_turn>", "<end_of_turn>", "<b>", "\n\n", "▁a", "ab", "<>", "▁", "a", "b", "<", ">"]),
        (BYTE, &["<0x0A>"]),
    ];
    let scores = (0..15).map(|id| if id < 7 { 0f32 } else { -(id as f32) }.to_le_bytes());
    let tokenizer = made_up("llama", &groups, &["a b", "▁ a"]).set("tokenizer.ggml.scores", 9, list(6, scores));
    let checkpoint = family("gemma3").with_tokenizer_of(tokenizer).unnamed_tokenizer().open().unwrap();
    let expected = ["<bos>", "a", " ", "ab", "<b>", "\n\n", "<", ">", "<end_of_turn>"];
    assert_eq!(raw_tokens(&checkpoint, "a ab<b>\n\n<><end_of_turn>"), expected);
    assert!(checkpoint.tokenizer().unwrap().is_special(2));
    assert_eq!(stop_tokens(&checkpoint), ["<eos>", "<end_of_turn>"]);
}

#[test]
fn only_the_image_placeholder_may_lie_beyond_the_embedding() {
    let pieces = Vec::from_iter((0..510).map(|id| format!("p{id}")));
    let pieces = Vec::from_iter(pieces.iter().map(String::as_str));
    let ending_with = |last: &[&str]| {
        let tokenizer =
            made_up("llama", &[(CONTROL, &["<bos>", "<eos>"]), (NORMAL, &pieces), (USER_DEFINED, last)], &[]);
        family("gemma3").with_tokenizer_of(tokenizer).open()
    };
    assert!(ending_with(&["<image_soft_token>"]).unwrap().tokenizer().unwrap().is_special(512));
    assert_says(ending_with(&["<other>"]).unwrap_err(), &["513 tokens", "embedding has 512"]);
    assert_says(ending_with(&["<image_soft_token>", "<other>"]).unwrap_err(), &["514 tokens"]);
}

fn gemma4(name: &str) -> Parts {
    family(name)
        .with_tower("gemma4")
        .count("gemma4.audio.block_count", 1)
        .set("tokenizer.ggml.model", 8, string("llama"))
        .set("tokenizer.ggml.pre", 8, string("gemma4"))
        .set("tokenizer.ggml.scores", 9, list(6, (0..512).map(|id| (id as f32).to_le_bytes())))
        .set("tokenizer.ggml.add_bos_token", 7, [0])
        .without("tokenizer.ggml.add_space_prefix")
}

fn passage_tokens(checkpoint: &Checkpoint) -> Vec<u32> {
    let inputs: serde_json::Value = fixture::read_json(&fixture::path("inputs.json"));
    checkpoint.tokenizer().unwrap().encode_raw(inputs["passage"].as_str().unwrap(), true).unwrap()
}

#[test]
fn gemma_4_follows_its_merges_and_may_name_its_experts_scales_otherwise() {
    check("gemma4-e2b", &gemma4("gemma4-e2b"));
    let parts = gemma4("gemma4-experts").renamed("ffn_down_exps.scale", "ffn_gate_inp.per_expert_scale");
    check("gemma4-experts", &parts);
    assert_eq!(passage_tokens(&parts.open().unwrap()), passage_tokens(&fixture::open("families/gemma4-experts")));
}

fn mistral(name: &str) -> Parts {
    family(name)
        .with_tower("mistral3")
        .count("mistral3.image_token_index", 10)
        .count("mistral3.spatial_merge_size", 2)
        .set("mistral3.source_quantization", 8, string("hf_fp8"))
        .unnamed_tokenizer()
}

fn ministral() -> Parts {
    mistral("ministral3")
        .renamed("yarn_beta_", "beta_")
        .renamed("yarn_log_multiplier", "mscale_all_dim")
        .renamed("attention.temperature_scale", "rope.scaling_beta")
        .real("mistral3.rope.scaling.mscale", 1.0)
}

#[test]
fn ministral_3_has_other_names_for_yarn_and_mistral_small_has_them_empty() {
    check("ministral3", &ministral());
    let small = mistral("mistral3").set("mistral3.rope.scaling.type", 8, string(""));
    let empty = ["factor", "beta_fast", "beta_slow"].map(|key| format!("mistral3.rope.scaling.{key}"));
    check("mistral3", &empty.iter().fold(small, |parts, key| parts.real(key, 0.0)));

    // The fixture's values are the defaults, so these show that they are read.
    let other = ministral()
        .real("mistral3.rope.scaling.beta_fast", 4.0)
        .real("mistral3.rope.scaling.beta_slow", 2.0)
        .real("mistral3.rope.scaling.mscale", 0.5);
    let checkpoint = Scratch::of("families/ministral3").edit_json("config.json", |config| {
        let rope = config["text_config"]["rope_parameters"].as_object_mut().unwrap();
        rope.extend([("beta_fast", 4.0), ("beta_slow", 2.0), ("mscale", 0.5)].map(|(key, x)| (key.into(), json!(x))));
    });
    assert_eq!(other.open().unwrap().spec(), checkpoint.open().unwrap().spec());
}

#[test]
fn ministral_3_without_its_yarn_is_refused() {
    let parts = ministral().dropped("rope.scaling.").count("mistral3.rope.scaling.original_context_length", 128);
    assert_says(parts.open().unwrap_err(), &["mistral3.rope.scaling_beta", "YaRN", "ollama pull"]);
}

#[test]
fn qwen3_s_experts_take_their_size_from_the_tensors_and_say_whether_they_renormalize() {
    let parts =
        |flag| family("qwen3_moe").dropped("expert_feed_forward_length").set("qwen3moe.norm_top_k_prob", 7, [flag]);
    check("qwen3_moe", &parts(1));
    assert!(!parts(0).open().unwrap().spec().expert_layers().next().unwrap().renormalize);
}

#[test]
fn qwen3_5_lists_its_kv_heads_and_keeps_its_multi_token_head_beside_the_layers() {
    let mut parts = family("qwen3_5_moe").renamed("ssm_dt.bias", "ssm_dt").renamed("blk.3.", "mtp.layers.0.");
    let kv_heads = parts.open().unwrap().spec().group_layers(0)[0].kv_heads as u32;
    parts = parts.dropped("nextn_predict_layers").dropped("recurrent_layers").dropped("full_attention_interval");
    let parts = parts
        .count("qwen35moe.block_count", 3)
        .count("qwen35moe.feed_forward_length", 0)
        .count("qwen35moe.image_token_id", 500)
        .count("qwen35moe.vision_start_token_id", 501)
        .set("qwen35moe.attention.head_count_kv", 9, list(4, [0, kv_heads, 0].map(u32::to_le_bytes).iter()))
        .set("qwen35moe.mrope_sections", 9, list(5, [3i32, 3, 2].map(i32::to_le_bytes).iter()))
        .set("qwen35moe.rope.mrope_interleaved", 7, [1])
        .with_tower("qwen35moe");
    check("qwen3_5_moe", &parts);
}

#[test]
fn lfm2_and_nemotron_have_other_names_and_take_sizes_from_their_tensors() {
    let lfm2 = family("lfm2-Q4_0").renamed("token_embd_norm", "output_norm").count("lfm2.feed_forward_length", 96);
    let nemotron = family("nemotron_h-latent-Q4_0")
        .renamed("ffn_latent_down", "ffn_latent_in")
        .renamed("ffn_latent_up", "ffn_latent_out")
        .dropped("moe_latent_size");
    for (name, parts) in [("lfm2-Q4_0", lfm2), ("nemotron_h-latent-Q4_0", nemotron)] {
        let checkpoint = parts.open().unwrap().converted(Conversion::Float(Format::F32));
        let expected = fixture::read_json(&fixture::path(&format!("gguf/families/{name}.json")));
        Case { checkpoint, expected }.check(Reference::new(Format::F32));
    }
}

#[test]
fn an_unnamed_tokenizer_is_the_family_s_and_its_padding_is_no_text() {
    let groups: [(i32, &[&str]); 3] = [
        (CONTROL, &["<s>", "</s>", "<stop>"]),
        (NORMAL, &["it's", "it", "'s", "Ġ", "12", "1", "2", "[PAD", "]"]),
        (USER_DEFINED, &["[PAD1]"]),
    ];
    let tokenizer = || {
        made_up("gpt2", &groups, &[]).unnamed_tokenizer().set(
            "tokenizer.ggml.eos_token_ids",
            9,
            list(5, [1i32, 2].map(i32::to_le_bytes).iter()),
        )
    };
    let open = |parts: Parts| parts.with_tokenizer_of(tokenizer()).open();
    let (harmony, tekken) = (open(gpt_oss("gpt_oss")).unwrap(), open(ministral()).unwrap());
    assert_eq!(raw_tokens(&harmony, "it's 12[PAD1]"), ["it's", " ", "12", "[PAD", "1", "]"]);
    assert_eq!(raw_tokens(&tekken, "it's 12"), ["<s>", "it", "'s", " ", "1", "2"]);
    assert_eq!(stop_tokens(&tekken), ["</s>", "<stop>"]);
    // Granite's and Phi's differ from model to model.
    for name in ["granite", "phi4"] {
        assert_says(open(family(name)).unwrap_err(), &["tokenizer without a name"]);
    }
}

#[test]
fn a_file_without_a_chat_template_takes_one_from_a_file_or_a_checkpoint() {
    let bare = || gemma4("gemma4").dropped("tokenizer.chat_template").open().unwrap();
    assert!(bare().chat_template().unwrap().is_none());
    let with = |path: std::path::PathBuf| bare().with_chat_template(path.to_str().unwrap(), None);
    let prompt = |checkpoint: Checkpoint| {
        let conversation = Conversation::new(vec![json!({"role": "user", "content": "Who keeps the lamp?"})]);
        checkpoint.chat_template().unwrap().unwrap().encode(&checkpoint.tokenizer().unwrap(), &conversation).unwrap()
    };
    for name in ["families/gemma4", "families/gemma4/chat_template.jinja"] {
        assert_eq!(prompt(with(fixture::path(name)).unwrap()), prompt(fixture::open("families/gemma4")));
    }

    let folder = Scratch::of("families/gemma4")
        .without("chat_template.jinja")
        .edit("go", |bytes| bytes.extend(b"{{- range .Messages }}{{ .Content }}{{ end }}"))
        .edit("large", |bytes| bytes.resize(2 << 20, b' '));
    assert_says(with(folder.file("")).unwrap_err(), &["chat template", "has none"]);
    assert_says(with(folder.file("large")).unwrap_err(), &["large is too large"]);
    assert_says(with("no/such.jinja".into()).unwrap_err(), &["could not read no/such.jinja"]);
    assert_says(with(folder.file("go")).unwrap().chat_template().unwrap_err(), &["chat template cannot be used"]);
}
