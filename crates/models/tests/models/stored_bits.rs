//! Whole models give the bits that are stored for the arithmetic version, so that a cached page is never stale.
//!
//! The hashes hold for any C library. The only functions of one that enter them are the f64 powers and logarithms in
//! position embeddings, and rounding them to f32 drops the digits in which libraries differ.

#[path = "../../../kernels/tests/stored_bits/mod.rs"]
mod comparison;
#[path = "../../../kernels/tests/inputs/formats.rs"]
mod formats;

use std::fs;

use blake3::Hasher;
use rekindle_kernels::cpu::{Cpu, Isa};
use rekindle_kernels::{Conversion, DeviceOps, Format, KvStorage, Limits, PAGE_TOKENS, RecurrentOps};
use rekindle_models::{Checkpoint, Decoder, Drafter, DrafterCheckpoint, Llama3Scaling, Rope, RopeScaling};

use crate::fixture::{self, FAMILIES};
use crate::sequence::Sequence;

/// Two prefill chunks, a draft and a decode step. They pass the 256 keys at which attention starts a second segment.
const STEPS: [usize; 4] = [150, 120, 7, 1];
const LIMITS: Limits = Limits { rows: STEPS[0], outputs: STEPS[0], context: 5 * PAGE_TOKENS };
const GGUF_FILES: [&str; 4] = ["llama-BF16", "mistral-F32", "qwen2-Q4_0", "qwen3-Q4_K_M"];
/// Between them they have every operation and weight format that the checkpoints above lack.
const FAMILY_FIXTURES: [&str; 19] = [
    "families/gemma3_text",
    "families/gemma4-e2b",
    "families/gemma4_unified",
    "families/gpt_oss",
    "families/gpt_oss-mxfp4",
    "families/granitemoehybrid-experts",
    "families/granitemoehybrid-mamba",
    "families/lfm2_moe",
    "families/ministral3-fp8",
    "families/nemotron_h",
    "families/nemotron_h-latent",
    "families/phi4-mini",
    "families/qwen3_5_moe",
    "families/qwen3_5_text",
    "families/qwen3_moe-dense-layers",
    "families/smollm3",
    "gguf/families/gemma4-experts-Q4_K_M.gguf",
    "gguf/families/qwen3_5-Q4_K_M.gguf",
    "gguf/families/qwen3_moe-Q4_K_M.gguf",
];

struct Case {
    name: String,
    target: Checkpoint,
    drafter: Option<std::sync::Arc<DrafterCheckpoint>>,
}

fn cases() -> Vec<Case> {
    let plain = |name: &str, target| Case { name: name.to_owned(), target, drafter: None };
    let gguf = |name| fixture::open(&format!("gguf/{name}.gguf"));
    let mut cases = Vec::from(FAMILIES.map(|family| plain(family, fixture::open(family))));
    cases.extend(GGUF_FILES.map(|name| plain(name, gguf(name))));
    cases.extend(FAMILY_FIXTURES.map(|name| plain(name, fixture::open(name))));
    cases.extend([
        plain("qwen2 as q8", fixture::open("qwen2").converted(Conversion::Q8)),
        plain("qwen3 as q4", fixture::open("qwen3").converted(Conversion::Q4)),
        plain("qwen3-Q4_K_M as f16", gguf("qwen3-Q4_K_M").converted(Conversion::Float(Format::F16))),
    ]);
    for folder in fs::read_dir(fixture::path("drafters")).unwrap().map(Result::unwrap) {
        let target = fixture::open("qwen3");
        let drafter = target.drafter(folder.path().to_str().unwrap()).unwrap();
        cases.push(Case { name: format!("drafter {}", folder.file_name().display()), target, drafter: Some(drafter) });
    }
    cases.sort_by(|a, b| a.name.cmp(&b.name));
    cases
}

/// Adds the bytes of a sequence's pages as the lower cache tiers get them.
fn hash_pages(cpu: &mut Cpu, sequence: &Sequence<Cpu>, tokens: usize, hasher: &mut Hasher) {
    let mut pools = Vec::from_iter(sequence.pages.iter().map(|pages| (cpu.page_io(pages).unwrap(), &sequence.table)));
    pools.extend(sequence.states.as_ref().map(|states| (cpu.state_io(states).unwrap(), &sequence.state_pages)));
    for (page_io, pages) in pools {
        let mut bytes = vec![0; page_io.page_bytes()];
        for (index, &page) in pages.iter().enumerate() {
            page_io.read(page, PAGE_TOKENS.min(tokens.saturating_sub(index * PAGE_TOKENS)), &mut bytes).unwrap();
            hasher.update(&bytes);
        }
    }
}

