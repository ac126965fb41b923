//! Masks and copies that take long. The rig holds their jobs back for as long as a test likes.

use std::collections::HashMap;
use std::slice;

use rekindle_executor::SequenceKv;

use super::fake::first_allowed;
use super::fake_transfer::{kv_of, tokens_in};
use super::*;
use crate::inspection::Inspection;
use crate::{Grammar, Prefix};

/// What it allows changes with nearly every token, and no reply here reaches its end.
static GRAMMAR: LazyLock<Grammar> =
    LazyLock::new(|| MODELS[0].lark_grammar("start: /([a-m][n-z][0-9]){500}/".into()).unwrap());

fn constrained(prompt: &[u32], max_tokens: usize, drafting: Drafting) -> Request {
    Request { grammar: Some(GRAMMAR.clone()), drafting, ..request(prompt, max_tokens) }
}

/// What the fake model says after `prompt` under the grammar.
fn constrained_oracle(prompt: &[u32], count: usize) -> Vec<u32> {
    let (mut tokens, mut grammar) = (prompt.to_vec(), GRAMMAR.clone());
    for _ in 0..count {
        let token = first_allowed(digest(&tokens), &grammar.mask(MODELS[0].spec.vocab_size)).unwrap();
        grammar.accept(token).unwrap();
        tokens.push(token);
    }
    tokens.split_off(prompt.len())
}

impl Rig {
    fn importing(&self, document: &[u32], prompt: &[u32], max_tokens: usize) -> Request {
        let name = [digest(document) as u8, document.len() as u8].repeat(16).try_into().unwrap();
        let prefix = Prefix::new(name, document.to_vec(), None, Some(kv_of(document, &self.fake().layout)));
        Request { prefix: Some(prefix), ..request(prompt, max_tokens) }
    }

    fn export(&mut self, document: &[u32]) -> (Events, flume::Receiver<Result<SequenceKv>>) {
        let ((sender, events), (answer, kv)) = (flume::unbounded(), flume::bounded(1));
        let mut sequence = Sequence::new(self.model.clone(), Key::root("test"), None, request(document, 0), sender);
        sequence.inspection = Some(Inspection::Export(answer));
        self.scheduler.add(vec![sequence]);
        (events, kv)
    }

    /// A step in which no job ends.
    fn step_holding_jobs(&mut self) {
        self.step_choosing(|_, _| (), || false);
    }
}

#[test]
fn a_stream_goes_on_while_the_mask_of_another_request_is_late() {
    let mut rig = Rig::new(ROOMY);
    let (slow, bystander) =
        (rig.submit(constrained(&text(0, 30), 20, Drafting::Off)), rig.submit(request(&text(1, 30), 60)));
    (0..5).for_each(|_| rig.step());
    (0..40).for_each(|_| rig.step_holding_jobs());
    assert_eq!([slow.len(), bystander.len()], [5, 45]);
    assert_eq!(rig.step.batch.tokens.len(), 1, "a sequence that waits for its mask takes no rows");

    rig.run_to_the_end();
    assert_eq!(receive(&slow).tokens, constrained_oracle(&text(0, 30), 20));
    assert_eq!(receive(&bystander).tokens, oracle(&text(1, 30), 60));
}

#[test]
fn a_mask_that_comes_while_its_sequence_is_preempted_serves_the_next_step() {
    let mut rig = Rig::new(ROOMY);
    let stream = rig.submit(constrained(&text(0, 30), 20, Drafting::Off));
    rig.step_holding_jobs();
    rig.scheduler.requeue(0);
    rig.jobs.drain(..).for_each(|job| (job.work)());
    let before = stream.len();
    rig.step_holding_jobs();
    assert_eq!((stream.len() - before, rig.scheduler.stats().late_masks), (1, 1));
}

#[test]
fn late_masks_of_a_draft_cost_only_the_draft() {
    let mut rig = Rig::new(ROOMY);
    let stream = rig.submit(constrained(&text(0, 30), 300, Drafting::AllSuffix));
    (0..40).for_each(|_| rig.step());
    let accepted = rig.scheduler.stats().drafts.accepted_tokens();
    assert!(accepted > 0);

    // A step starts the job of the next token first, and only that one ends.
    for _ in 0..30 {
        let before = stream.len();
        rig.step_choosing(|_, _| (), {
            let mut ends = (0..rig.jobs.len()).map(|_| false).chain([true]);
            move || ends.next().unwrap_or(false)
        });
        assert_eq!(stream.len(), before + 1);
    }
    assert_eq!((rig.jobs.len(), rig.scheduler.stats().drafts.accepted_tokens()), (1, accepted));

    assert!(rig.run_to_the_end().drafts.accepted_tokens() > accepted, "drafts come back with their masks");
    assert_eq!(receive(&stream).tokens, constrained_oracle(&text(0, 30), 300));
}

#[test]
fn a_request_that_is_cancelled_while_its_mask_is_late_frees_its_pages_at_once() {
    let mut rig = Rig::new(ROOMY);
    let slow = rig.submit(constrained(&text(0, 30), 20, Drafting::Off));
    rig.step_holding_jobs();
    assert!(rig.scheduler.serves_one_request());
    drop(slow);
    assert!(!rig.scheduler.serves_one_request());
    rig.step_holding_jobs();
    assert!(rig.scheduler.is_idle() && rig.scheduler.stats().pages.held == 0);
}

