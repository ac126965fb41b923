//! The scheduler against a fake executor.

mod drafter;
mod fairness;
mod fake;
mod fake_transfer;
mod hybrids;
mod jobs;
mod windows;

use std::mem::discriminant;
use std::sync::{Arc, LazyLock, Mutex, MutexGuard};

use fake::{DRAFTER, Fake, POISON, digest};
use fake_transfer::SharedFake;
use proptest::prelude::*;
use rekindle_cache::{GroupKind, GroupSpec, GroupStorage, Key, SlabLayout};
use rekindle_executor::{Block, Device, Drafted, Placement};
use rekindle_kernels::sampling::Fault;
use rekindle_kernels::{Format, PAGE_TOKENS};
use rekindle_models::Checkpoint;

use super::*;
use crate::model::Language;
use crate::{Drafting, Event, Finish, Logprobs, Model, Request, Result};

const ROOMY: Capacity = Capacity {
    pages: 64,
    sequences: 8,
    chunk: 100,
    mixed_chunk: 20,
    steps: 1,
    fixed_steps: true,
    free_rows: 8,
    drafter: None,
};

/// The fake's pages take so many cells of its memory for each token.
const fn group(kind: GroupKind, cells: usize) -> GroupSpec {
    GroupSpec { kind, page_bytes: cells * PAGE_TOKENS, optional: false }
}

const FULL: GroupSpec = group(GroupKind::Full, 2);

/// Has the capacity's pages, and just holds a sequence of as many in the model's `groups` and any drafter's.
fn layout(groups: &[GroupSpec], capacity: Capacity) -> SlabLayout {
    let drafter = capacity.drafter.map(|_| GroupSpec { optional: true, ..group(GroupKind::Full, 1) });
    let (kv, state) = groups.split_at(groups.partition_point(|group| group.kind.state_layers().is_none()));
    let groups = [kv, drafter.as_slice(), state].concat();
    let large = SlabLayout::within(1 << 20, &groups);
    SlabLayout::within(large.bytes_for(capacity.pages).max(capacity.pages * large.page_bytes()), &groups)
}

/// One with full attention alone, one with windows, and one with a state.
static MODELS: LazyLock<[Arc<Model>; 3]> = LazyLock::new(|| {
    [GroupKind::Full, GroupKind::Window(2), GroupKind::State { layers: 1 }].map(|kind| model(&[FULL, group(kind, 1)]))
});

fn model_with(kind: GroupKind) -> usize {
    MODELS.iter().position(|model| discriminant(&model.placement.layout.groups[1].kind) == discriminant(&kind)).unwrap()
}

fn model(groups: &[GroupSpec]) -> Arc<Model> {
    let checkpoint = Checkpoint::open("../../tests/fixtures/llama", None).unwrap();
    let placement = Placement {
        device: Device::Cpu,
        description: String::new(),
        format: Format::F32,
        kv: Default::default(),
        layout: layout(groups, ROOMY),
        capacity: ROOMY,
    };
    Arc::new(Model::new(&checkpoint, Language::load(&checkpoint).unwrap(), placement, None))
}

/// What the fake model says after `prompt`.
fn oracle(prompt: &[u32], count: usize) -> Vec<u32> {
    let mut tokens = prompt.to_vec();
    (0..count).for_each(|_| tokens.push(digest(&tokens)));
    tokens.split_off(prompt.len())
}

struct Rig {
    scheduler: Scheduler,
    model: Arc<Model>,
    step: Step,
    fake: Arc<SharedFake>,
    /// Those that have started and not ended.
    jobs: Vec<Job>,
}

type Events = flume::Receiver<Result<Event>>;

impl Rig {
    fn new(capacity: Capacity) -> Self {
        Self::with_groups(&[FULL], capacity)
    }

    fn with_groups(groups: &[GroupSpec], capacity: Capacity) -> Self {
        let layout = layout(groups, capacity);
        let storage = (0..layout.groups.len()).map(|group| Key::root(&group.to_string()));
        let cache = CacheManager::new(layout.clone(), storage.map(|root| GroupStorage { root, tiers: None }).collect());
        let fake = Arc::new(SharedFake(Mutex::new(Fake::new(capacity, layout))));
        Self {
            scheduler: Scheduler::new(capacity, cache, fake.clone(), &MODELS[0].spec, Verify::Exact),
            model: MODELS[groups.last().map_or(0, |last| model_with(last.kind))].clone(),
            step: Step::default(),
            fake,
            jobs: Vec::new(),
        }
    }

