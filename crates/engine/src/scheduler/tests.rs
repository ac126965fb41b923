//! The scheduler against a fake executor whose picks are a hash of everything that it reads through the page table.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::{Arc, LazyLock};

use proptest::prelude::*;
use rekindle_cache::Key;
use rekindle_executor::{Device, Placement};
use rekindle_kernels::sampling::{Fault, Picked, SampleBatch};
use rekindle_kernels::{Batch, Format, PAGE_TOKENS};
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
/// Makes the fake model's logits NaN from its position on.
const POISON: u32 = 255;

static MODEL: LazyLock<Arc<Model>> = LazyLock::new(|| {
    let checkpoint = Checkpoint::open("../../tests/fixtures/llama", None).unwrap();
    let placement = Placement {
        device: Device::Cpu,
        description: String::new(),
        format: Format::F32,
        page_bytes: 0,
        capacity: ROOMY,
    };
    Arc::new(Model::new(&checkpoint, Language::load(&checkpoint).unwrap(), placement, None))
});

fn digest(tokens: &[u32]) -> u32 {
    let mut hasher = DefaultHasher::new();
    tokens.hash(&mut hasher);
    // Mostly it goes round in a loop, so that drafts are often right.
    let looped = tokens.last().map_or(0, |last| (last + 1) % 7);
    if hasher.finish() % 1000 < 700 { looped } else { (hasher.finish() % 200) as u32 }
}

/// What the fake model says after `prompt`.
fn oracle(prompt: &[u32], count: usize) -> Vec<u32> {
    let mut tokens = prompt.to_vec();
    (0..count).for_each(|_| tokens.push(digest(&tokens)));
    tokens.split_off(prompt.len())
}

struct Rig {
    scheduler: Scheduler,
    step: Step,
    memory: Vec<u32>,
}

type Events = flume::Receiver<Result<Event>>;

impl Rig {
    fn new(capacity: Capacity) -> Self {
        Self {
            scheduler: Scheduler::new(capacity, PageGroup::new(capacity.pages, None), None, Verify::Exact),
            step: Step::default(),
            memory: vec![POISON; capacity.pages * PAGE_TOKENS],
        }
    }

    fn submit(&mut self, request: Request) -> Events {
        let (sender, events) = flume::unbounded();
        self.scheduler.add(Sequence::new(MODEL.clone(), Key::root("test"), request, sender));
        events
    }

    fn step(&mut self) {
        let mut copies = Copies::default();
        self.scheduler.admit(&mut copies);
        for copy in copies.target {
            let from = copy.from as usize * PAGE_TOKENS;
            self.memory.copy_within(from..from + copy.tokens, copy.to as usize * PAGE_TOKENS);
        }
        self.scheduler.draft();
        self.scheduler.schedule(&mut self.step);
        let Step { batch, sampling, later, .. } = &self.step;
        let capacity = self.scheduler.capacity;
        assert_eq!(batch.tokens.is_empty(), self.scheduler.is_idle(), "a step must make progress");
        assert!(batch.spans.len().max(batch.outputs.len()) <= capacity.sequences);
        assert!(batch.tokens.len() <= capacity.chunk + capacity.sequences);
        assert_eq!(batch.outputs.len(), sampling.rows.len());

        let mut steps = vec![compute(&mut self.memory, batch, sampling)];
        for batch in later {
            let tokens = steps.last().unwrap().iter().map(|pick| pick.as_ref().map_or(0, |picked| picked.token));
            steps.push(compute(&mut self.memory, &Batch { tokens: tokens.collect(), ..batch.clone() }, sampling));
        }
        let picks = (0..sampling.rows.len()).flat_map(|row| steps.iter().map(move |picks| picks[row].clone()));
        self.scheduler.complete(picks, std::iter::empty());
    }

