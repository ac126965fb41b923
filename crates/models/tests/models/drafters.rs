//! Drafters against the `speculators` and `dflash` packages in f32, and the drafters that are refused.

use rekindle_kernels::cpu::{Cpu, Isa};
use rekindle_kernels::cuda::Cuda;
use rekindle_kernels::reference::Reference;
use rekindle_kernels::sampling::NoiseKey;
use rekindle_kernels::selection::{Chain, Draw};
use rekindle_kernels::{Backend, Batch, Format, KvGroup, Limits, Slots};
use rekindle_models::{Decoder, Drafter};
use serde::Deserialize;
use serde_json::json;

use crate::fixture::{self, Scratch, assert_says};

const LAYOUTS: [&str; 4] = ["speculators-dspark", "speculators-dflash", "deepspec", "z-lab"];
const CHUNK: usize = 25;

#[derive(Deserialize)]
struct Expected {
    /// The last is the anchor.
    tokens: Vec<u32>,
    /// Every fourth column of the block's rows.
    logits: Vec<Vec<f32>>,
    draft: Vec<u32>,
    confidences: Vec<f32>,
}

fn check<B: Backend>(mut backend: B, layout: &str) {
    let (folder, target, backend) = (fixture::path("drafters").join(layout), fixture::open("qwen3"), &mut backend);
    let checkpoint = target.drafter(folder.to_str().unwrap()).unwrap();
    let expected: Expected = fixture::read_json(&folder.join("expected.json"));
    let (config, limits) = (checkpoint.config(), Limits { rows: CHUNK, outputs: CHUNK, context: 128 });
    let mut decoder = Decoder::load(backend, &target, limits).unwrap();
    let mut drafter = Drafter::load(backend, &checkpoint, CHUNK, 1).unwrap();
    let shapes = [target.spec().kv_groups()[0].shape, config.backbone.kv_groups()[0].shape];
    let [mut target_pages, mut pages] = shapes.map(|shape| backend.pages(shape, 2).unwrap());
    let [mut reading, mut storing, mut drafting] =
        [0, 1, 1].map(|group| backend.batch(limits, &[KvGroup::full(shapes[group])]).unwrap());
    let batch = |tokens: &[u32], first_slot| {
        let mut batch = Batch::default();
        batch.outputs = batch.push(tokens, [Slots::new(first_slot, &[1, 0])]).collect();
        batch
    };

    let (&anchor, context) = expected.tokens.split_last().unwrap();
    for (index, chunk) in context.chunks(CHUNK).enumerate() {
        let batch = batch(chunk, index * CHUNK);
        let read = |backend: &mut B, batch: &B::Batch| {
            decoder.forward_tapped(
                backend,
                batch,
                std::slice::from_mut(&mut target_pages),
                None,
                |backend, depth, x| drafter.tap(backend, depth, x),
            )
        };
        backend.run(&batch, &mut reading, read).unwrap();
        backend.run(&batch, &mut storing, |backend, batch| drafter.store_features(backend, batch, &mut pages)).unwrap();
    }
    let block = batch(&[vec![anchor], vec![config.mask_token; config.blocks.rows - 1]].concat(), context.len());
    backend.run(&block, &mut drafting, |backend, batch| drafter.forward(backend, batch, &mut pages, &decoder)).unwrap();

    let logits = backend.read(drafter.logits(), expected.logits.len()).unwrap();
    let logits: Vec<f32> = logits.chunks(config.vocab_size).flat_map(|row| row.iter().step_by(4)).copied().collect();
    let (format, error) = (backend.format(), largest_error(&logits, &expected.logits.concat()));
    println!("{layout}, {format}, {}: largest error {error:.1e}", backend.describe());
    assert!(error < if format == Format::F32 { 1e-4 } else { 0.15 }, "{layout} in {format}: {error}");
    if format == Format::F32 {
        let chain = Chain { anchor, temperature: 0.0, noise: NoiseKey::default(), draw: Draw::SharedNoise };
        let draft = drafter.select(backend, &[chain]).unwrap().remove(0);
        assert_eq!(Vec::from_iter(draft.iter().map(|drafted| drafted.drawn.token)), expected.draft, "{layout}");
        let confidences: Vec<f32> = draft.iter().filter_map(|drafted| drafted.confidence).collect();
        assert!(largest_error(&confidences, &expected.confidences) < 1e-4, "{layout}: {confidences:?}");
    }
}

pub fn largest_error(actual: &[f32], expected: &[f32]) -> f32 {
    assert_eq!(actual.len(), expected.len());
    actual.iter().zip(expected).map(|(a, b)| (a - b).abs()).max_by(f32::total_cmp).unwrap_or(0.0)
}

#[test]
fn each_layout_agrees_on_the_reference_and_on_every_cpu_path() {
    for (layout, format) in LAYOUTS.into_iter().flat_map(|layout| [(layout, Format::F32), (layout, Format::Bf16)]) {
        check(Reference::new(format), layout);
        Isa::supported().into_iter().for_each(|isa| check(Cpu::with_isa(isa, format, Some(2)).unwrap(), layout));
    }
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn each_layout_agrees_on_cuda() {
    for (layout, format) in LAYOUTS.into_iter().flat_map(|layout| [(layout, Format::F32), (layout, Format::Bf16)]) {
        check(Cuda::new(0, format).unwrap(), layout);
        check(Cuda::with_ampere_kernels(0, format).unwrap(), layout);
    }
}

#[test]
fn a_drafter_that_does_not_fit_or_is_not_implemented_is_refused_by_name() {
    let cases = [
        ("deepspec", json!({ "hidden_size": 128 }), "a hidden size of 128, not 64"),
        ("deepspec", json!({ "vocab_size": 600 }), "a vocabulary of 600, not 512"),
        ("deepspec", json!({ "num_target_layers": 36 }), "a depth of 36, not 2"),
        ("deepspec", json!({ "target_layer_ids": [1] }), "after 2 layers"),
        ("deepspec", json!({ "target_layer_ids": [-2] }), "target_layer_ids"),
        ("deepspec", json!({ "target_layer_ids": [-1, 0] }), "fc.weight"),
        ("deepspec", json!({ "mask_token_id": 512 }), "mask_token_id"),
        ("deepspec", json!({ "block_size": 4000 }), "block_size"),
        ("deepspec", json!({ "markov_head_type": "rnn" }), "markov_head_type = \"rnn\""),
        ("deepspec", json!({ "markov_rank": 0 }), "confidence_head.proj.weight"),
        ("deepspec", json!({ "architectures": ["Gemma4DSparkModel"] }), "Gemma4DSparkModel"),
        ("z-lab", json!({ "output_multiplier": 0.5 }), "output_multiplier"),
        ("z-lab", json!({ "architectures": ["DFlash2DraftModel"] }), "DFlash2DraftModel"),
        ("speculators-dspark", json!({ "markov_head_type": "gated" }), "markov_head_type = \"gated\""),
        ("speculators-dflash", json!({ "speculators_model_type": "eagle3" }), "eagle3"),
        ("../qwen3", json!({}), "Qwen3ForCausalLM"),
    ];
    let target = fixture::open("qwen3");
    for (layout, fields, cause) in cases {
        let drafter = Scratch::of(&format!("drafters/{layout}")).set("config.json", fields);
        assert_says(target.drafter(drafter.file("").to_str().unwrap()).unwrap_err(), &[cause]);
    }
}