#[test]
fn a_job_that_panics_fails_its_request_and_no_neighbour() {
    let mut rig = Rig::new(ROOMY);
    let importing = rig.importing(&text(2, 100), &[1], 5);
    let failing = [constrained(&text(0, 30), 20, Drafting::Off), importing].map(|request| rig.submit(request));
    let (neighbour, (_events, export)) = (rig.submit(request(&text(1, 30), 20)), rig.export(&text(3, 10)));
    (0..3).for_each(|_| rig.step_holding_jobs());
    // Unwinding drops a job's channel too.
    assert_eq!(rig.jobs.drain(..).count(), 3);
    rig.run_to_the_end();

    let errors = failing.map(|events| receive(&events).end.unwrap().unwrap_err());
    let errors = errors.into_iter().chain(export.try_recv().unwrap().err());
    assert_eq!(errors.filter(|error| error.to_string().contains("has panicked")).count(), 3);
    assert_eq!(receive(&neighbour).tokens, oracle(&text(1, 30), 20));
}

#[test]
fn a_stream_goes_on_while_kv_is_copied_and_a_cancelled_copy_keeps_its_pages_until_it_ends() {
    let mut rig = Rig::new(ROOMY);
    let bystander = rig.submit(request(&text(0, 3), 40));
    let (importing, exporting) =
        (rig.submit(rig.importing(&text(1, 600), &[1], 5)), rig.export(&text(2, 2 * PAGE_TOKENS)));
    (0..10).for_each(|_| rig.step_holding_jobs());
    assert!(importing.is_empty() && exporting.1.is_empty());
    assert_eq!((rig.jobs.len(), rig.scheduler.stats().pages.held), (2, 1 + 10 + 2));

    drop((importing, exporting));
    (0..10).for_each(|_| rig.step_holding_jobs());
    assert_eq!((bystander.len(), rig.scheduler.stats().pages.held), (20, 1 + 10 + 2));
    (0..2).for_each(|_| rig.step());
    assert_eq!(rig.scheduler.stats().pages.held, 1);
    rig.run_to_the_end();
    assert_eq!(receive(&bystander).tokens, oracle(&text(0, 3), 40));
}

#[test]
fn a_long_import_goes_in_chunks_and_ends_early_when_it_is_cancelled() {
    let (mut rig, document) = (Rig::new(Capacity { pages: 100, ..ROOMY }), text(0, 5000));
    let cancelled = rig.submit(rig.importing(&document, &[1], 5));
    rig.step();
    drop(cancelled);
    assert_eq!(rig.run_to_the_end().pages.idle, 2048 / PAGE_TOKENS);

    let again = rig.submit(rig.importing(&document, &[1], 5));
    assert_eq!(rig.run_to_the_end().computed_tokens, 5);
    assert_eq!(receive(&again).tokens, oracle(&[&document[..], &[1]].concat(), 5));
}

#[derive(Debug, Clone, Copy)]
enum Work {
    Plain,
    Constrained,
    Import,
    Export,
}

proptest! {
    #![proptest_config(ProptestConfig { failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn jobs_that_end_at_any_time_give_each_request_its_own_reply(
        clients in clients(),
        works in prop::collection::vec(prop::sample::select(&[Work::Plain, Work::Constrained, Work::Import, Work::Export]), 12),
        (pages, sequences, chunk, steps) in (5..16usize, 1..20usize, 1..200usize, 1..9usize),
        (seed, chance_to_end) in (any::<u64>(), 0.05..1f32),
        drafter in prop::option::of(Just(DRAFTER)),
        groups in prop_oneof![windows::groups(), hybrids::groups()],
    ) {
        let mut rig = Rig::with_groups(&groups, Capacity { pages, sequences, chunk, mixed_chunk: chunk, steps, drafter, ..ROOMY });
        let (mut rng, mut streams, mut exports) = (fastrand::Rng::with_seed(seed), HashMap::new(), HashMap::new());
        for now in 0..150 {
            for (index, (Client { prompt, max_tokens, n, scored, drafting, arrives, cancels_after }, work)) in clients.iter().zip(&works).enumerate() {
                if now == *arrives {
                    let (last, document) = prompt.split_last().unwrap();
                    let request = match work {
                        Work::Constrained => Request { prompt_logprobs: scored.then_some(1), ..constrained(prompt, *max_tokens, *drafting) },
                        Work::Import if !document.is_empty() => rig.importing(document, slice::from_ref(last), *max_tokens),
                        Work::Plain | Work::Import => Request { drafting: *drafting, ..request(prompt, *max_tokens) },
                        Work::Export => {
                            exports.insert(index, rig.export(prompt));
                            continue;
                        }
                    };
                    streams.insert(index, rig.submit_all(vec![request; *n]));
                }
                if cancels_after.is_some_and(|steps| now == arrives + steps) {
                    drop((streams.remove(&index), exports.remove(&index)));
                }
            }
            rig.step_choosing(|_, _| (), || rng.f32() < chance_to_end);
        }
        rig.run_to_the_end();

        for (index, streams) in streams {
            let oracle = if matches!(works[index], Work::Constrained) { constrained_oracle } else { oracle };
            let expected = oracle(&clients[index].prompt, clients[index].max_tokens);
            for events in streams {
                let received = receive(&events);
                prop_assert_eq!(&received.tokens, &expected);
                prop_assert!(received.end.unwrap().is_ok());
            }
        }
        for (index, (_, kv)) in exports {
            prop_assert_eq!(&tokens_in(&kv.try_recv().unwrap().unwrap()), &clients[index].prompt);
        }
    }
}