    fn fake(&self) -> MutexGuard<'_, Fake> {
        self.fake.0.lock().unwrap()
    }

    fn submit(&mut self, request: Request) -> Events {
        self.submit_all([request]).remove(0)
    }

    fn submit_all(&mut self, requests: impl IntoIterator<Item = Request>) -> Vec<Events> {
        let prepare = |request| {
            let (sender, events) = flume::unbounded();
            (Sequence::new(self.model.clone(), Key::root("test"), None, request, sender), events)
        };
        let (sequences, streams) = requests.into_iter().map(prepare).unzip();
        self.scheduler.add(sequences);
        streams
    }

    fn step(&mut self) {
        self.step_with(|_, _| ());
    }

    /// `inspect` may change the drafts of a single round.
    fn step_with(&mut self, inspect: impl FnOnce(&[Block], &mut [Vec<Drafted>])) {
        self.step_choosing(inspect, || true);
    }

    /// During the forward pass, `ends` is asked of each job that is under way, the oldest first.
    fn step_choosing(&mut self, inspect: impl FnOnce(&[Block], &mut [Vec<Drafted>]), mut ends: impl FnMut() -> bool) {
        let Self { scheduler, step, fake: shared, jobs, .. } = self;
        let mut fake = shared.0.lock().unwrap();
        scheduler.finish_copies();
        scheduler.admit();
        let (blocks, multi_step) = (scheduler.draft(), scheduler.plan_multi_step());
        fake.prepare_pages(scheduler.cache.take_ops());
        if let Some(decode) = multi_step {
            return scheduler.complete_multi_step(decode.steps, fake.multi_step_decode(&decode));
        }
        let mut drafts = Vec::from_iter(blocks.iter().map(|block| fake.draft(block)));
        inspect(&blocks, &mut drafts);
        scheduler.take_drafts(&blocks, &drafts);
        let admitted = scheduler.running.len();
        scheduler.schedule(step);
        fake.prepare_pages(scheduler.cache.take_ops());
        let starts_again = scheduler.running.len() < admitted;
        let has_work = !scheduler.is_idle() && !scheduler.is_paused();
        drop(fake);
        jobs.extend(scheduler.take_mask_jobs().into_iter().chain(scheduler.take_copy_jobs()));
        assert!(!step.is_empty() || !has_work || starts_again || !jobs.is_empty(), "a step must make progress");
        jobs.extract_if(.., |_| ends()).for_each(|job| (job.work)());
        scheduler.collect_masks(Instant::now());
        scheduler.apply_masks(step);
        scheduler.complete(shared.0.lock().unwrap().step(step).into_iter(), std::iter::empty());
    }

    /// Runs `request` alone, checks its reply, and returns how many tokens were cached.
    fn reuse(&mut self, request: Request) -> usize {
        let expected = oracle(&request.prompt, request.max_tokens.unwrap());
        let events = self.submit(request);
        self.run_to_the_end();
        let received = receive(&events);
        assert_eq!(received.tokens, expected);
        received.end.unwrap().unwrap().cached_tokens
    }

    fn run_to_the_end(&mut self) -> Stats {
        for _ in 0..100_000 {
            if self.scheduler.is_idle() {
                assert!(self.scheduler.cache.usage().held == 0, "pages have leaked");
                return self.scheduler.stats();
            }
            self.step();
        }
        panic!("the scheduler does not finish");
    }
}

fn request(prompt: &[u32], max_tokens: usize) -> Request {
    Request { max_tokens: Some(max_tokens), ignore_eos: true, drafting: Drafting::Off, ..Request::new(prompt.to_vec()) }
}

fn asking(document: &[u32], number: u32, length: usize) -> Request {
    request(&[document, &vec![200 + number; length]].concat(), 5)
}

fn text(seed: u32, length: usize) -> Vec<u32> {
    let mut rng = fastrand::Rng::with_seed(seed.into());
    (0..length).map(|_| rng.u32(..200)).collect()
}

#[derive(Default)]
struct Received {
    scores: Vec<Logprobs>,
    tokens: Vec<u32>,
    end: Option<Result<Finish>>,
}

fn receive(events: &Events) -> Received {
    let mut received = Received::default();
    for event in events.try_iter() {
        assert!(received.end.is_none(), "an event after the end");
        match event {
            Ok(Event::Prefill(_)) => {}
            Ok(Event::PromptLogprobs(scores)) => received.scores = scores,
            Ok(Event::Token(token)) => received.tokens.push(token.id),
            Ok(Event::Finished(finish)) => received.end = Some(Ok(finish)),
            Err(error) => received.end = Some(Err(error)),
        }
    }
    received
}

