//! The numbers of parameters, which leave out the multi-token head and the vision tower.

use std::fs::{self, File};
use std::io::Write;

use safetensors::SafeTensors;
use serde_json::{Map, json};

use crate::fixture::{self, Scratch};

#[test]
fn a_hybrid_has_as_many_parameters_as_its_text_model_s_tensors() {
    let mut checked = 0;
    for folder in fixture::list("families") {
        let checkpoint = fixture::open_folder(&folder).unwrap();
        if checkpoint.spec().recurrent_shape().is_none() {
            continue;
        }
        let bytes = fs::read(folder.join("model.safetensors")).unwrap();
        let tensors = SafeTensors::deserialize(&bytes).unwrap();
        let text_model = tensors.iter().filter(|(name, _)| !name.starts_with("mtp.") && !name.contains(".visual."));
        let stored: usize = text_model.map(|(_, tensor)| tensor.shape().iter().product::<usize>()).sum();
        assert_eq!(checkpoint.spec().parameters(), stored, "{}", folder.display());

        let file = fixture::path("gguf/families").join(folder.file_name().unwrap()).with_extension("gguf");
        if file.exists() {
            assert_eq!(fixture::open_folder(&file).unwrap().spec().parameters(), stored, "{}", file.display());
        }
        checked += 1;
    }
    assert!(checked > 0);
}

/// What the sizes of Qwen3.5 differ in.
struct Qwen {
    layers: usize,
    width: usize,
    heads: usize,
    kv_heads: usize,
    value_heads: usize,
    /// The width of the dense MLP, or of every expert.
    mlp: usize,
    experts: usize,
    tied: bool,
}

const VOCABULARY: usize = 248_320;

impl Qwen {
    fn layer_tensors(&self, layer: usize) -> Vec<(&'static str, Vec<usize>)> {
        let Self { width, heads, kv_heads, value_heads, mlp, experts, .. } = *self;
        let (values, channels) = (128 * value_heads, 128 * (2 * 16 + value_heads));
        let norms = vec![("input_layernorm.weight", vec![width]), ("post_attention_layernorm.weight", vec![width])];
        let mixer = match layer % 4 {
            3 => vec![
                ("self_attn.q_proj.weight", vec![2 * heads * 256, width]),
                ("self_attn.k_proj.weight", vec![kv_heads * 256, width]),
                ("self_attn.v_proj.weight", vec![kv_heads * 256, width]),
                ("self_attn.o_proj.weight", vec![width, heads * 256]),
                ("self_attn.q_norm.weight", vec![256]),
                ("self_attn.k_norm.weight", vec![256]),
            ],
            _ => vec![
                ("linear_attn.in_proj_qkv.weight", vec![channels, width]),
                ("linear_attn.in_proj_z.weight", vec![values, width]),
                ("linear_attn.in_proj_b.weight", vec![value_heads, width]),
                ("linear_attn.in_proj_a.weight", vec![value_heads, width]),
                ("linear_attn.conv1d.weight", vec![channels, 1, 4]),
                ("linear_attn.A_log", vec![value_heads]),
                ("linear_attn.dt_bias", vec![value_heads]),
                ("linear_attn.norm.weight", vec![128]),
                ("linear_attn.out_proj.weight", vec![width, values]),
            ],
        };
        let ffn = match experts {
            0 => vec![
                ("mlp.gate_proj.weight", vec![mlp, width]),
                ("mlp.up_proj.weight", vec![mlp, width]),
                ("mlp.down_proj.weight", vec![width, mlp]),
            ],
            _ => vec![
                ("mlp.gate.weight", vec![experts, width]),
                ("mlp.experts.gate_up_proj", vec![experts, 2 * mlp, width]),
                ("mlp.experts.down_proj", vec![experts, width, mlp]),
                ("mlp.shared_expert_gate.weight", vec![1, width]),
                ("mlp.shared_expert.gate_proj.weight", vec![mlp, width]),
                ("mlp.shared_expert.up_proj.weight", vec![mlp, width]),
                ("mlp.shared_expert.down_proj.weight", vec![width, mlp]),
            ],
        };
        [norms, mixer, ffn].concat()
    }

    /// Its weights are a hole in their file, which takes no room on the disk.
    fn checkpoint(&self) -> Scratch {
        let model_type = if self.experts > 0 { "qwen3_5_moe" } else { "qwen3_5" };
        let mut text = json!({
            "model_type": format!("{model_type}_text"), "vocab_size": VOCABULARY, "max_position_embeddings": 262_144,
            "num_hidden_layers": self.layers, "hidden_size": self.width, "rms_norm_eps": 1e-6,
            "num_attention_heads": self.heads, "num_key_value_heads": self.kv_heads, "head_dim": 256,
            "linear_num_key_heads": 16, "linear_num_value_heads": self.value_heads,
            "linear_key_head_dim": 128, "linear_value_head_dim": 128,
        });
        if self.experts > 0 {
            (text["num_experts"], text["num_experts_per_tok"]) = (self.experts.into(), 8.into());
            text["moe_intermediate_size"] = self.mlp.into();
            text["shared_expert_intermediate_size"] = self.mlp.into();
        } else {
            text["intermediate_size"] = self.mlp.into();
        }
        let copy = Scratch::of(&format!("families/{model_type}"))
            .set("config.json", json!({"text_config": text, "tie_word_embeddings": self.tied}));

        let (mut header, mut end) = (Map::new(), 0);
        let mut add = |name: String, shape: Vec<usize>| {
            let start = end;
            end += 2 * shape.iter().product::<usize>();
            header.insert(name, json!({"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}));
        };
        add("model.language_model.embed_tokens.weight".into(), vec![VOCABULARY, self.width]);
        add("model.language_model.norm.weight".into(), vec![self.width]);
        if !self.tied {
            add("lm_head.weight".into(), vec![VOCABULARY, self.width]);
        }
        for layer in 0..self.layers {
            for (name, shape) in self.layer_tensors(layer) {
                add(format!("model.language_model.layers.{layer}.{name}"), shape);
            }
        }
        let mut header = serde_json::to_vec(&header).unwrap();
        header.resize(header.len().next_multiple_of(8), b' ');
        let mut file = File::create(copy.file("model.safetensors")).unwrap();
        file.write_all(&[&header.len().to_le_bytes(), &header[..]].concat()).unwrap();
        file.set_len((8 + header.len() + end) as u64).unwrap();
        copy
    }
}

/// The numbers are those of transformers' text models.
#[test]
fn qwen_opens_in_its_published_sizes() {
    let small =
        Qwen { layers: 24, width: 1024, heads: 8, kv_heads: 2, value_heads: 16, mlp: 3584, experts: 0, tied: true };
    let dense =
        Qwen { layers: 64, width: 5120, heads: 24, kv_heads: 4, value_heads: 48, mlp: 17408, experts: 0, tied: false };
    let sparse =
        Qwen { layers: 40, width: 2048, heads: 16, kv_heads: 2, value_heads: 32, mlp: 512, experts: 256, tied: false };
    for (qwen, parameters) in [(small, 752_393_024), (dense, 26_895_998_464), (sparse, 34_660_610_688)] {
        let checkpoint = qwen.checkpoint().open().unwrap();
        let spec = checkpoint.spec();
        assert_eq!((spec.parameters(), spec.recurrent_layer_count()), (parameters, qwen.layers / 4 * 3));
        assert_eq!(spec.recurrent_shape().unwrap().matrix_values(), qwen.value_heads * 128 * 128);
    }
}
