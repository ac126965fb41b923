//! One client's requests against the others'.

use super::*;
use crate::sequence::TOKENS_LOOKED_UP;

impl Rig {
    /// The steps until `events` has ended.
    fn steps_until_the_end_of(&mut self, events: &Events) -> usize {
        let ended = |_: &usize| {
            self.step();
            receive(events).end.is_some()
        };
        (1..10_000).find(ended).expect("the request ends")
    }
}

fn assert_replies(streams: &[Events], prompt: &[u32], tokens: usize) {
    streams.iter().for_each(|events| assert_eq!(receive(events).tokens, oracle(prompt, tokens)));
}

#[test]
fn a_wide_request_gives_a_slot_to_a_new_one_at_once() {
    let mut rig = Rig::new(ROOMY);
    let wide = rig.submit_all(vec![request(&text(0, 10), 200); 2 * ROOMY.sequences]);
    (0..5).for_each(|_| rig.step());
    let other = rig.submit(request(&text(1, 10), 50));
    assert_eq!(rig.steps_until_the_end_of(&other), 50);
    assert_eq!(rig.run_to_the_end().preemptions, 1);
    assert_replies(&wide, &text(0, 10), 200);
}

#[test]
fn wide_requests_share_the_batch_evenly() {
    let mut rig = Rig::new(ROOMY);
    let requests = [0, 1].map(|seed| {
        let streams = rig.submit_all(vec![request(&text(seed, 10), 200); ROOMY.sequences]);
        (0..5).for_each(|_| rig.step());
        streams
    });
    let generated =
        || requests.each_ref().map(|streams| streams.iter().map(|events| receive(events).tokens.len()).sum::<usize>());
    generated();
    (0..10).for_each(|_| rig.step());
    assert_eq!(generated(), [10 * ROOMY.sequences / 2; 2]);
}

#[test]
fn a_wide_request_gives_pages_to_a_new_one() {
    let mut rig = Rig::new(Capacity { pages: 6, ..ROOMY });
    let wide = rig.submit_all((0..6).map(|seed| request(&text(seed, 5), 50)));
    (0..5).for_each(|_| rig.step());
    let other = rig.submit(request(&text(9, 80), 1));
    assert_eq!(rig.steps_until_the_end_of(&other), 80 / ROOMY.mixed_chunk);
    rig.run_to_the_end();
    (0..).zip(&wide).for_each(|(seed, events)| assert_eq!(receive(events).tokens, oracle(&text(seed, 5), 50)));
}

#[test]
fn two_documents_that_do_not_fit_together_are_each_read_once() {
    let mut rig = Rig::new(Capacity { pages: 16, ..ROOMY });
    let questions = |seed| (0..30).map(move |index| request(&[&text(seed, 640)[..], &[200 + index; 3]].concat(), 1));
    let _streams = [0, 1].map(|seed| rig.submit_all(questions(seed)));
    assert_eq!(rig.run_to_the_end().computed_tokens, 2 * (640 + 30 * 3));
}

#[test]
fn a_short_request_overtakes_when_long_ones_hold_every_slot() {
    let mut rig = Rig::new(ROOMY);
    let long: Vec<_> = (0..2 * ROOMY.sequences).map(|_| rig.submit(request(&text(0, 10), 200))).collect();
    (0..5).for_each(|_| rig.step());
    let short = rig.submit(request(&text(1, 10), 1));
    assert_eq!(rig.steps_until_the_end_of(&short), 1);
    rig.run_to_the_end();
    assert_replies(&long, &text(0, 10), 200);
}

#[test]
fn short_requests_overtake_one_that_waits_for_pages_but_do_not_starve_it() {
    let mut rig = Rig::new(Capacity { pages: 8, ..ROOMY });
    let _holder = rig.submit(request(&text(0, 70), 100));
    rig.step();
    let large = rig.submit(request(&text(1, 500), 1));
    let short = rig.submit(request(&text(2, 10), 1));
    assert_eq!(rig.steps_until_the_end_of(&short), 1);

    let mut others = Vec::new();
    let served = (0..150).any(|seed| {
        others.push(rig.submit(request(&text(seed + 3, 10), 5)));
        rig.step();
        receive(&large).end.is_some()
    });
    assert!(served);
}

