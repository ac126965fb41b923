//! Models with recurrent layers keep the bits of a cold run, wherever they resume and whatever was drafted.

use std::fs;
use std::num::NonZeroUsize;

use rekindle_engine::{Completion, Device, Draft, Drafting, Engine, Options, PAGE_TOKENS, Request};

use crate::exact::assert_exact;
use crate::support::{Desk, Outcome, bits, complete, document, engine, fixture, on, request, said, tokens};
use crate::tiers::{assert_tiers_are_exact, entries};

/// One of each kind of recurrent layer.
pub const HYBRIDS: [&str; 3] = ["families/qwen3_5", "families/nemotron_h-experts", "families/lfm2"];

fn assert_hybrids_are_exact(device: Device) {
    for model in HYBRIDS {
        let options = Options { threads: NonZeroUsize::new(1), ..on(device) };
        assert_exact(model, options.clone());
        assert_tiers_are_exact(model, options);
        assert_preemption_changes_no_bit(&fixture(model), device);
        assert_drafts_change_no_bit(&fixture(model), device);
        assert_replies_read_as_prompts_keep_their_bits(&fixture(model), device);
    }
}

#[test]
fn batches_chunks_preemption_tiers_and_drafts_change_no_bit() {
    assert_hybrids_are_exact(Device::Cpu);
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn nor_do_they_on_the_gpu() {
    assert_hybrids_are_exact(Device::Cuda(0));
}

fn ids(completion: &Completion) -> Vec<u32> {
    completion.tokens.iter().map(|token| token.id).collect()
}

fn cold(engine: &Engine, request: &Request) -> Completion {
    assert!(engine.reset_cache().unwrap());
    complete(engine, &Request { drafting: Drafting::Off, ..request.clone() })
}

fn assert_preemption_changes_no_bit(model: &str, device: Device) {
    let large = engine(model, &on(device));
    let layout = &large.model().placement.layout;
    // Each reply outgrows the memory of a state.
    let pages = layout.state_bytes().div_ceil(layout.page_bytes()) + 4;
    let requests = Vec::from_iter((0..3).map(|seed| request(tokens(seed, 50), pages * PAGE_TOKENS - 50, seed)));
    let cache_bytes = Some(layout.bytes_for(pages) + layout.state_bytes());
    let small = engine(model, &Options { cache_bytes, ..on(device) });
    for (request, stream) in requests.iter().zip(small.submit_all(requests.clone()).unwrap()) {
        assert!(bits(&stream.wait().unwrap()) == bits(&cold(&large, request)), "{model}");
    }
    assert!(small.stats().preemptions > 0, "{model}");
}

/// In a cache that just holds the sequence.
fn assert_drafts_change_no_bit(model: &str, device: Device) {
    let options = Options { draft: Draft::Suffix, ..on(device) };
    let (large, plain) = (engine(model, &options), request(tokens(0, 500), 260, 1));
    // A prompt of few distinct tokens offers a draft at most steps, and the model rejects it.
    let repetitive = Vec::from_iter(tokens(1, 500).into_iter().map(|token| 10 + token % 3));
    let rejecting = Request { allowed_token_ids: Some([10, 11, 12].into()), ..request(repetitive, 260, 3) };
    let cache_bytes = Some(large.model().placement.layout.bytes_for(760 / PAGE_TOKENS + 1));
    let small = engine(model, &Options { cache_bytes, steps: NonZeroUsize::new(8), ..options });
    // The second reply is drafted from the first.
    for request in [&plain, &plain, &rejecting] {
        let drafted = complete(&small, &Request { drafting: Drafting::AllSuffix, ..request.clone() });
        assert!(bits(&drafted) == bits(&cold(&large, request)), "{model}");
    }
    let (stats, accepted) = (small.stats(), small.stats().drafts.accepted_tokens());
    assert!(stats.later_steps > 0 && accepted > 100 && stats.drafts.tokens > accepted + 100, "{stats:?}");
}

/// Also where the reply stops inside a draft or a multi-step decode, and the next turn resumes from its last state.
fn assert_replies_read_as_prompts_keep_their_bits(model: &str, device: Device) {
    let plain = engine(model, &on(device));
    let queued = engine(model, &Options { steps: NonZeroUsize::new(8), ..on(device) });
    let (mut first, tokenizer) = (request(tokens(0, 100), 120, 1), &plain.model().tokenizer);
    // The snapshot before a tag would stand in for that at the reply's end.
    let tags = (0..tokenizer.vocab_size() as u32).filter(|&token| tokenizer.is_added(token));
    first.sampling.logit_bias.extend(tags.map(|token| (token, -100.0)));
    let reply = cold(&plain, &first);
    let (reply_ids, per_token) = (ids(&reply), bits(&reply).len() / 120);
    let is_new = |&end: &usize| !reply_ids[..end].contains(&reply_ids[end]);
    for (end, drafting) in (40..119).filter(is_new).zip([Drafting::Off, Drafting::AllSuffix].repeat(5)) {
        let stopping = Request { stop_token_ids: vec![reply_ids[end]], drafting, ..first.clone() };
        // An earlier reply is what drafts come from.
        assert!(queued.reset_cache().unwrap());
        complete(&queued, &Request { max_tokens: Some(end + 20), ..first.clone() });
        complete(&queued, &stopping);

        let prompt = [&first.prompt, &reply_ids[..=end]].concat();
        let next = Request { prompt, max_tokens: Some(1), ..first.clone() };
        let (resumed, read) = (complete(&queued, &next), cold(&plain, &next));
        assert!(resumed.finish.cached_tokens >= 100 + end - 7, "{model}");
        // The likeliest tokens and their log-probabilities follow the sampled one and its own.
        let generated = &bits(&reply)[(end + 1) * per_token..][2..per_token];
        assert!(bits(&resumed) == bits(&read) && bits(&read)[2..] == *generated, "{model} after {end} tokens");
    }
}

fn ask(desk: &Desk, model: &str, question: &str, more: &[&str]) -> serde_json::Value {
    let arguments = ["ask", "document.txt", question, "-m", model, "--json", "--logprobs", "--max-tokens", "4"];
    Outcome::of(&mut desk.command(&[&arguments, more].concat()), "").objects().remove(0)
}

#[test]
fn after_a_restart_a_second_question_reads_only_itself() {
    for model in HYBRIDS.map(fixture) {
        let desk = Desk::new();
        desk.save("document.txt", document(50));
        assert_eq!(ask(&desk, &model, &document(30), &[])["cached_tokens"], 0);
        let (second, cold) = (ask(&desk, &model, "Why?", &[]), ask(&desk, &model, "Why?", &["--cache-disk=0"]));
        let [all, cached] = ["prompt_tokens", "cached_tokens"].map(|field| second[field].as_u64().unwrap());
        assert!(said(&second) == said(&cold) && all > 1000 && all - cached < 30, "{model}: {cached} of {all}");
    }
}

#[test]
fn a_snapshot_that_is_missing_cut_or_damaged_means_resuming_from_an_earlier_one() {
    let (model, desk) = (fixture("families/qwen3_5"), Desk::new());
    desk.save("document.txt", document(220));
    let cold = ask(&desk, &model, "Why?", &[]);
    let document_end = ask(&desk, &model, "Why?", &[])["cached_tokens"].as_u64().unwrap();
    assert!(document_end > 4096 + 32);
    let state_page = *engine(&model, &on(Device::Cpu)).model().placement.layout.groups.last().unwrap();
    let is_state = |path: &std::path::PathBuf| fs::metadata(path).unwrap().len() as usize == state_page.page_bytes + 16;
    let mut pages = Vec::from_iter(entries(&desk).into_iter().filter(is_state));
    // The deepest are the oldest.
    pages.sort_by_key(|path| fs::metadata(path).unwrap().modified().unwrap());
    let whole = fs::read(&pages[0]).unwrap();

    let mut changed = whole.clone();
    changed[1000] ^= 1;
    for damaged in [None, Some(&whole[..whole.len() / 2]), Some(&changed)] {
        damaged.map_or_else(|| fs::remove_file(&pages[0]), |bytes| fs::write(&pages[0], bytes)).unwrap();
        for cached_tokens in [4096, document_end] {
            let reply = ask(&desk, &model, "Why?", &[]);
            assert!(said(&reply) == said(&cold) && reply["cached_tokens"] == cached_tokens, "{reply}");
        }
    }
}
