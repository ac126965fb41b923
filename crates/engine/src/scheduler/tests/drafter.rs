//! How often and how deep a drafter is asked whose every token takes a pass.

use std::time::Duration;

use rekindle_executor::{Capacity, DraftCapacity, DraftMethod, DraftVocabulary};

use super::fake::DRAFTER;
use super::{ROOMY, Rig, oracle, receive, request, text};
use crate::{Drafting, Request};

const TOKENS: usize = 500;
/// The fake model says tokens below 200.
const NEVER_SAID: [u32; 2] = [300, 400];

/// A pass takes the part `price` of a step.
fn rig(price: f32, rare_tokens: [u32; 2]) -> Rig {
    let drafter = DraftCapacity { method: DraftMethod::PassPerToken { rare_tokens }, ..DRAFTER };
    let mut rig = Rig::new(Capacity { drafter: Some(drafter), sequences: 40, free_rows: 100, ..ROOMY });
    for vocabulary in [DraftVocabulary::Whole, DraftVocabulary::Common].repeat(100) {
        rig.scheduler.costs.record_drafter_pass(vocabulary, Duration::from_secs_f32(price));
    }
    rig
}

/// The depth and the vocabulary of each call, for so many `replies` that start one after another.
fn calls(rig: &mut Rig, replies: u32, is_wrong: bool) -> Vec<(usize, DraftVocabulary)> {
    assert!(rig.scheduler.clear(false));
    let (mut streams, mut calls) = (Vec::new(), Vec::new());
    for step in 0..100 * TOKENS as u32 {
        if step % 7 == 0 && step / 7 < replies {
            streams.push(rig.submit(Request { drafting: Drafting::Adaptive, ..request(&text(step / 7, 20), TOKENS) }));
        }
        if rig.scheduler.is_idle() {
            break;
        }
        rig.step_with(|blocks, drafts| {
            calls.extend(blocks.first().map(|block| (block.depth, block.vocabulary)));
            drafts.iter_mut().flatten().filter(|_| is_wrong).for_each(|drafted| drafted.drawn.token = 250);
        });
    }
    (0..).zip(&streams).for_each(|(seed, events)| assert_eq!(receive(events).tokens, oracle(&text(seed, 20), TOKENS)));
    calls
}

fn passes(calls: &[(usize, DraftVocabulary)]) -> usize {
    calls.iter().map(|&(depth, _)| depth).sum()
}

#[test]
fn a_drafter_is_asked_for_longer_drafts_the_cheaper_its_passes_are() {
    let [cheap, dear] = [0.02, 0.3].map(|price| calls(&mut rig(price, NEVER_SAID), 1, false));
    assert!(cheap.len() > TOKENS / 8 && passes(&cheap) > 3 * cheap.len(), "{cheap:?}");
    assert!(passes(&dear) < 2 * dear.len(), "{dear:?}");
}

#[test]
fn a_drafter_that_does_not_pay_is_only_tried_again_now_and_then_and_for_all_replies_at_once() {
    for (replies, price, is_wrong) in [(1, 0.1, true), (3, 0.1, true), (1, 2.0, false)] {
        let mut rig = rig(price, NEVER_SAID);
        let [first, .., last] = [(); 8].map(|()| passes(&calls(&mut rig, replies, is_wrong)));
        // Only the first replies have to find out for themselves.
        assert!(first < TOKENS / 5 && (TOKENS / 50..TOKENS / 15).contains(&last), "{replies} replies: {first}, {last}");
    }
}

#[test]
fn rare_tokens_are_left_out_only_while_the_text_has_none() {
    let common_part = |rare_tokens| {
        let calls = calls(&mut rig(0.02, rare_tokens), 1, false);
        calls.iter().filter(|&&(_, vocabulary)| vocabulary == DraftVocabulary::Common).count() as f32
            / calls.len() as f32
    };
    let [never, seldom, often] = [NEVER_SAID, [190, 200], [0, 200]].map(common_part);
    assert!(never == 1.0 && (0.2..0.9).contains(&seldom) && often == 0.0, "{never}, {seldom}, {often}");
}
