//! `--kv q8` rounds the cache, is as exact as any other format, and never mixes with full KV.

use std::num::NonZeroUsize;

use rekindle::{Generation, Kv, Model};
use rekindle_engine::{Device, Draft, Engine, KvFormat, Options, TierOptions};
use rekindle_kernels::Format;
use rekindle_kernels::cpu::Isa;
use rekindle_models::Checkpoint;

use crate::exact::assert_exact;
use crate::support::{Desk, Outcome, bits, complete, document, engine, fixture, on, request, said, tokens};
use crate::tiers::assert_tiers_are_exact;

pub fn q8_on(device: Device) -> Options {
    Options { kv: KvFormat::Q8, ..on(device) }
}

#[test]
fn every_cpu_path_is_exact() {
    for (isa, format) in Isa::supported().into_iter().zip([Format::Bf16, Format::F16, Format::F32].into_iter().cycle())
    {
        let threads = NonZeroUsize::new(1);
        assert_exact("qwen3", Options { isa: Some(isa), format: Some(format), threads, ..q8_on(Device::Cpu) });
    }
}

/// With windows, sinks, shared KV, recurrent layers, a multi-token head and a drafter.
fn assert_every_kind_of_cache_is_exact(device: Device) {
    let drafter = Draft::Model(fixture("drafters/z-lab"));
    let families = ["families/gemma4-e2b", "families/gpt_oss", "families/qwen3_5"].map(|model| (model, Draft::Auto));
    for (model, draft) in families.into_iter().chain([("qwen3", drafter)]) {
        let mut checkpoint = Checkpoint::open(&fixture(model), None).unwrap();
        if let Draft::Model(drafter) = &draft {
            checkpoint = checkpoint.with_drafter(drafter, None).unwrap();
        }
        let options = Options { threads: NonZeroUsize::new(1), draft, ..q8_on(device) };
        let verdict = rekindle_bench::exact::run(&checkpoint, &options, 4, 6).and_then(|report| report.verdict());
        verdict.unwrap_or_else(|error| panic!("{model}: {error:#}"));
    }
    assert_tiers_are_exact("llama", q8_on(device));
}

#[test]
fn every_kind_of_cache_is_exact_in_every_tier() {
    assert_every_kind_of_cache_is_exact(Device::Cpu);
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn so_it_is_on_the_gpu() {
    for format in Format::ALL {
        assert_exact("qwen3", Options { format: Some(format), ..q8_on(Device::Cuda(0)) });
    }
    assert_every_kind_of_cache_is_exact(Device::Cuda(0));
}

#[test]
fn the_same_memory_holds_more_tokens_at_a_small_loss() {
    let in_f32 = |options| engine(&fixture("qwen3"), &Options { format: Some(Format::F32), ..options });
    let (full, q8) = (in_f32(on(Device::Cpu)), in_f32(q8_on(Device::Cpu)));
    let pages = |engine: &Engine| engine.stats().pages.total;
    assert!(10 * pages(&q8) > 19 * pages(&full), "{} pages against {}", pages(&q8), pages(&full));

    let scored = rekindle_engine::Request { prompt_logprobs: Some(0), ..request(tokens(0, 300), 1, 0) };
    let [full, q8] = [full, q8].map(|engine| complete(&engine, &scored).prompt_logprobs);
    let loss = full.iter().zip(&q8).map(|(full, q8)| (full.chosen - q8.chosen).abs()).sum::<f32>() / full.len() as f32;
    assert!(loss > 0.0 && loss < 0.05, "{loss}");
}

/// A hybrid's snapshots have one size in both formats, so only their keys tell them apart.
#[test]
fn q8_and_full_entries_never_serve_each_other() {
    for model in ["qwen3", "families/qwen3_5"].map(fixture) {
        let (directory, request) = (tempfile::tempdir().unwrap(), request(tokens(0, 200), 4, 0));
        let tiers =
            TierOptions { directory: Some(directory.path().into()), always_load: true, ..TierOptions::default() };
        let request = rekindle_engine::Request { shared_tokens: 130, ..request };
        let [full, q8, full_again, q8_again] = [KvFormat::Full, KvFormat::Q8, KvFormat::Full, KvFormat::Q8].map(|kv| {
            let reply = complete(&engine(&model, &Options { kv, tiers: tiers.clone(), ..on(Device::Cpu) }), &request);
            (bits(&reply), reply.finish.cached_tokens)
        });
        assert!(
            full.1 == 0 && q8.1 == 0 && full_again.1 >= 128 && q8_again.1 >= 128,
            "{model}: {} and {}",
            full_again.1,
            q8_again.1
        );
        assert!(full.0 == full_again.0 && q8.0 == q8_again.0 && full.0 != q8.0, "{model}");
    }
}

#[test]
fn it_is_asked_for_by_an_option_a_variable_or_the_loader() {
    let desk = Desk::new();
    desk.save("document.txt", document(10));
    let (default, full, q8) = (desk.ask(&[]), desk.ask(&["--kv=full"]), desk.ask(&["--kv=q8"]));
    assert_eq!(said(&default), said(&full));
    assert_ne!(said(&default), said(&q8));
    assert_eq!(said(&Outcome::of(desk.asking(&[]).env("REKINDLE_KV", "q8"), "").objects()[0]), said(&q8));
    Outcome::of(&mut desk.asking(&["--kv=fp8"]), "").assert_refused(2, &["--kv", "full", "q8"]);

    let loader = Model::loader(&fixture("qwen3")).device(Device::Cpu).threads(1).cache_disk(0);
    let (full, q8) = (loader.load().unwrap(), loader.kv(Kv::Q8).load().unwrap());
    assert!(q8.runs_on().contains("q8 KV") && !full.runs_on().contains("KV"), "{}", q8.runs_on());
    let file = q8.pack(&document(10), &Default::default()).unwrap();
    assert!(!file.is_lossless() && full.unpack(&file).unwrap().falls_back_to_text());
    let document = q8.unpack(&file).unwrap();
    assert!(!document.falls_back_to_text() && document.ask("Why?", &Generation::default()).unwrap().next().is_some());
}
