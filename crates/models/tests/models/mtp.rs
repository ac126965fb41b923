//! Qwen3.5's multi-token head against llama.cpp's in f32. See `scripts/make_mtp_fixtures.py`.

use rekindle_kernels::cpu::{Cpu, Isa};
use rekindle_kernels::cuda::Cuda;
use rekindle_kernels::reference::Reference;
use rekindle_kernels::{Backend, Batch, Format, Limits};
use rekindle_models::{Checkpoint, Decoder, DraftVocabulary, MtpHead};
use serde::Deserialize;

use crate::drafters::largest_error;
use crate::fixture;
use crate::sequence::Sequence;

const LIMITS: Limits = Limits { rows: 25, outputs: 25, context: 128 };

#[derive(Deserialize)]
struct Expected {
    prompt: Vec<u32>,
    reply: Vec<u32>,
    /// After each token of the reply.
    drafts: Vec<Vec<u32>>,
    kept: Vec<Kept>,
}

#[derive(Deserialize)]
struct Kept {
    /// Its index in the reply.
    anchor: usize,
    /// For each token of its draft, every eighth column.
    logits: Vec<Vec<f32>>,
}

/// The logits of every pass of the kept drafts, each pass having been given llama.cpp's token.
fn head_logits<B: Backend>(
    backend: &mut B,
    model: &Checkpoint,
    expected: &Expected,
    vocabulary: DraftVocabulary,
) -> Vec<Vec<f32>> {
    let checkpoint = model.mtp_head().unwrap().unwrap();
    let mut decoder = Decoder::load(backend, model, LIMITS).unwrap();
    let mut head = MtpHead::load(backend, &checkpoint, LIMITS, 1).unwrap();
    // One more recurrent layer gives the sequence a page for the head's state.
    let mut spec = model.spec().clone();
    spec.layers.push(spec.layers[0].clone());
    let [mut target, mut own] = [&spec, &checkpoint.spec].map(|spec| Sequence::new(backend, spec, LIMITS).unwrap());
    let mut passes = [(); 2].map(|()| backend.batch(LIMITS, &checkpoint.spec.kv_groups()).unwrap());

    let (text, mut position, mut logits) = ([&expected.prompt[..], &expected.reply].concat(), 0, Vec::new());
    for kept in &expected.kept {
        for chunk in text[position..expected.prompt.len() + kept.anchor].chunks(LIMITS.rows) {
            let [batch, features] =
                [&target, &own].map(|sequence| sequence.batch(chunk, position, position + chunk.len()));
            let states = target.states.as_mut().unwrap();
            let read = |backend: &mut B, batch: &B::Batch| {
                head.forward_target(backend, batch, &mut decoder, &mut target.pages, states)
            };
            backend.run(&batch, &mut target.loaded, read).unwrap();
            let store = |backend: &mut B, batch: &B::Batch| head.store_features(backend, batch, &mut own.pages[0]);
            backend.run(&features, &mut own.loaded, store).unwrap();
            position += chunk.len();
        }
        let tokens = [&[text[position]], &expected.drafts[kept.anchor][..]].concat();
        for (depth, &token) in tokens[..kept.logits.len()].iter().enumerate() {
            let spans = if depth == 0 { target.batch(&[token], position, position).states } else { Vec::new() };
            let batch = Batch { states: spans, ..own.batch(&[token], position + depth, 0) };
            let states = target.states.as_mut().filter(|_| depth == 0);
            let pass = |backend: &mut B, batch: &B::Batch| {
                head.pass(backend, batch, &decoder, &mut own.pages[0], states, vocabulary)
            };
            backend.run(&batch, &mut passes[depth.min(1)], pass).unwrap();
            logits.push(backend.read(head.logits(vocabulary), 1).unwrap());
        }
    }
    logits
}

fn assert_agrees<B: Backend>(backend: impl Fn(Format) -> B) {
    for name in ["qwen3_5", "qwen3_5_moe"] {
        let expected: Expected = fixture::read_json(&fixture::path(&format!("mtp/{name}.json")));
        let wanted = Vec::from_iter(expected.kept.iter().flat_map(|kept| kept.logits.concat()));
        for file in [format!("families/{name}"), format!("gguf/families/{name}.gguf")] {
            let backend = &mut backend(Format::F32);
            let logits = head_logits(backend, &fixture::open(&file), &expected, DraftVocabulary::Whole);
            let error = largest_error(&Vec::from_iter(logits.concat().into_iter().step_by(8)), &wanted);
            println!("{file}, {}: largest error {error:.1e}", backend.describe());
            assert!(error < 1e-4, "{file}: {error}");
        }
    }

    // The copy of the output head has the same rows, however they are stored.
    let expected = fixture::read_json(&fixture::path("mtp/qwen3_5.json"));
    for file in ["families/qwen3_5_moe", "gguf/families/qwen3_5-Q4_K_M.gguf", "gguf/families/qwen3_5_moe-Q8_0.gguf"] {
        let model = fixture::open(file);
        let [mut whole, common] = [DraftVocabulary::Whole, DraftVocabulary::Common]
            .map(|vocabulary| head_logits(&mut backend(Format::Bf16), &model, &expected, vocabulary));
        let rare = model.mtp_head().unwrap().unwrap().rare_tokens();
        whole.iter_mut().for_each(|row| drop(row.drain(rare.clone())));
        assert!(!rare.is_empty() && largest_error(&common.concat(), &whole.concat()) < 1e-4, "{file}");
    }
}

#[test]
fn the_head_agrees_at_seven_depths_on_the_reference_and_on_every_cpu_path() {
    assert_agrees(Reference::new);
    Isa::supported().into_iter().for_each(|isa| assert_agrees(|format| Cpu::with_isa(isa, format, Some(1)).unwrap()));
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn the_head_agrees_on_cuda() {
    assert_agrees(|format| Cuda::new(0, format).unwrap());
}