fn cached_tokens(events: &Events) -> usize {
    receive(events).end.unwrap().unwrap().cached_tokens
}

#[test]
fn requests_that_arrive_together_compute_their_common_prefix_once() {
    let mut rig = Rig::new(ROOMY);
    let document = text(0, 305);
    let streams: Vec<_> = (0..5).map(|i| rig.submit(request(&[&document[..], &[200 + i; 10]].concat(), 1))).collect();
    assert_eq!(rig.run_to_the_end().computed_tokens, 305 + 5 * 10);
    assert_eq!(streams.iter().map(cached_tokens).collect::<Vec<_>>(), [0, 305, 305, 305, 305]);
}

#[test]
fn a_short_common_prefix_is_not_waited_for() {
    let mut rig = Rig::new(ROOMY);
    let _streams: Vec<_> = (0..5).map(|i| rig.submit(request(&[1, 2, 3, 200 + i, 5], 1))).collect();
    assert_eq!(rig.run_to_the_end().steps, 1);
}

#[test]
fn salts_share_nothing() {
    let mut rig = Rig::new(ROOMY);
    let reused = [Some("a"), Some("b"), None, Some("a")].map(|salt| {
        let events = rig.submit(Request { cache_salt: salt.map(String::from), ..request(&text(0, 150), 1) });
        rig.run_to_the_end();
        cached_tokens(&events)
    });
    assert_eq!(reused, [0, 0, 0, 149]);
}

#[test]
fn a_long_prompt_stalls_neither_a_stream_nor_a_short_prompt() {
    let mut rig = Rig::new(ROOMY);
    let stream = rig.submit(request(&text(0, 10), 500));
    rig.step();
    let long = rig.submit(request(&text(1, 1000), 1));
    let short = rig.submit(request(&text(2, 30), 1));
    for _ in 0..3 {
        rig.step();
        assert_eq!(rig.step.batch.tokens.len(), 1 + ROOMY.mixed_chunk);
    }
    assert_eq!(receive(&stream).tokens.len(), 4);
    assert!(receive(&short).end.is_some() && receive(&long).end.is_none());
}

#[test]
fn when_pages_run_out_the_newest_gives_way_and_all_finish_unchanged() {
    let mut rig = Rig::new(Capacity { pages: 5, ..ROOMY });
    let streams = [0, 1, 2].map(|seed| rig.submit(request(&text(seed, 50), 200)));
    assert!(rig.run_to_the_end().preemptions >= 2);
    for (seed, events) in (0..).zip(&streams) {
        assert_eq!(receive(events).tokens, oracle(&text(seed, 50), 200));
    }
}

#[test]
fn a_cancelled_prefill_frees_its_pages_at_once_and_stays_cached() {
    let mut rig = Rig::new(ROOMY);
    let cancelled = rig.submit(request(&text(0, 500), 5));
    rig.step();
    rig.step();
    drop(cancelled);
    rig.scheduler.retire();
    assert!(rig.scheduler.is_idle() && rig.scheduler.stats().pages.held == 0);

    let again = rig.submit(request(&text(0, 500), 5));
    rig.run_to_the_end();
    assert_eq!(cached_tokens(&again), 2 * ROOMY.chunk);
}

#[test]
fn a_fault_fails_its_request_and_no_neighbour() {
    let mut rig = Rig::new(ROOMY);
    let prompt = text(0, 90);
    let failing = rig.submit(request(&[&prompt[..], &[POISON, 1]].concat(), 20));
    let neighbour = rig.submit(request(&prompt, 20));
    rig.run_to_the_end();
    assert!(matches!(receive(&failing).end, Some(Err(Error::Fault(Fault::NotFinite)))));
    assert_eq!(receive(&neighbour).tokens, oracle(&prompt, 20));
}

const MULTI_STEP: Capacity = Capacity { steps: 8, sequences: 40, drafter: Some(DRAFTER), ..ROOMY };