#[test]
fn a_long_reply_overtakes_one_that_waits_for_pages_and_gives_them_back() {
    let mut rig = Rig::new(Capacity { pages: 8, ..ROOMY });
    let _holder = rig.submit(request(&text(0, 70), 100));
    rig.step();
    let large = rig.submit(request(&text(1, 500), 1));
    let long = rig.submit(request(&text(2, 10), 200));
    // The holder's last 99 steps, and five chunks of the large prompt.
    assert_eq!(rig.steps_until_the_end_of(&large), 99 + 5);
    assert_eq!(long.len(), 99);
    rig.run_to_the_end();
    assert_replies(&[long], &text(2, 10), 200);
}

#[test]
fn a_wide_request_overtakes_on_no_more_slots_than_a_narrow_one() {
    for max_tokens in [5, 50] {
        let mut rig = Rig::new(Capacity { pages: 16, sequences: 16, ..ROOMY });
        let _holder = rig.submit(request(&text(0, 70), 100));
        rig.step();
        let _large = rig.submit(request(&text(1, 1000), 1));
        let _wide = rig.submit_all(vec![request(&text(2, 10), max_tokens); 16]);
        for _ in 0..20 {
            rig.step();
            assert!(rig.scheduler.stats().running <= 1 + 2);
        }
    }
}

#[test]
fn a_wide_request_leaves_half_the_rows_of_logits_to_a_prompt_that_is_scored() {
    let mut rig = Rig::new(ROOMY);
    let _wide = rig.submit_all(vec![request(&text(0, 10), 500); ROOMY.sequences]);
    (0..5).for_each(|_| rig.step());
    let scored = rig.submit(Request { prompt_logprobs: Some(1), ..request(&text(1, 100), 1) });
    assert!(rig.steps_until_the_end_of(&scored) <= 100 / (ROOMY.sequences / 2));
    rig.step();
    assert_eq!(rig.scheduler.stats().running, ROOMY.sequences);
}

#[test]
fn many_short_prompts_of_one_request_leave_prefill_for_another() {
    let mut rig = Rig::new(Capacity { sequences: 64, pages: 128, chunk: 40, ..ROOMY });
    let _wide = rig.submit_all((0..63).map(|seed| request(&text(seed, 8), 1)));
    let other = rig.submit(request(&text(99, 12), 1));
    assert_eq!(rig.steps_until_the_end_of(&other), 1);
}

#[test]
fn an_unread_reply_pauses_without_pages_and_resumes_unchanged() {
    let mut rig = Rig::new(ROOMY);
    let events = rig.submit(Request { max_unread: Some(16), ..request(&text(0, 10), 100) });
    let mut tokens = Vec::new();
    for _ in 0..6 {
        (0..30).for_each(|_| rig.step());
        assert!(events.len() == 16 && rig.scheduler.is_paused() && rig.scheduler.stats().pages.held == 0);
        tokens.extend(receive(&events).tokens);
    }
    assert_eq!(rig.run_to_the_end().computed_tokens, 10 + 99);
    tokens.extend(receive(&events).tokens);
    assert_eq!(tokens, oracle(&text(0, 10), 100));
}

#[test]
fn a_permit_is_released_at_the_end_of_a_reply_that_nobody_reads() {
    let (mut rig, permit) = (Rig::new(ROOMY), Arc::new(()));
    let _events = rig.submit(Request { permit: Some(permit.clone()), ..request(&text(0, 10), 3) });
    let holders = [(); 3].map(|()| {
        rig.step();
        Arc::strong_count(&permit)
    });
    assert_eq!(holders, [2, 2, 1]);
}

#[test]
fn questions_on_a_cold_document_cost_look_ups_in_proportion_to_its_length() {
    let [short, long] = [1024, 4096].map(|length| {
        let mut rig = Rig::new(Capacity { pages: 200, sequences: 64, ..ROOMY });
        let _stream = rig.submit(request(&text(0, 10), 400));
        rig.step();
        let document = text(1, length);
        let question = |index: u32| request(&[&document[..], &[200 + index / 16, 200 + index % 16, 1]].concat(), 1);
        let _questions = rig.submit_all((0..256).map(question));
        TOKENS_LOOKED_UP.set(0);
        assert!(rig.run_to_the_end().computed_tokens <= (410 + length + 256 * 3) as u64);
        TOKENS_LOOKED_UP.get()
    });
    assert!(long <= 5 * short, "{short} and {long}");
}
