//! Drafts and multi-step decode make a reply faster, and change nothing else about it.

use std::num::NonZeroUsize;

use rekindle_engine::{
    Completion, Device, Draft, Drafting, Engine, FinishReason, Options, Request, Sampling, TierOptions, Verify,
};
use rekindle_kernels::Format;
use serde_json::json;

use crate::support::{
    Desk, bits, complete, copy_of, document, edit_tensor, engine, fixture, on, request, said, tokens,
};

const LAYOUTS: [&str; 4] = ["speculators-dspark", "speculators-dflash", "deepspec", "z-lab"];

fn with_drafter(layout: &str, options: Options) -> Options {
    Options { draft: Draft::Model(fixture(&format!("drafters/{layout}"))), ..options }
}

fn with_multi_step(options: Options) -> Options {
    Options { steps: NonZeroUsize::new(8), ..options }
}

fn plain(device: Device) -> Engine {
    engine(&fixture("qwen3"), &Options { draft: Draft::Off, steps: NonZeroUsize::new(1), ..on(device) })
}

/// Greedy and seeded, with every setting that looks back at the reply. A hot draw makes even a random drafter right.
fn requests(engine: &Engine) -> Vec<Request> {
    let schema = json!({ "type": "array", "items": { "enum": ["alpha", "beta"] }, "minItems": 6, "maxItems": 9 });
    let variant = |seed: u64| {
        let mut request = request(tokens(seed, 40 + 7 * seed as usize), 50, seed);
        match seed / 2 {
            1 => (request.sampling.repetition_penalty, request.sampling.frequency_penalty) = (1.2, 0.1),
            2 => {
                (request.sampling.presence_penalty, request.sampling.logit_bias) = (-0.8, [(20, 4.0), (21, 4.0)].into())
            }
            3 => (request.grammar, request.ignore_eos) = (engine.model().json_grammar(schema.clone()).ok(), false),
            4 => request.sampling = Sampling { temperature: 30.0, seed: Some(seed), ..Sampling::default() },
            _ => {}
        }
        request
    };
    (0..10).map(variant).collect()
}

fn whole(completion: &Completion) -> (Vec<u32>, String, FinishReason) {
    (bits(completion), completion.text(), completion.finish.reason)
}

/// Each request alone, and then all together, when each also has its own earlier reply to draft from.
pub fn assert_unchanged(plain: &Engine, engine: &Engine, drafting: Drafting, case: &str) {
    let expected: Vec<_> = requests(plain).iter().map(|request| whole(&complete(plain, request))).collect();
    let requests: Vec<_> = requests(engine).into_iter().map(|request| Request { drafting, ..request }).collect();
    assert!(engine.reset_cache().unwrap());
    assert!(requests.iter().map(|request| whole(&complete(engine, request))).eq(expected.clone()), "{case}, alone");
    for some in [0..10, 0..6] {
        let streams = engine.submit_all(requests[some.clone()].to_vec()).unwrap();
        assert!(
            streams.into_iter().map(|stream| whole(&stream.wait().unwrap())).eq(expected[some].to_vec()),
            "{case}, batched"
        );
    }
    assert_eq!(engine.stats().pages.held, 0);
}

fn assert_nothing_changes_a_reply(device: Device) {
    let (model, plain) = (fixture("qwen3"), plain(device));
    for drafting in [Drafting::AllSuffix, Drafting::Adaptive] {
        let suffix = engine(&model, &on(device));
        assert_unchanged(&plain, &suffix, drafting, "suffix");
        assert!(
            suffix.stats().drafts.accepted_tokens() > 100 || drafting == Drafting::Adaptive,
            "{:?}",
            suffix.stats()
        );
    }
    for layout in LAYOUTS {
        let drafted = engine(&model, &with_drafter(layout, on(device)));
        assert_unchanged(&plain, &drafted, Drafting::AllModel, layout);
        let counts = drafted.stats().drafts;
        assert!(counts.from_model == counts.drafts && counts.accepted_tokens() > 0, "{layout}: {counts:?}");
        assert_unchanged(&plain, &drafted, Drafting::Adaptive, layout);
    }
    let five_pages = engine(&model, &with_drafter("deepspec", on(device))).model().placement.layout.bytes_for(5);
    let cramped = engine(
        &model,
        &with_drafter("deepspec", with_multi_step(Options { cache_bytes: Some(five_pages), ..on(device) })),
    );
    assert_unchanged(&plain, &cramped, Drafting::AllModel, "preempted");
    assert!(cramped.stats().preemptions > 0);

    let multi_step = engine(&model, &with_multi_step(on(device)));
    assert_unchanged(&plain, &multi_step, Drafting::Off, "8 steps");
    assert!(multi_step.stats().later_steps > 300, "{:?}", multi_step.stats());
}