#[test]
fn a_drafters_rounds_are_queued_beside_replies_that_have_none_and_count_as_single_ones_do() {
    let [single, multi] = [Capacity { steps: 1, ..MULTI_STEP }, MULTI_STEP].map(|capacity| {
        let mut rig = Rig::new(capacity);
        let streams = [(0, Drafting::AllModel), (1, Drafting::Off), (2, Drafting::AllModel)]
            .map(|(seed, drafting)| rig.submit(Request { drafting, ..request(&text(seed, 20), 400) }));
        let stats = rig.run_to_the_end();
        (0..).zip(&streams).for_each(|(seed, events)| assert_eq!(receive(events).tokens, oracle(&text(seed, 20), 400)));
        stats
    });
    assert!(single.later_steps == 0 && multi.later_steps > multi.steps * 3 / 4, "{multi:?}");
    assert_eq!([multi.generated_tokens, multi.computed_tokens], [single.generated_tokens, single.computed_tokens]);
    // Only the last few drafts of a reply are cut shorter in a multi-step decode.
    assert!(multi.drafts.accepted_tokens().abs_diff(single.drafts.accepted_tokens()) < 8, "{multi:?} {single:?}");
    assert!(multi.drafts.from_model.abs_diff(single.drafts.from_model) < 8 && multi.drafts.accepted[4] > 0);
}

#[test]
fn a_multi_step_decode_gives_way_to_a_suffix_draft_that_promises_more_than_the_drafter() {
    let mut rig = Rig::new(MULTI_STEP);
    let [first, again] = [(); 2].map(|()| {
        let _events = rig.submit(Request { drafting: Drafting::Adaptive, ..request(&text(0, 20), 300) });
        rig.run_to_the_end()
    });
    assert!(first.later_steps > 20 && first.drafts.from_model > first.later_steps, "{first:?}");
    assert!(again.later_steps == first.later_steps && again.steps - first.steps < first.steps / 3, "{again:?}");
}

#[derive(Debug, Clone)]
struct Client {
    prompt: Vec<u32>,
    max_tokens: usize,
    n: usize,
    scored: bool,
    drafting: Drafting,
    arrives: usize,
    cancels_after: Option<usize>,
}

fn clients() -> impl Strategy<Value = Vec<Client>> {
    let prompt = (0..2u32, 0..130usize, 2..6u32, 1..30usize)
        .prop_map(|(a, shared, b, own)| [text(a, shared), text(b, own)].concat());
    let drafting = prop::sample::select(&[Drafting::Off, Drafting::Adaptive, Drafting::AllSuffix, Drafting::AllModel]);
    let client = (
        prompt,
        0..90usize,
        prop::sample::select(&[1, 1, 1, 2, 5]),
        prop::bool::weighted(0.2),
        0..40usize,
        prop::option::weighted(0.3, 0..30usize),
        drafting,
    )
        .prop_map(|(prompt, max_tokens, n, scored, arrives, cancels_after, drafting)| Client {
            drafting,
            prompt,
            max_tokens,
            n,
            scored,
            arrives,
            cancels_after,
        });
    prop::collection::vec(client, 1..12)
}

proptest! {
    #![proptest_config(ProptestConfig { failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn any_traffic_gives_each_request_its_own_reply(
        clients in clients(),
        (pages, sequences, chunk, mixed_chunk, steps) in (4..16usize, 1..20usize, 1..200usize, 1..200usize, 1..9usize),
        drafter in prop::option::of(Just(DRAFTER)),
        groups in prop_oneof![windows::groups(), hybrids::groups()],
    ) {
        let mut rig = Rig::with_groups(&groups, Capacity { pages, sequences, chunk, mixed_chunk: mixed_chunk.min(chunk), steps, drafter, ..ROOMY });
        let mut streams: Vec<Vec<Events>> = vec![Vec::new(); clients.len()];
        for now in 0..70 {
            for (client, stream) in clients.iter().zip(&mut streams) {
                if now == client.arrives {
                    let (prompt_logprobs, drafting) = (client.scored.then_some(1), client.drafting);
                    *stream = rig.submit_all(vec![Request { prompt_logprobs, drafting, ..request(&client.prompt, client.max_tokens) }; client.n]);
                }
                if client.cancels_after.is_some_and(|steps| now == client.arrives + steps) {
                    stream.clear();
                }
            }
            rig.step();
        }
        rig.run_to_the_end();

        let replies = clients.iter().zip(&streams).flat_map(|(client, streams)| std::iter::repeat(client).zip(streams));
        for (Client { prompt, max_tokens, scored, .. }, events) in replies {
            let received = receive(events);
            prop_assert_eq!(received.tokens, oracle(prompt, *max_tokens));
            prop_assert_eq!(received.end.unwrap().unwrap().completion_tokens, *max_tokens);
            let score = |slot: usize| Logprobs { chosen: digest(&prompt[..slot]) as f32, top: vec![(prompt[slot], 0.0)], rank: None };
            prop_assert_eq!(received.scores, (1..prompt.len()).filter(|_| *scored).map(score).collect::<Vec<_>>());
        }
    }
}
