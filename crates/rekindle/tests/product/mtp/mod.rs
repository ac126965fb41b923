//! Drafts from Qwen3.5's own multi-token head change nothing about a reply.

mod checkpoints;
mod oracle;

use std::fs;

use checkpoints::{MODEL, trained, with_steps};
use rekindle_engine::{Device, Draft, Drafting, Engine, Options, Request, Verify};

use crate::drafting::assert_unchanged;
use crate::support::{Desk, complete, copy_of, document, edit_tensor, engine, fixture, on, request, said, tokens};

fn plain(model: &str, device: Device) -> Engine {
    engine(model, &Options { draft: Draft::Off, ..with_steps(1, device) })
}

fn assert_no_draft_changes_a_reply(device: Device) {
    let (_folder, model) = trained();
    let random = ["families/qwen3_5_moe", "gguf/families/qwen3_5-Q4_K_M.gguf"].map(|name| (fixture(name), 0));
    for (model, least_accepted) in [(model, 100)].into_iter().chain(random) {
        let plain = plain(&model, device);
        for steps in [1, 8] {
            let drafted = engine(&model, &with_steps(steps, device));
            assert_unchanged(&plain, &drafted, Drafting::AllModel, &format!("{steps} steps"));
            let (counts, later_steps) = (drafted.stats().drafts, drafted.stats().later_steps);
            println!("{steps} steps: {} of {} drafted tokens accepted", counts.accepted_tokens(), counts.tokens);
            assert!(counts.from_model == counts.drafts && (later_steps > 0) == (steps > 1));
            assert!((least_accepted..counts.tokens / 2).contains(&counts.accepted_tokens()), "{counts:?}");
            assert_unchanged(&plain, &drafted, Drafting::Adaptive, &format!("{steps} steps, adaptive"));
        }
    }

    let model = fixture("families/granitemoehybrid-mamba-experts");
    for steps in [1, 8] {
        let drafted =
            engine(&model, &Options { draft: Draft::Model(fixture("drafters/deepspec")), ..with_steps(steps, device) });
        assert_unchanged(&plain(&model, device), &drafted, Drafting::AllModel, "DSpark");
        assert!(drafted.stats().drafts.from_model > 0 && drafted.stats().drafts.accepted_tokens() > 0);
    }
}

#[test]
fn neither_the_head_nor_a_drafter_changes_a_hybrids_reply() {
    assert_no_draft_changes_a_reply(Device::Cpu);
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn neither_the_head_nor_a_drafter_changes_a_hybrids_reply_on_the_gpu() {
    assert_no_draft_changes_a_reply(Device::Cuda(0));
}

/// Sampled drafts have no stored oracle. But the device must draw what the host draws, or other tokens are accepted.
fn assert_rounds_draw_alike(device: Device) {
    let (_folder, model) = trained();
    let [exact, rejection] = [Verify::Exact, Verify::Rejection].map(|verify| {
        let [single, multi] = [1, 8].map(|steps| {
            let engine = engine(&model, &Options { verify, ..with_steps(steps, device) });
            let reply = |seed| {
                let request = Request { drafting: Drafting::AllModel, ..request(tokens(seed, 30), 200, seed) };
                // Near its end, a multi-step decode verifies shorter drafts.
                Vec::from_iter(complete(&engine, &request).tokens[..180].iter().map(|token| token.id))
            };
            ([1, 3, 5].map(reply), engine.stats().drafts.accepted_tokens())
        });
        println!("{verify:?}: {} sampled tokens accepted singly, and {} in multi-step decodes", single.1, multi.1);
        assert!(single.0 == multi.0 && single.1 > 40 && single.1.abs_diff(multi.1) < 6, "{verify:?}");
        single.0
    });
    assert_ne!(exact, rejection);
}

#[test]
fn single_rounds_and_multi_step_decodes_draw_the_same_drafts() {
    assert_rounds_draw_alike(Device::Cpu);
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn single_rounds_and_multi_step_decodes_draw_the_same_drafts_on_the_gpu() {
    assert_rounds_draw_alike(Device::Cuda(0));
}

#[test]
fn a_head_that_yields_nan_changes_nothing() {
    let damaged = copy_of(MODEL);
    edit_tensor(damaged.path(), "mtp.fc.weight", |weights| weights.fill(0xFF));
    let model = damaged.path().display().to_string();
    for steps in [1, 8] {
        let drafted = engine(&model, &with_steps(steps, Device::Cpu));
        assert_unchanged(&plain(&model, Device::Cpu), &drafted, Drafting::AllModel, "NaN");
    }
}

#[test]
fn the_head_is_the_default_where_there_is_one_and_asking_for_it_elsewhere_is_an_error() {
    let has_drafter = |model: &str, draft| {
        engine(model, &Options { draft, ..on(Device::Cpu) }).model().placement.capacity.drafter.is_some()
    };
    let drafts = [Draft::default(), Draft::Mtp, Draft::Suffix, Draft::Off];
    assert_eq!(drafts.map(|draft| has_drafter(&fixture(MODEL), draft)), [true, true, false, false]);

    let desk = Desk::new();
    desk.save("document.txt", document(4));
    let [drafted, off] = ["mtp", "off"].map(|draft| desk.ask(&["-m", &fixture(MODEL), "--draft", draft]));
    assert_eq!(said(&drafted), said(&off));

    let incomplete = copy_of(MODEL);
    let path = incomplete.path().join("model.safetensors");
    let mut bytes = fs::read(&path).unwrap();
    let name = bytes.windows(8).position(|name| name == b"mtp.norm").unwrap();
    bytes[name..][..8].copy_from_slice(b"mtp.lost");
    fs::write(path, bytes).unwrap();
    let cases = [
        // Its config names a head that fine-tuning has dropped.
        (fixture("families/qwen3_5_text"), "no multi-token head"),
        (fixture("qwen3"), "no multi-token head"),
        (incomplete.path().display().to_string(), "mtp.norm.weight is missing"),
    ];
    for (model, cause) in cases {
        assert!(!has_drafter(&model, Draft::Auto));
        desk.run(&["chat", "Hi", "-m", &model, "--draft", "mtp"]).assert_refused(1, &[cause]);
    }
}
