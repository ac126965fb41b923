//! Models with sliding windows keep the bits of a cold run, wherever they resume.

use std::num::NonZeroUsize;

use rekindle_engine::{Device, Drafting, Options, PAGE_TOKENS, Request};

use crate::exact::assert_exact;
use crate::support::{Desk, Outcome, bits, complete, document, engine, fixture, on, request, said, tokens};
use crate::tiers::assert_tiers_are_exact;

/// Window pages that are larger than the full ones, layers that share KV, sinks, and no full layer at all.
pub const WINDOWED: [&str; 4] =
    ["families/gemma4", "families/gemma4-e2b", "families/gpt_oss", "families/mistral-window"];

fn assert_windows_are_exact(device: Device) {
    for model in WINDOWED {
        let options = Options { threads: NonZeroUsize::new(1), ..on(device) };
        assert_exact(model, options.clone());
        assert_tiers_are_exact(model, options);
    }
}

#[test]
fn batches_chunks_preemption_and_tiers_change_no_bit() {
    assert_windows_are_exact(Device::Cpu);
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn nor_do_they_on_the_gpu() {
    assert_windows_are_exact(Device::Cuda(0));
}

#[test]
fn drafts_and_multi_step_decoding_change_no_bit_in_a_cache_that_just_holds_the_sequence() {
    for model in WINDOWED.map(fixture) {
        let (large, plain) = (engine(&model, &on(Device::Cpu)), request(tokens(0, 500), 260, 1));
        let expected = bits(&complete(&large, &Request { drafting: Drafting::Off, ..plain.clone() }));
        let cache_bytes = Some(large.model().placement.layout.bytes_for(760 / PAGE_TOKENS + 1));
        let small = engine(&model, &Options { cache_bytes, steps: NonZeroUsize::new(8), ..on(Device::Cpu) });
        // The second reply is drafted from the first.
        for drafting in [Drafting::AllSuffix; 2] {
            assert!(bits(&complete(&small, &Request { drafting, ..plain.clone() })) == expected, "{model}");
        }
        let stats = small.stats();
        assert!(stats.later_steps > 0 && stats.drafts.accepted_tokens() > 100, "{stats:?}");
    }
}

#[test]
fn after_a_restart_a_second_question_reads_only_itself() {
    for model in WINDOWED.map(fixture) {
        let desk = Desk::new();
        desk.save("document.txt", document(50));
        let ask = |question: &str, more: &[&str]| {
            let arguments =
                ["ask", "document.txt", question, "-m", &model, "--json", "--logprobs", "--max-tokens", "4"];
            Outcome::of(&mut desk.command(&[&arguments, more].concat()), "").objects().remove(0)
        };
        // The first question is so long that the window at the prompt's end is of no use to the second.
        assert_eq!(ask(&document(30), &[])["cached_tokens"], 0);
        let (second, cold) = (ask("Why?", &[]), ask("Why?", &["--cache-disk=0"]));
        let [all, cached] = ["prompt_tokens", "cached_tokens"].map(|field| second[field].as_u64().unwrap());
        assert!(said(&second) == said(&cold) && all > 1000 && all - cached < 30, "{model}: {cached} of {all}");
    }
}
