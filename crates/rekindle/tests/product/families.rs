//! The benchmarks on every family's fixture, with their experts and windows.

use std::fs;
use std::num::NonZeroUsize;

use rekindle_engine::{Device, Options};
use rekindle_models::Checkpoint;
use serde_json::Value;

use crate::support::{Desk, fixture, on};

/// Every family's checkpoint, and its quantized GGUF files.
fn checkpoints() -> Vec<String> {
    let entries = |folder| fs::read_dir(fixture(folder)).unwrap().map(|entry| entry.unwrap().path());
    let is_quantized =
        |path: &std::path::PathBuf| path.extension() == Some("gguf".as_ref()) && path.with_extension("json").exists();
    let paths = entries("families").chain(entries("gguf/families").filter(is_quantized));
    let mut paths = Vec::from_iter(paths.map(|path| path.display().to_string()));
    paths.sort();
    assert!(paths.len() > 25, "{paths:?}");
    paths
}

/// It calls the benchmark as a library, so that the test binary needs no other on a machine with a GPU.
fn assert_every_family_is_exact(device: Device) {
    let options = Options { threads: NonZeroUsize::new(1), ..on(device) };
    let check = |model: &str| -> anyhow::Result<()> {
        let checkpoint = Checkpoint::open(model, None)?;
        let report = rekindle_bench::exact::run(&checkpoint, &options, 4, 6)?;
        report.verdict()?;
        let longest = serde_json::from_str::<Value>(&report.json())?["prompt_lengths"][0].as_u64().unwrap() as usize;
        let window = checkpoint.spec().attention_layers().filter_map(|(_, layer)| layer.window).max();
        anyhow::ensure!(longest > 3 * window.unwrap_or(0), "the longest prompt has only {longest} tokens");
        Ok(())
    };
    let failures = checkpoints().into_iter().filter_map(|model| Some(format!("{model}: {:#}", check(&model).err()?)));
    assert_eq!(failures.collect::<Vec<_>>().join("\n"), "");
}

#[test]
fn every_family_is_exact_under_every_condition() {
    assert_every_family_is_exact(Device::Cpu);
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn every_family_is_exact_on_the_gpu() {
    assert_every_family_is_exact(Device::Cuda(0));
}

fn bench(model: &str, arguments: &str) -> Value {
    let words = Vec::from_iter(["bench"].into_iter().chain(arguments.split(' ')).chain(["--json", "-m", model]));
    let outcome = Desk::new().run(&words);
    serde_json::from_str(&outcome.stdout).expect(&outcome.stderr)
}

#[test]
fn speed_counts_the_experts_and_the_windows_that_are_read() {
    let model = fixture("families/gpt_oss");
    let config: Value = serde_json::from_slice(&fs::read(format!("{model}/config.json")).unwrap()).unwrap();
    let size = |key: &str| config[key].as_f64().unwrap();
    let report = bench(&model, "speed --only depth,streams --depths 200,400 --streams 8 --tokens 1 --blocks 2");
    let [shallow, deep, streams] = &report["points"].as_array().unwrap()[..] else { panic!("{report}") };
    let experts = |point: &Value| point["experts_read"]["distinct"].as_f64().unwrap();
    let cost = |point: &Value, field: &str| point["ceiling"][field].as_f64().unwrap();

    assert_eq!(experts(deep), size("num_experts_per_tok"));
    assert!(experts(streams) > experts(deep) && experts(streams) <= size("num_local_experts"), "{streams}");
    let expert_bytes = 3.0 * size("hidden_size") * size("intermediate_size") * 2.0;
    let more_experts = (experts(streams) - experts(deep)) * size("num_hidden_layers");
    assert!((cost(streams, "weight_bytes") - cost(deep, "weight_bytes") - more_experts * expert_bytes).abs() < 1.0);

    // Of its two layers, only the full one sees the 200 further keys.
    let key_bytes = 2.0 * size("num_key_value_heads") * size("head_dim") * 2.0;
    assert_eq!(cost(deep, "bytes") - cost(shallow, "bytes"), 200.0 * key_bytes);
    assert_eq!(
        cost(deep, "flops") - cost(shallow, "flops"),
        200.0 * 4.0 * size("num_attention_heads") * size("head_dim")
    );
}

#[test]
fn every_tier_serves_a_prompt_of_several_windows() {
    let report = bench(&fixture("families/gemma4-experts"), "tiers --lengths 128,700 --prompts 2 --no-write-cost");
    for mode in [&report].into_iter().chain(report["other_modes"].as_array().unwrap()) {
        for summary in mode["by_length"].as_object().unwrap().values() {
            assert_eq!([&summary["verified_frac"], &summary["identical_frac"]], [1.0, 1.0], "{}", mode["mode"]);
        }
    }
}
