//! Models with recurrent layers.

use super::*;

const HYBRID: [GroupSpec; 2] = [group(GroupKind::Full, 1), group(GroupKind::State { layers: 3 }, 4)];
/// Enough to keep many snapshots.
const LARGE: Capacity = Capacity { pages: 1000, ..ROOMY };

/// Full attention beside a state, and with a window too, with pages of unlike sizes.
pub fn groups() -> impl Strategy<Value = Vec<GroupSpec>> {
    let window = prop::option::weighted(0.2, (2..140usize).prop_map(|size| group(GroupKind::Window(size), 2)));
    (1..6usize, window, 1..5usize, 1..6usize).prop_map(|(full, window, layers, cells)| {
        [Some(group(GroupKind::Full, full)), window, Some(group(GroupKind::State { layers }, cells))]
            .into_iter()
            .flatten()
            .collect()
    })
}

impl Rig {
    /// A message of so many tokens, the stop token included.
    fn message(&self, seed: u32, length: usize) -> Vec<u32> {
        [text(seed, length - 1), vec![self.model.stop_tokens[0]]].concat()
    }
}

#[test]
fn a_marked_document_and_a_system_prompt_are_read_once() {
    let (mut rig, document) = (Rig::with_groups(&HYBRID, LARGE), text(0, 1500));
    let ask = |number| rig.reuse(Request { shared_tokens: 1500, ..asking(&document, number, 900) });
    assert_eq!([0, 1, 2].map(ask), [0, 1499, 1499]);
    assert_eq!(rig.reuse(request(&document, 0)), 1499);
    let system = rig.message(1, 1001);
    assert_eq!([0, 1].map(|number| rig.reuse(asking(&system, number, 900))), [0, 1001]);
}

#[test]
fn an_unmarked_start_resumes_at_an_interval_or_before_a_short_question_and_then_where_two_prompts_parted() {
    let (mut rig, document) = (Rig::with_groups(&HYBRID, LARGE), text(0, 5000));
    assert_eq!([0, 1, 2].map(|number| rig.reuse(asking(&document, number, 900))), [0, 4096, 5000 - 16]);
    let document = text(1, 3000);
    assert_eq!([0, 1, 2].map(|number| rig.reuse(asking(&document, number, 20))), [0, 3020 - 256, 3000 - 16]);
}

#[test]
fn a_conversation_goes_on_from_the_end_of_its_reply_or_of_its_last_message() {
    for steps in [1, 8] {
        let mut rig = Rig::with_groups(&HYBRID, Capacity { steps, drafter: Some(DRAFTER), ..LARGE });
        let history = [rig.message(0, 300), rig.message(1, 400)].concat();
        let prompt = [&history[..], &[201, 202, 203]].concat();
        rig.reuse(Request { drafting: Drafting::AllModel, ..request(&prompt, 600) });
        let with_reply = [&prompt[..], &oracle(&prompt, 600)].concat();
        assert!(rig.reuse(asking(&with_reply, 0, 500)) >= 703 + 600 - 7);
        assert_eq!(rig.reuse(asking(&prompt[..702], 1, 500)), 700);
        assert_eq!(rig.reuse(request(&prompt, 5)), 700);
    }
}

#[test]
fn a_reply_that_ends_inside_a_multi_step_decode_leaves_its_state_at_its_end() {
    let prompt = text(0, 100);
    let reply = oracle(&prompt, 300);
    let is_new = |&end: &usize| !reply[..end].contains(&reply[end]);
    for end in (40..300).filter(is_new).take(12) {
        let mut rig = Rig::with_groups(&HYBRID, Capacity { steps: 8, drafter: Some(DRAFTER), ..LARGE });
        let stopping =
            Request { stop_token_ids: vec![reply[end]], drafting: Drafting::AllModel, ..request(&prompt, 300) };
        let _events = rig.submit(stopping);
        assert!(rig.run_to_the_end().later_steps > 0);
        assert!(rig.reuse(asking(&[&prompt, &reply[..=end]].concat(), 0, 50)) >= 100 + end - 7);
    }
}

#[test]
fn an_edit_of_a_history_that_came_whole_costs_at_most_three_times_what_follows_it() {
    let rig = || Rig::with_groups(&HYBRID, LARGE);
    let history = Vec::from_iter((0..30).flat_map(|seed| rig().message(seed, 100)));
    for edited in [150, 1450, 2250, 2750, 2950] {
        let mut rig = rig();
        rig.reuse(request(&history, 1));
        let mut changed = history.clone();
        changed[edited] = 201;
        assert!(edited - rig.reuse(request(&changed, 1)) <= 2 * (history.len() - edited).max(256) + 100, "{edited}");
    }
}

