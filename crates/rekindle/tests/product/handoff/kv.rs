//! The `kv` method on either back end, and from one to the other.

use std::num::NonZeroUsize;
use std::ops::ControlFlow;

use rekindle_engine::{Device, KeyQuery, Options, PAGE_TOKENS};
use rekindle_kernels::Format;
use serde_json::json;

use super::{answer, distance, from_text, open, pack, question};
use crate::support::{bits, complete, document, engine, fixture, on, tokens};
use crate::windows::WINDOWED;

const GPU: Device = Device::Cuda(0);

fn whole_kv_gives_the_bits_of_the_text(device: Device) {
    for model in ["llama", "qwen2", "qwen3", "mistral", "gguf/qwen2-Q4_0.gguf"].into_iter().chain(WINDOWED).map(fixture)
    {
        let (sender, receiver, text) = (engine(&model, &on(device)), engine(&model, &on(device)), document(20));
        for (fields, penalty) in [(json!({}), 1.3), (json!({"no_text": true}), 1.0), (json!({"keep": 1}), 1.0)] {
            let (plain, received) =
                (from_text(&sender, &text), open(&receiver, &pack(&sender, &text, fields).unwrap()).unwrap());
            for seed in 0..3 {
                let [mut expected, mut actual] = [&plain, &received].map(|context| question(context, seed));
                (expected.sampling.repetition_penalty, actual.sampling.repetition_penalty) = (penalty, penalty);
                let before = receiver.stats().computed_tokens;
                let (expected, reply) = (complete(&sender, &expected), complete(&receiver, &actual));
                assert!(bits(&reply) == bits(&expected), "{model}, seed {seed}");
                assert_eq!(reply.finish.prompt_tokens, expected.finish.prompt_tokens);
                assert!(reply.finish.cached_tokens >= plain.positions());
                assert!(receiver.stats().computed_tokens - before < (actual.prompt.len() + reply.tokens.len()) as u64);
            }
        }
        // KV from a file serves only the requests that name it.
        assert_eq!(answer(&receiver, &from_text(&receiver, &text)).finish.cached_tokens, 0);
    }
}

fn lossy_contexts_are_exact_too(device: Device) {
    ["qwen3", "families/gemma4"].into_iter().for_each(|model| assert_lossy_contexts_are_exact(model, device));
}

fn assert_lossy_contexts_are_exact(model: &str, device: Device) {
    let (model, text) = (fixture(model), document(24));
    let roomy = engine(&model, &on(device));
    let pages = from_text(&roomy, &text).positions() * 2 / PAGE_TOKENS + 6;
    let cache_bytes = Some(roomy.model().placement.layout.bytes_for(pages));
    let tight = engine(&model, &Options { chunk: NonZeroUsize::new(37), cache_bytes, ..on(device) });
    let recipes = [
        json!({"bits": 4}),
        json!({"bits": 3, "no_text": true}),
        json!({"bits": 2}),
        json!({"keep": 0.25}),
        json!({"keep": 0.3, "bits": 4, "question": "When?"}),
        json!({"keep": 0.3, "select": "attention"}),
        json!({"keep": 0.3, "select": "attention", "question": "When?", "recompute": 0.2}),
        json!({"keep": 0.5, "select": "stride"}),
    ];
    let (mut alone, mut requests) = (Vec::new(), Vec::new());
    for fields in recipes {
        let file = pack(&roomy, &text, fields.clone()).unwrap();
        assert!(pack(&tight, &text, fields.clone()).unwrap().as_bytes() == file.as_bytes(), "{fields}");
        for seed in 0..2 {
            assert!(roomy.reset_cache().unwrap());
            alone.push(bits(&complete(&roomy, &question(&open(&roomy, &file).unwrap(), seed))));
            requests.push(question(&open(&tight, &file).unwrap(), seed));
        }
    }
    for _cold_then_cached in 0..2 {
        let together = tight.submit_all(requests.clone()).unwrap();
        assert!(together.into_iter().map(|stream| bits(&stream.wait().unwrap())).eq(alone.iter().cloned()));
    }
    assert_eq!(tight.stats().pages.held, 0);
}

fn the_loss_shrinks_as_more_is_sent(device: Device) {
    let (engine, text) =
        (engine(&fixture("llama"), &Options { format: Some(Format::F32), ..on(device) }), document(20));
    let whole = from_text(&engine, &text);
    let loss = |fields| {
        distance((&engine, &whole), (&engine, &open(&engine, &pack(&engine, &text, fields).unwrap()).unwrap()))
    };
    let by_bits = [8, 4, 3, 2].map(|bits| loss(json!({"bits": bits})));
    assert!(by_bits[0] < 0.02 && by_bits.is_sorted(), "{by_bits:?}");
    // Were the question to go on at the kept count instead of the true position, dropping little would cost much.
    let by_share =
        [0.99, 0.6, 0.2].map(|keep| loss(json!({"keep": keep, "select": "attention", "question": document(2)})));
    assert!(by_share[0] < 0.02 && by_share.is_sorted(), "{by_share:?}");
}