/// Hashes the logits of every step, and the pages of the target and of any drafter.
fn run(cpu: &mut Cpu, case: &Case) -> blake3::Hash {
    let mut decoder = Decoder::load(cpu, &case.target, LIMITS).unwrap();
    let mut target = Sequence::new(cpu, case.target.spec(), LIMITS).unwrap();
    let mut drafting = case.drafter.as_ref().map(|checkpoint| {
        let drafter = Drafter::load(cpu, checkpoint, LIMITS.rows, 1).unwrap();
        (drafter, Sequence::new(cpu, &checkpoint.config().backbone, LIMITS).unwrap())
    });

    let (mut hasher, mut length) = (Hasher::new(), 0);
    for rows in STEPS {
        let tokens: Vec<u32> = (length..length + rows).map(|position| (position * 131 % 397) as u32).collect();
        let batch = target.batch(&tokens, length, length + rows);
        cpu.run(&batch, &mut target.loaded, |cpu, batch| {
            decoder.forward_tapped(cpu, batch, &mut target.pages, target.states.as_mut(), |cpu, layer, residual| {
                drafting.as_mut().map_or(Ok(()), |(drafter, _)| drafter.tap(cpu, layer, residual))
            })
        })
        .unwrap();
        if let Some((drafter, cache)) = &mut drafting {
            cpu.run(&batch, &mut cache.loaded, |cpu, batch| drafter.store_features(cpu, batch, &mut cache.pages[0]))
                .unwrap();
        }
        let logits = cpu.read(decoder.logits(), rows).unwrap();
        assert!(logits.iter().all(|logit| logit.is_finite()), "{} gives logits that are not finite", case.name);
        add_floats(&mut hasher, &logits);
        length += rows;
    }
    hash_pages(cpu, &target, length, &mut hasher);
    if let Some((_, cache)) = &drafting {
        hash_pages(cpu, cache, length, &mut hasher);
    }
    hasher.finalize()
}

fn add_floats(hasher: &mut Hasher, values: &[f32]) {
    hasher.update(&Vec::from_iter(values.iter().flat_map(|value| value.to_le_bytes())));
}

#[track_caller]
fn assert_stored(hashes: &[(String, blake3::Hash)]) {
    comparison::assert_stored("crates/models/tests/model_bits.txt", include_str!("../model_bits.txt"), hashes);
}

#[test]
fn the_arithmetic_version_rises_when_a_models_bits_change() {
    let (cases, mut hashes) = (cases(), Vec::new());
    for isa in Isa::supported() {
        // The bf16 dot product serves no other format.
        for format in
            formats::tested(&Format::ALL).into_iter().filter(|&format| isa != Isa::Avx512Bf16 || format == Format::Bf16)
        {
            for case in &cases {
                let mut cpu = Cpu::with_isa(isa, format, Some(1)).unwrap();
                hashes.push((format!("{}, {}", cpu.arithmetic(), case.name), run(&mut cpu, case)));
            }
        }
    }
    assert_stored(&hashes);
}

/// The fixtures have so few frequencies that a change of rounding can miss them all and still reach a published model.
#[test]
fn the_arithmetic_version_rises_when_rotary_frequencies_change() {
    let llama3 = |factor| {
        RopeScaling::Llama3(Llama3Scaling { factor, low_turns: 1.0, high_turns: 4.0, original_context: 8192.0 })
    };
    let divisors = RopeScaling::Divisors((0..128u8).map(|pair| 1.0 + f32::from(pair) / 7.0).collect());
    let mut hasher = Hasher::new();
    for scaling in [None, Some(llama3(8.0)), Some(llama3(32.0)), Some(llama3(5.0)), Some(divisors)] {
        for theta in [1e4, 1e5, 1.3e5, 5e5, 1e6, 5e6] {
            for head_dim in [64, 80, 96, 128, 256] {
                add_floats(
                    &mut hasher,
                    &Rope { scaling: scaling.clone(), ..Rope::plain(theta, head_dim) }.frequencies(),
                );
            }
        }
    }
    // No kernel takes part, so the set that every processor has gives the version.
    let arithmetic = Cpu::with_isa(Isa::BASELINE, Format::F32, Some(1)).unwrap().arithmetic();
    assert_stored(&[(format!("{arithmetic}, rotary frequencies"), hasher.finalize())]);
}

#[test]
fn the_stored_bits_cover_every_kind_of_rope_scaling() {
    let kind = |case: &Case| match case.target.spec().group_layers(0)[0].rope.scaling {
        None => "none",
        Some(RopeScaling::Llama3(_)) => "llama3",
        Some(RopeScaling::Yarn(_)) => "yarn",
        Some(RopeScaling::Divisors(_)) => "divisors",
    };
    let kinds: Vec<_> = cases().iter().map(kind).collect();
    assert!(["none", "llama3", "yarn", "divisors"].iter().all(|kind| kinds.contains(kind)), "{kinds:?}");
}