#[test]
fn a_long_conversation_does_not_evict_the_snapshots_that_an_edit_returns_to() {
    // It holds the history's KV and about 16 snapshots, and each turn takes two.
    let mut rig = Rig::with_groups(&HYBRID, Capacity { pages: 130 + 16 * 12, ..ROOMY });
    let mut history = rig.message(0, 1000);
    for turn in 1..=40 {
        history.extend(rig.message(turn, 100));
        rig.reuse(request(&history, 60));
        history.extend(oracle(&history, 60));
    }
    for edited in [7000, 6000, 4500, 1050] {
        let cached = rig.reuse(request(&[&history[..edited], &[201]].concat(), 1));
        assert!(cached >= 1000 && edited - cached <= 2 * (history.len() - edited) + 160, "{cached} of {edited}");
    }
}

#[test]
fn chats_keep_their_system_prompts_snapshot_in_a_cache_that_holds_two_states() {
    let mut rig = Rig::with_groups(&HYBRID, Capacity { pages: 40, ..ROOMY });
    let system = rig.message(0, 2000);
    let chat = |number| request(&[&system[..], &[200 + number], &rig.message(number, 100)].concat(), 50);
    let streams = rig.submit_all(Vec::from_iter((0..20).map(chat)));
    rig.run_to_the_end();
    assert!(streams[1..].iter().all(|events| cached_tokens(events) >= 2000 - 16));
}

#[test]
fn many_questions_read_their_document_once_in_a_cache_that_holds_few_states() {
    let document = text(0, 1305);
    let question = |number| [&document[..], &[200 + number % 50, 200 + number / 50], &text(number, 60)].concat();
    for (pages, shared_tokens, max_tokens) in [(24, 1305, 1), (24, 1305, 30), (100, 1305, 30), (100, 0, 30)] {
        let mut rig = Rig::with_groups(&HYBRID, Capacity { pages, sequences: 64, ..ROOMY });
        let ask = |number| Request { shared_tokens, ..request(&question(number), max_tokens) };
        let streams = rig.submit_all((0..256).map(ask));
        let computed = rig.run_to_the_end().computed_tokens as usize;
        assert!(computed < 2 * 1305 + 256 * (62 + max_tokens), "{computed} in {pages} pages");
        let cached = Vec::from_iter(streams.iter().map(cached_tokens));
        assert!(cached[1..].iter().all(|&tokens| tokens >= 1304), "{cached:?} in {pages} pages");
    }
}

#[test]
fn a_short_request_does_not_wait_for_long_replies_whose_states_fill_the_cache() {
    let mut rig = Rig::with_groups(&HYBRID, Capacity { pages: 60, ..ROOMY });
    let long = Vec::from_iter((0..6).map(|seed| rig.submit(request(&text(seed, 10), 400))));
    for seed in 10..15 {
        (0..20).for_each(|_| rig.step());
        let short = rig.submit(request(&text(seed, 10), 1));
        (0..2).for_each(|_| rig.step());
        assert_eq!(receive(&short).tokens, oracle(&text(seed, 10), 1));
    }
    rig.run_to_the_end();
    (0..).zip(&long).for_each(|(seed, events)| assert_eq!(receive(events).tokens, oracle(&text(seed, 10), 400)));
}

#[test]
fn replies_to_one_prompt_compute_it_once() {
    let mut rig = Rig::with_groups(&HYBRID, LARGE);
    let replies = rig.submit_all(vec![request(&text(1, 1305), 300); 5]);
    rig.run_to_the_end();
    assert_eq!(replies.iter().map(cached_tokens).sum::<usize>(), 4 * 1304);
}

#[test]
fn prompts_that_share_too_little_for_a_snapshot_do_not_wait_for_each_other() {
    let mut rig = Rig::with_groups(&HYBRID, Capacity { chunk: 1000, ..LARGE });
    let _streams =
        rig.submit_all((0..8).map(|number| Request { max_tokens: Some(1), ..asking(&text(0, 25), number, 9) }));
    assert_eq!(rig.run_to_the_end().steps, 1);
}

#[test]
fn decisions_leave_no_snapshot_but_that_of_their_state() {
    let (mut rig, document) = (Rig::with_groups(&HYBRID, LARGE), text(0, 640));
    for number in 0..5 {
        rig.reuse(Request { shared_tokens: 640, max_tokens: Some(1), ..asking(&document, number, 64) });
    }
    assert_eq!(rig.scheduler.cache.usage().idle, 10 + 5 + 3 * 4);
}

#[test]
fn a_paused_reply_resumes_from_its_state() {
    let mut rig = Rig::with_groups(&HYBRID, LARGE);
    let events = rig.submit(Request { max_unread: Some(100), ..request(&text(0, 10), 900) });
    let mut tokens = Vec::new();
    while !rig.scheduler.is_idle() {
        (0..150).for_each(|_| rig.step());
        tokens.extend(receive(&events).tokens);
    }
    assert_eq!(tokens, oracle(&text(0, 10), 900));
    assert!(rig.run_to_the_end().computed_tokens < 10 + 899 + 8 * 32);
}