fn key_weights_are_probabilities_and_leave_no_trace(device: Device) {
    let options = Options { chunk: NonZeroUsize::new(50), ..on(device) };
    let (engine, prompt) = (engine(&fixture("qwen3"), &options), tokens(0, 300));
    let query = KeyQuery { first_query: 190, keys: 0..300, tail: 0 };
    let weights =
        engine.weigh_keys(prompt.clone(), None, query).unwrap().wait(|_| ControlFlow::Continue(())).unwrap().unwrap();
    let shape = engine.model().spec.kv_groups()[0].shape;
    assert_eq!(weights.len(), shape.layers * shape.kv_heads * 300);
    for head in weights.chunks(300) {
        assert!((head.iter().sum::<f32>() - (110 * shape.query_heads / shape.kv_heads) as f32).abs() < 0.02);
    }
    assert_eq!(complete(&engine, &crate::support::request(prompt, 1, 0)).finish.cached_tokens, 190);
}

macro_rules! on_both_back_ends {
    ($($check:ident),+) => {$(
        mod $check {
            #[test]
            fn on_the_cpu() {
                super::$check(super::Device::Cpu);
            }

            #[test]
            #[ignore = "needs an NVIDIA GPU"]
            fn on_the_gpu() {
                super::$check(super::GPU);
            }
        }
    )+};
}

on_both_back_ends!(
    whole_kv_gives_the_bits_of_the_text,
    lossy_contexts_are_exact_too,
    the_loss_shrinks_as_more_is_sent,
    key_weights_are_probabilities_and_leave_no_trace
);

/// The tolerance that `docs/handoff.md` states.
fn assert_files_cross(sides: [Options; 2]) {
    for model in ["llama", "qwen2", "qwen3", "mistral", "families/qwen3-window"] {
        let [sender, receiver] = sides.each_ref().map(|options| engine(&fixture(model), options));
        for fields in [json!({}), json!({"bits": 4}), json!({"keep": 0.25, "bits": 4})] {
            let file = pack(&sender, &document(20), fields.clone()).unwrap();
            let [at_home, abroad] = [&sender, &receiver].map(|engine| open(engine, &file).unwrap());
            let distance = distance((&sender, &at_home), (&receiver, &abroad));
            println!("{model}, {fields}, {} to {}: {distance}", sides[0].device, sides[1].device);
            assert!(!abroad.kv_unused() && distance < 0.03, "{model}, {fields}: {distance}");
        }
    }
}

#[test]
fn a_file_serves_in_another_number_format() {
    let [wide, narrow] = [Format::F32, Format::Bf16].map(|format| Options { format: Some(format), ..on(Device::Cpu) });
    assert_files_cross([wide.clone(), narrow.clone()]);
    assert_files_cross([narrow, wide]);
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn a_file_from_the_cpu_serves_on_the_gpu_and_back() {
    assert_files_cross([on(Device::Cpu), on(GPU)]);
    assert_files_cross([on(GPU), on(Device::Cpu)]);
}

#[test]
fn evicted_tokens_leave_the_file_and_the_memory() {
    let (engine, text) = (engine(&fixture("qwen3"), &on(Device::Cpu)), document(48));
    let measure = |fields| {
        let file = pack(&engine, &text, fields).unwrap();
        assert!(engine.reset_cache().unwrap());
        let context = open(&engine, &file).unwrap();
        answer(&engine, &context);
        [file.describe().kv_bytes, context.kv_bytes(), engine.stats().pages.idle].map(|size| size as f64)
    };
    let whole = measure(json!({}));
    for select in ["replay", "attention", "recent", "stride"] {
        let [in_file, in_memory, pages] = measure(json!({"keep": 0.25, "select": select}));
        assert!(
            (0.24..0.26).contains(&(in_file / whole[0])) && (0.24..=0.25).contains(&(in_memory / whole[1])),
            "{select}: {in_file} and {in_memory} of {whole:?}"
        );
        assert!(pages <= 1.0 && whole[2] > 10.0);
    }
}

#[test]
fn a_long_template_head_leaves_a_short_document_its_share() {
    let checkpoint = crate::support::copy_of("qwen3");
    let template = format!("{}{{{{ messages[0].content }}}}<|im_end|>", document(8));
    std::fs::write(checkpoint.path().join("chat_template.jinja"), template).unwrap();
    let (engine, text) = (engine(checkpoint.path().to_str().unwrap(), &on(Device::Cpu)), document(16));
    let head = from_text(&engine, "?").positions() as f64;
    for select in ["replay", "attention", "recent", "stride"] {
        let kv = pack(&engine, &text, json!({"keep": 0.25, "select": select})).unwrap().describe().kv.unwrap();
        let (all, kept) = (kv.tokens() as f64, kv.kept_share() * kv.tokens() as f64);
        assert!(
            head > 0.25 * all && (0.2..0.25).contains(&((kept - head) / (all - head))),
            "{select}: {kept} of {all}"
        );
    }
}

#[test]
fn a_long_context_is_imported_in_several_steps_beside_a_stream() {
    let checkpoint = crate::support::copy_of("qwen2");
    let config = checkpoint.path().join("config.json");
    std::fs::write(&config, std::fs::read_to_string(&config).unwrap().replace("2048", "8192")).unwrap();
    let (engine, text) = (engine(checkpoint.path().to_str().unwrap(), &on(Device::Cpu)), document(180));
    let plain = from_text(&engine, &text);
    assert!(plain.positions() > 4096);
    let received = open(&engine, &pack(&engine, &text, json!({})).unwrap()).unwrap();
    let _stream = engine.submit(crate::support::request(tokens(0, 5), 4000, 0)).unwrap();
    assert!(bits(&answer(&engine, &received)) == bits(&answer(&engine, &plain)));
    // It is too long to be repeated in one chunk.
    let file = pack(&engine, &text, json!({"keep": 0.25})).unwrap();
    assert_eq!(file.describe().kv.unwrap().entries, plain.positions() / 2);
}
