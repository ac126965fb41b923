//! Models with sliding windows.

use super::*;

const WINDOW: usize = 200;
const WINDOWED: [GroupSpec; 2] = [group(GroupKind::Full, 1), group(GroupKind::Window(WINDOW), 5)];
/// Enough to keep many windows.
const LARGE: Capacity = Capacity { pages: 1000, ..ROOMY };

/// Full groups alone, windows beside them, and windows alone, with pages of unlike sizes.
pub fn groups() -> impl Strategy<Value = Vec<GroupSpec>> {
    let full = (1..6usize).prop_map(|cells| group(GroupKind::Full, cells));
    let window = || {
        let size = prop_oneof![2..140usize, 63..67usize];
        (size, 1..6usize).prop_map(|(size, cells)| group(GroupKind::Window(size), cells))
    };
    prop_oneof![
        2 => Just(vec![FULL]),
        3 => (full.clone(), window()).prop_map(|(full, window)| vec![full, window]),
        1 => (full, window(), window()).prop_map(|(full, a, b)| vec![full, a, b]),
        1 => window().prop_map(|window| vec![window]),
    ]
}

#[test]
fn a_sequence_holds_its_window_and_its_step_however_long_it_grows() {
    let mut rig = Rig::with_groups(&WINDOWED, Capacity { steps: 4, drafter: Some(DRAFTER), ..LARGE });
    let events = rig.submit(Request { drafting: Drafting::AllModel, ..request(&text(0, 3000), 500) });
    while !rig.scheduler.is_idle() {
        rig.step();
        let held = rig.scheduler.running.iter().map(|running| running.pages.tables()[1].held().len());
        assert!(held.sum::<usize>() <= WINDOW.div_ceil(PAGE_TOKENS) + 2);
    }
    assert_eq!(receive(&events).tokens, oracle(&text(0, 3000), 500));
}

#[test]
fn a_prompt_runs_in_a_cache_that_holds_one_window_beside_its_full_pages_or_without_any() {
    for (groups, pages) in [(&WINDOWED[..], 50), (&WINDOWED[1..], 5)] {
        let mut rig = Rig::with_groups(groups, Capacity { pages, chunk: 1000, ..ROOMY });
        assert_eq!(rig.reuse(request(&text(0, 50 * PAGE_TOKENS - 100), 100)), 0);
        assert_eq!(rig.scheduler.stats().preemptions, 0);
    }
}

#[test]
fn a_second_question_reads_only_itself_after_a_marked_document_or_a_short_first_question() {
    let document = text(0, 1500);
    for groups in [&WINDOWED[..], &WINDOWED[1..]] {
        for (shared_tokens, length) in [(1500, 900), (0, 250)] {
            let mut rig = Rig::with_groups(groups, LARGE);
            let ask = |number| rig.reuse(Request { shared_tokens, ..asking(&document, number, length) });
            assert_eq!([0, 1, 2].map(ask), [0, 1500, 1500]);
        }
    }
}

#[test]
fn a_system_prompt_is_read_once_whatever_follows_it() {
    let mut rig = Rig::with_groups(&WINDOWED, LARGE);
    let system = [text(0, 1000), vec![rig.model.stop_tokens[0]]].concat();
    assert_eq!([0, 1].map(|number| rig.reuse(asking(&system, number, 900))), [0, 1001]);
}

#[test]
fn an_unmarked_start_resumes_at_an_interval_and_then_where_two_prompts_parted() {
    let (mut rig, document) = (Rig::with_groups(&WINDOWED, LARGE), text(0, 3000));
    assert_eq!([0, 1, 2].map(|number| rig.reuse(asking(&document, number, 900))), [0, 8 * 4 * PAGE_TOKENS, 3000]);
}

#[test]
fn a_conversation_goes_on_from_the_end_of_its_reply_or_of_its_prompt() {
    let (mut rig, prompt) = (Rig::with_groups(&WINDOWED, LARGE), text(0, 700));
    rig.reuse(request(&prompt, 600));
    let with_reply = [&prompt[..], &oracle(&prompt, 600)].concat();
    assert_eq!(rig.reuse(asking(&with_reply, 0, 500)), 1299);
    assert_eq!(rig.reuse(asking(&prompt[..695], 1, 500)), 695);
}

#[test]
fn requests_that_arrive_together_still_compute_their_common_prefix_once() {
    let (mut rig, document) = (Rig::with_groups(&WINDOWED, LARGE), text(0, 1305));
    let questions = rig.submit_all((0..20).map(|number| asking(&document, number, 600)));
    assert_eq!(rig.run_to_the_end().computed_tokens, 1305 + 20 * (600 + 4));
    assert_eq!(questions.iter().map(cached_tokens).sum::<usize>(), 19 * 1305);

    let replies = rig.submit_all(vec![request(&text(1, 1305), 300); 5]);
    rig.run_to_the_end();
    assert_eq!(replies.iter().map(cached_tokens).sum::<usize>(), 4 * 1304);
}

#[test]
fn a_paused_reply_resumes_from_its_window() {
    let mut rig = Rig::with_groups(&WINDOWED, LARGE);
    let events = rig.submit(Request { max_unread: Some(100), ..request(&text(0, 10), 900) });
    let mut tokens = Vec::new();
    while !rig.scheduler.is_idle() {
        (0..150).for_each(|_| rig.step());
        tokens.extend(receive(&events).tokens);
    }
    assert_eq!((tokens, rig.run_to_the_end().computed_tokens), (oracle(&text(0, 10), 900), 10 + 899));
}