#[test]
fn neither_drafts_nor_multi_step_decode_changes_a_reply() {
    assert_nothing_changes_a_reply(Device::Cpu);
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn nor_do_they_on_the_gpu() {
    assert_nothing_changes_a_reply(Device::Cuda(0));
}

/// The prompts end shortly before attention's pages and segments do, so that rounds are planned beyond their true place.
fn assert_multi_step_rounds_unchanged(device: Device) {
    let model = fixture("qwen3");
    for (layout, format) in LAYOUTS.into_iter().zip([Format::Bf16, Format::F16, Format::F32, Format::Bf16]) {
        let options = Options { format: Some(format), ..on(device) };
        let plain = engine(&model, &Options { draft: Draft::Off, steps: NonZeroUsize::new(1), ..options.clone() });
        let drafted = engine(&model, &with_drafter(layout, with_multi_step(options.clone())));
        for drafting in [Drafting::AllModel, Drafting::Adaptive] {
            assert_unchanged(&plain, &drafted, drafting, layout);
        }

        let long = |(request, length): (Request, usize)| Request {
            prompt: tokens(length as u64, length),
            max_tokens: Some(120),
            drafting: Drafting::AllModel,
            ..request
        };
        let without_grammar = requests(&plain).into_iter().filter(|request| request.grammar.is_none());
        let mut requests: Vec<_> = without_grammar.zip([225, 250, 490, 30, 1000, 180, 240, 500]).map(long).collect();
        let text = complete(&plain, &requests[7]).tokens.into_iter().skip(30).map(|token| token.text);
        requests[7].stop.extend(text.filter(|text| text.len() > 2 && text.is_ascii()).take(1));
        requests[1].drafting = Drafting::Off;
        let expected: Vec<_> = requests.iter().map(|request| whole(&complete(&plain, request))).collect();
        assert_eq!(expected[7].2, FinishReason::Stop);

        // The drafter must see what it sees when it waits for the host, which shows in its tokens' being accepted.
        let waiting = engine(&model, &with_drafter(layout, Options { steps: NonZeroUsize::new(1), ..options }));
        let [(accepted, later_steps), (singly, _)] = [&drafted, &waiting].map(|engine| {
            let before = engine.stats();
            assert!(requests.iter().map(|request| whole(&complete(engine, request))).eq(expected.clone()), "{layout}");
            let after = engine.stats();
            (after.drafts.accepted_tokens() - before.drafts.accepted_tokens(), after.later_steps - before.later_steps)
        });
        println!("{layout}: {accepted} accepted with {later_steps} later steps, and {singly} without");
        assert!(later_steps > 400 && accepted > 0 && accepted.abs_diff(singly) <= 3);

        // What a multi-step decode computed past a stop must not be taken for the KV of the tokens that come instead.
        let reply = complete(&drafted, &requests[7]).tokens.into_iter().map(|token| token.id);
        let after = request([requests[7].prompt.clone(), reply.collect(), tokens(9, 5)].concat(), 10, 1);
        let continued = complete(&drafted, &after);
        assert!(continued.finish.cached_tokens > requests[7].prompt.len(), "{layout}");
        assert_eq!(whole(&continued), whole(&complete(&plain, &after)), "{layout}, after a stop");

        let streams = drafted.submit_all(requests).unwrap();
        assert!(streams.into_iter().map(|stream| whole(&stream.wait().unwrap())).eq(expected), "{layout}, batched");
    }
}

#[test]
fn a_drafters_rounds_are_queued_without_changing_a_reply() {
    assert_multi_step_rounds_unchanged(Device::Cpu);
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn a_drafters_rounds_are_queued_on_the_gpu() {
    assert_multi_step_rounds_unchanged(Device::Cuda(0));
}

#[test]
fn accepted_tokens_end_at_a_stop_string_or_the_limit() {
    let (plain, drafting) = (plain(Device::Cpu), engine(&fixture("qwen3"), &on(Device::Cpu)));
    let long = Request { drafting: Drafting::AllSuffix, ..request(tokens(1, 30), 40, 1) };
    let first = complete(&drafting, &long);
    let stop =
        first.tokens[12..].iter().map(|token| &token.text).find(|text| text.len() > 1 && text.is_ascii()).unwrap();
    for short in [Request { stop: vec![stop.clone()], ..long.clone() }, Request { max_tokens: Some(9), ..long.clone() }]
    {
        let steps = drafting.stats().steps;
        let reply = complete(&drafting, &short);
        assert_eq!(whole(&reply), whole(&complete(&plain, &short)));
        assert!(reply.tokens.len() < 40 && drafting.stats().steps - steps <= 3);
    }
}

#[test]
fn earlier_replies_serve_only_their_own_salt_and_only_until_a_reset() {
    let engine = engine(&fixture("qwen3"), &on(Device::Cpu));
    let steps = |salt: &str| {
        let (before, cache_salt) = (engine.stats().steps, Some(salt.to_owned()));
        complete(&engine, &Request { cache_salt, drafting: Drafting::AllSuffix, ..request(tokens(1, 30), 60, 1) });
        engine.stats().steps - before
    };
    let first = steps("a");
    assert_eq!([steps("b"), steps("a")], [first, 3]);
    assert!(engine.reset_cache().unwrap() && first > 30);
    assert_eq!(steps("a"), first);
}

#[test]
fn the_drafters_kv_is_tiered_and_without_it_suffix_drafts_take_over() {
    let (model, folder) = (fixture("qwen3"), tempfile::tempdir().unwrap());
    let tiers = TierOptions { directory: Some(folder.path().into()), always_load: true, ..TierOptions::default() };
    let options = Options { tiers, ..on(Device::Cpu) };
    let run = |options: &Options, prompt: Vec<u32>, drafting| {
        let engine = engine(&model, options);
        let reply = complete(&engine, &Request { drafting, ..request(prompt, 40, 0) });
        (reply.finish.cached_tokens, bits(&reply), engine.stats().drafts)
    };
    let drafting = with_drafter("deepspec", options.clone());

    let (_, cold_bits, cold_counts) = run(&drafting, tokens(0, 300), Drafting::AllModel);
    assert!(cold_counts.from_model > 0);
    assert_eq!(run(&drafting, tokens(0, 300), Drafting::AllModel), (299, cold_bits, cold_counts));

    // A request that only reads cannot draft, but leaves the drafter's KV for those that can.
    complete(&engine(&model, &drafting), &request(tokens(5, 300), 0, 0));
    let (cached, _, counts) = run(&drafting, tokens(5, 300), Drafting::AllModel);
    assert!(cached == 299 && counts.from_model > 0);

    let looping = tokens(1, 30).repeat(10);
    let (_, expected, _) = run(&options, looping.clone(), Drafting::Off);
    let (cached, found, counts) = run(&drafting, looping.clone(), Drafting::AllModel);
    assert_eq!((cached, &found, counts.drafts), (299, &expected, 0));
    let engine_without_kv = engine(&model, &drafting);
    let replies = [(); 2].map(|()| {
        complete(&engine_without_kv, &Request { drafting: Drafting::AllSuffix, ..request(looping.clone(), 40, 0) })
    });
    let counts = engine_without_kv.stats().drafts;
    assert!(replies.iter().all(|reply| bits(reply) == expected));
    assert!(counts.accepted_tokens() > 0 && counts.from_model == 0, "{counts:?}");
    // Where the drafter lacks only a little, that is computed again.
    let (cached, _, counts) = run(&drafting, [&looping[..64], &tokens(2, 9)].concat(), Drafting::AllModel);
    assert!(cached == 0 && counts.from_model > 0);
}

#[test]
fn a_drafter_that_yields_nan_changes_nothing() {
    let damaged = copy_of("drafters/deepspec");
    edit_tensor(damaged.path(), "fc.weight", |weights| weights.fill(0xFF));
    let options = Options { draft: Draft::Model(damaged.path().display().to_string()), ..on(Device::Cpu) };
    let [waiting, multi_step] =
        [options.clone(), with_multi_step(options)].map(|options| engine(&fixture("qwen3"), &options));
    for mode in [Drafting::AllModel, Drafting::Adaptive] {
        [&waiting, &multi_step]
            .into_iter()
            .for_each(|engine| assert_unchanged(&plain(Device::Cpu), engine, mode, "NaN"));
    }
    assert_eq!(waiting.stats().drafts.from_model, 0);
}

/// Replies of four tokens over an alphabet of three, whose exact distribution the plain engine's log-probabilities give.
/// In a multi-step decode they go on for longer, so that there is room for several rounds.
fn assert_rejection_keeps_the_distribution(device: Device, steps: usize) {
    const REPLIES: u64 = 4000;
    const TEMPERATURE: f32 = 3.0;
    const ALPHABET: [u32; 3] = [11, 12, 13];
    // Its Markov head favours the alphabet, unevenly, so that drafts are often accepted and often not.
    let biased = copy_of("drafters/deepspec");
    let fill = |row: &mut [u8], value: f32| row.as_chunks_mut().0.fill(((value.to_bits() >> 16) as u16).to_le_bytes());
    edit_tensor(biased.path(), "markov_head.markov_w1.weight", |all| fill(all, 1.0));
    edit_tensor(biased.path(), "markov_head.markov_w2.weight", |all| {
        let favour =
            |token| ALPHABET.iter().position(|&own| own == token).map_or(0.0, |place| 1.0 - place as f32 / 8.0);
        all.chunks_mut(all.len() / 512).zip(0..).for_each(|(row, token)| fill(row, favour(token)));
    });
    let (prompt, plain, draft) = (tokens(3, 12), plain(device), Draft::Model(biased.path().display().to_string()));
    let drafter = engine(
        &fixture("qwen3"),
        &Options { draft, verify: Verify::Rejection, steps: NonZeroUsize::new(steps), ..on(device) },
    );
    let logit_bias = || ALPHABET.map(|token| (token, 100.0)).into();
    let sampling = |seed| Sampling {
        temperature: TEMPERATURE,
        top_k: 3,
        logit_bias: logit_bias(),
        seed: Some(seed),
        ..Sampling::default()
    };
    let mut expected = vec![(Vec::new(), REPLIES as f64)];
    for _ in 0..4 {
        let grow = |(reply, count): (Vec<u32>, f64)| {
            let next = Request {
                candidates: ALPHABET.into(),
                logprobs: Some(0),
                ..request([&prompt[..], &reply].concat(), 1, 0)
            };
            let top = complete(&plain, &next).tokens.remove(0).logprobs.unwrap().top;
            let weight = |logprob: f32| f64::from(logprob / TEMPERATURE).exp();
            let total: f64 = top.iter().map(|&(_, logprob)| weight(logprob)).sum();
            top.into_iter()
                .map(move |(token, logprob)| ([&reply[..], &[token]].concat(), count * weight(logprob) / total))
        };
        expected = expected.into_iter().flat_map(grow).collect();
    }

    let ask = |seed| Request {
        sampling: sampling(seed),
        drafting: Drafting::AllModel,
        logprobs: None,
        ..request(prompt.clone(), if steps > 1 { 7 } else { 4 }, 0)
    };
    let mut replies: Vec<Vec<u32>> = Vec::new();
    for first in (0..REPLIES).step_by(8) {
        let streams = drafter.submit_all((first..first + 8).map(ask).collect()).unwrap();
        replies.extend(
            streams
                .into_iter()
                .map(|stream| stream.wait().unwrap().tokens[..4].iter().map(|token| token.id).collect::<Vec<_>>()),
        );
    }
    let seen = |reply: &Vec<u32>| replies.iter().filter(|other| *other == reply).count() as f64;
    let chi_square: f64 = expected.iter().map(|(reply, count)| (seen(reply) - count).powi(2) / count).sum();
    let counts = drafter.stats().drafts;
    println!("chi-square {chi_square:.1}, with {} of {} drafts accepted", counts.accepted[0], counts.drafts);
    assert_eq!(drafter.stats().later_steps > 0, steps > 1);
    // The 0.999 quantile for 80 degrees of freedom.
    assert!(chi_square < 124.8, "{chi_square}");
    assert!(
        (counts.drafts / 5..counts.drafts * 9 / 10).contains(&counts.accepted[0]) && counts.accepted[1] > 100,
        "{counts:?}"
    );
}

#[test]
fn rejection_keeps_the_distribution() {
    [1, 8].into_iter().for_each(|steps| assert_rejection_keeps_the_distribution(Device::Cpu, steps));
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn rejection_keeps_the_distribution_on_the_gpu() {
    [1, 8].into_iter().for_each(|steps| assert_rejection_keeps_the_distribution(Device::Cuda(0), steps));
}

#[test]
fn the_command_takes_a_drafter_and_refuses_one_for_another_model() {
    let (desk, drafter) = (Desk::new(), fixture("drafters/z-lab"));
    desk.save("document.txt", document(4));
    let off = desk.ask(&["--draft", "off"]);
    assert_eq!(said(&desk.ask(&["--draft", &drafter])), said(&off));
    let other = ["ask", "document.txt", "Why?", "--draft", &drafter, "-m", &fixture("mistral")];
    desk.run(&other).assert_refused(1, &["does not fit", "hidden size"]);
    desk.run(&["chat", "Hi", "--draft", "sufix"]).assert_refused(1, &["sufix"]);
}