    fn run_to_the_end(&mut self) -> Stats {
        for _ in 0..100_000 {
            if self.scheduler.is_idle() {
                assert_eq!(self.scheduler.stats().pages.held, 0, "pages have leaked");
                return self.scheduler.stats();
            }
            self.step();
        }
        panic!("the scheduler does not finish");
    }
}

fn compute(memory: &mut [u32], batch: &Batch, sampling: &SampleBatch) -> Vec<Pick> {
    let address = |span, slot: usize| batch.table(span)[slot / PAGE_TOKENS] as usize * PAGE_TOKENS + slot % PAGE_TOKENS;
    let rows: Vec<_> = batch.spans.iter().flat_map(|span| span.slots().map(move |slot| (span, slot))).collect();
    for (&(span, slot), &token) in rows.iter().zip(&batch.tokens) {
        memory[address(span, slot)] = token;
    }
    let picks = batch.outputs.iter().zip(&sampling.rows).map(|(&output, row)| {
        let (span, last) = rows[output];
        let seen: Vec<u32> = (0..=last).map(|slot| memory[address(span, slot)]).collect();
        let token = row.forced.unwrap_or(digest(&seen));
        let logprobs = row.logprobs.map(|_| Logprobs { chosen: digest(&seen) as f32, top: vec![(token, 0.0)] });
        if seen.contains(&POISON) { Err(Fault::NotFinite) } else { Ok(Picked { token, logprobs }) }
    });
    picks.collect()
}

fn request(prompt: &[u32], max_tokens: usize) -> Request {
    Request { max_tokens: Some(max_tokens), ignore_eos: true, drafting: Drafting::Off, ..Request::new(prompt.to_vec()) }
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
            Ok(Event::Reading(_)) => {}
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

#[derive(Debug, Clone)]
struct Client {
    prompt: Vec<u32>,
    max_tokens: usize,
    scored: bool,
    drafting: Drafting,
    arrives: usize,
    cancels_after: Option<usize>,
}

fn clients() -> impl Strategy<Value = Vec<Client>> {
    let prompt = (0..2u32, 0..130usize, 2..6u32, 1..30usize)
        .prop_map(|(a, shared, b, own)| [text(a, shared), text(b, own)].concat());
    let drafting = prop::sample::select(&[Drafting::Off, Drafting::Adaptive, Drafting::AllSuffix]);
    let client =
        (prompt, 0..90usize, prop::bool::weighted(0.2), 0..40usize, prop::option::weighted(0.3, 0..30usize), drafting)
            .prop_map(|(prompt, max_tokens, scored, arrives, cancels_after, drafting)| Client {
                drafting,
                prompt,
                max_tokens,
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
    ) {
        let mut rig = Rig::new(Capacity { pages, sequences, chunk, mixed_chunk: mixed_chunk.min(chunk), steps, ..ROOMY });
        let mut streams: Vec<Option<Events>> = vec![None; clients.len()];
        for now in 0..70 {
            for (client, stream) in clients.iter().zip(&mut streams) {
                if now == client.arrives {
                    let (prompt_logprobs, drafting) = (client.scored.then_some(1), client.drafting);
                    *stream = Some(rig.submit(Request { prompt_logprobs, drafting, ..request(&client.prompt, client.max_tokens) }));
                }
                if client.cancels_after.is_some_and(|steps| now == client.arrives + steps) {
                    *stream = None;
                }
            }
            rig.step();
        }
        rig.run_to_the_end();

        for (Client { prompt, max_tokens, scored, .. }, events) in clients.iter().zip(&streams) {
            let Some(events) = events else { continue };
            let received = receive(events);
            prop_assert_eq!(received.tokens, oracle(prompt, *max_tokens));
            prop_assert_eq!(received.end.unwrap().unwrap().completion_tokens, *max_tokens);
            let score = |slot: usize| Logprobs { chosen: digest(&prompt[..slot]) as f32, top: vec![(prompt[slot], 0.0)] };
            prop_assert_eq!(received.scores, (1..prompt.len()).filter(|_| *scored).map(score).collect::<Vec<_>>());
        }
    }
}
