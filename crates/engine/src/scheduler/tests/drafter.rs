//! How often and how deep a drafter is asked whose every token takes a pass.

use std::time::Duration;

use rekindle_executor::{Capacity, DraftCapacity, DraftMethod, DraftVocabulary};

use super::fake::DRAFTER;
use super::{ROOMY, Rig, oracle, receive, request, text};
use crate::{Drafting, Request};

const TOKENS: usize = 500;
/// The fake model says tokens below 200.
const NEVER_SAID: [u32; 2] = [300, 400];

/// The depth and the vocabulary of each call. A pass takes the part `price` of a step.
fn calls(replies: u32, price: f32, is_wrong: bool, rare_tokens: [u32; 2]) -> Vec<(usize, DraftVocabulary)> {
    let drafter = DraftCapacity { method: DraftMethod::PassPerToken { rare_tokens }, ..DRAFTER };
    let mut rig = Rig::new(Capacity { drafter: Some(drafter), sequences: 40, free_rows: 100, ..ROOMY });
    for vocabulary in [DraftVocabulary::Whole, DraftVocabulary::Common].repeat(100) {
        rig.scheduler.costs.record_drafter_pass(vocabulary, Duration::from_secs_f32(price));
    }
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
    let [cheap, dear] = [0.02, 0.3].map(|price| calls(1, price, false, NEVER_SAID));
    assert!(cheap.len() > TOKENS / 8 && passes(&cheap) > 3 * cheap.len(), "{cheap:?}");
    assert!(passes(&dear) < 2 * dear.len(), "{dear:?}");
}

#[test]
fn a_drafter_that_does_not_pay_is_only_tried_again_now_and_then_and_for_all_replies_at_once() {
    for (replies, price, is_wrong) in [(1, 0.1, true), (3, 0.1, true), (1, 2.0, false)] {
        let passes = passes(&calls(replies, price, is_wrong, NEVER_SAID));
        assert!((TOKENS / 50..TOKENS / 25 + 20 * replies as usize).contains(&passes), "{replies} replies: {passes}");
    }
}

#[test]
fn rare_tokens_are_left_out_only_while_the_text_has_none() {
    let common_part = |rare_tokens| {
        let calls = calls(1, 0.02, false, rare_tokens);
        calls.iter().filter(|&&(_, vocabulary)| vocabulary == DraftVocabulary::Common).count() as f32
            / calls.len() as f32
    };
    let [never, seldom, often] = [NEVER_SAID, [190, 200], [0, 200]].map(common_part);
    assert!(never == 1.0 && (0.2..0.9).contains(&seldom) && often == 0.0, "{never}, {seldom}, {often}");
}
