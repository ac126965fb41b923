//! The promise: nothing but a request's own tokens and seed decides its tokens and log-probability bits.

use std::num::NonZeroUsize;

use rekindle_engine::{Device, Engine, Error, MIN_SNAPSHOT_GAP, Options, Request, Stream};
use rekindle_kernels::cpu::Isa;
use rekindle_kernels::{Format, PAGE_TOKENS};

use crate::support::{bits, complete, copy_of, edit_tensor, engine, fixture, on, request, tokens};

/// Prompts that end on and beside page boundaries, most of them sharing a start. The longest needs 20 pages.
fn requests() -> Vec<Request> {
    let shapes = [(0, 1), (0, 63), (64, 1), (70, 58), (130, 40), (127, 2), (200, 90), (260, 900)];
    let prompt = |seed, (shared, own)| [tokens(100, shared), tokens(seed, own)].concat();
    (0..).zip(shapes).map(|(seed, shape)| request(prompt(seed, shape), 70, seed)).collect()
}

fn together(engine: &Engine) -> Vec<Vec<u32>> {
    engine.submit_all(requests()).unwrap().into_iter().map(|stream| bits(&stream.wait().unwrap())).collect()
}

pub fn assert_exact(model: &str, options: Options) {
    let (model, case) = (fixture(model), format!("{model} with {options:?}"));
    let first = engine(&model, &options);
    let cold = |request| {
        assert!(first.reset_cache().unwrap());
        bits(&complete(&first, request))
    };
    let alone: Vec<_> = requests().iter().map(cold).collect();

    assert!(first.reset_cache().unwrap());
    assert!(together(&first) == alone, "batched: {case}");
    for (request, alone) in requests().iter().zip(&alone) {
        let cached = complete(&first, request);
        let computed_again = request.prompt.len() - 1 - cached.finish.cached_tokens;
        assert!(computed_again < if first.model().has_state() { MIN_SNAPSHOT_GAP } else { 1 }, "{case}");
        assert!(bits(&cached) == *alone, "cached: {case}");
    }

    for (chunk, threads) in [(1, 1), (7, 2), (64, 3), (333, 1)] {
        let (chunk, threads) = (NonZeroUsize::new(chunk), NonZeroUsize::new(threads));
        let other = engine(&model, &Options { chunk, threads, ..options.clone() });
        assert!(together(&other) == alone, "chunks of {chunk:?} on {threads:?} threads: {case}");
    }

    let cache_bytes = Some(first.model().placement.layout.bytes_for(20));
    let cramped = engine(&model, &Options { cache_bytes, ..options });
    let longest_first = requests().into_iter().rev().collect();
    let replies = cramped.submit_all(longest_first).unwrap().into_iter().map(|stream| bits(&stream.wait().unwrap()));
    assert!(replies.eq(alone.into_iter().rev()), "preempted: {case}");
    // With recurrent layers, admission leaves more memory free than these replies need.
    assert!(cramped.stats().preemptions > 0 || cramped.model().has_state());
}

const CASES: [(&str, Format); 4] =
    [("llama", Format::Bf16), ("qwen2", Format::F16), ("qwen3", Format::Bf16), ("mistral", Format::F32)];
/// Between them they hold every block type.
const QUANTIZED: [&str; 2] = ["gguf/qwen2-Q4_0.gguf", "gguf/qwen3-Q4_K_M.gguf"];

#[test]
fn every_cpu_path_is_exact() {
    for isa in Isa::supported() {
        for (model, format) in CASES {
            let threads = NonZeroUsize::new(1);
            assert_exact(model, Options { isa: Some(isa), format: Some(format), threads, ..on(Device::Cpu) });
        }
    }
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn the_gpu_is_exact() {
    for (model, format) in CASES {
        assert_exact(model, Options { format: Some(format), ..on(Device::Cuda(0)) });
    }
}

#[test]
fn quantized_files_are_exact_on_every_cpu_path() {
    for isa in Isa::supported() {
        for model in QUANTIZED {
            assert_exact(model, Options { isa: Some(isa), threads: NonZeroUsize::new(1), ..on(Device::Cpu) });
        }
    }
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn quantized_files_are_exact_on_the_gpu() {
    for model in QUANTIZED {
        assert_exact(model, on(Device::Cuda(0)));
    }
}

/// With experts, the NaN reaches each layer's router.
const POISONED: [&str; 3] = ["qwen3", "families/qwen3_moe", "families/gpt_oss"];

fn assert_nan_fails_one_request(model: &str, device: Device) {
    const POISON: u32 = 450;
    let model = copy_of(model);
    edit_tensor(model.path(), "model.embed_tokens.weight", |table| {
        let row = table.len() / 512;
        table[POISON as usize * row..][..row].fill(0xFF);
    });
    let engine = engine(model.path().to_str().unwrap(), &on(device));
    let mut healthy = request(tokens(0, PAGE_TOKENS + 10), 20, 1);
    healthy.sampling.logit_bias.insert(POISON, -100.0);
    let alone = bits(&complete(&engine, &healthy));
    let poisoned = request([&healthy.prompt[..], &[POISON, 11, 12]].concat(), 20, 0);

    // The healthy request waits for the common start, and so continues a page that the poisoned one wrote.
    assert!(engine.reset_cache().unwrap());
    let mut outcomes = engine.submit_all(vec![poisoned, healthy]).unwrap().into_iter().map(Stream::wait);
    let (failed, spared) = (outcomes.next().unwrap(), outcomes.next().unwrap().unwrap());
    assert!(matches!(&failed, Err(error @ Error::Fault(_)) if error.to_string().contains("NaN")), "{failed:?}");
    assert_eq!((bits(&spared), spared.finish.cached_tokens), (alone, PAGE_TOKENS + 9));
}

#[test]
fn a_nan_fails_its_request_and_leaves_its_neighbour_exact() {
    POISONED.into_iter().for_each(|model| assert_nan_fails_one_request(model, Device::Cpu));
}

/// Choosing the best of the other experts would hide the damage.
fn assert_nan_in_a_router_is_a_fault(device: Device) {
    let model = copy_of("families/qwen3_moe");
    edit_tensor(model.path(), "model.layers.1.mlp.gate.weight", |weights| weights[..2].fill(0xFF));
    let engine = engine(model.path().to_str().unwrap(), &on(device));
    for length in [1, 100] {
        let failed = engine.submit(request(tokens(0, length), 5, 0)).unwrap().wait();
        assert!(matches!(failed, Err(Error::Fault(_))) && engine.is_running(), "{failed:?}");
    }
}

#[test]
fn a_nan_in_one_experts_score_fails_the_request_and_not_the_engine() {
    assert_nan_in_a_router_is_a_fault(Device::Cpu);
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn so_does_a_nan_on_the_gpu() {
    POISONED.into_iter().for_each(|model| assert_nan_fails_one_request(model, Device::Cuda(0)));
    assert_nan_in_a_router_is_a_fault(Device::Cuda(0));
}
