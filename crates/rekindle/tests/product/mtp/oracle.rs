//! The engine's own drafts against llama.cpp's. See `scripts/make_mtp_fixtures.py`.

use std::fs;
use std::num::NonZeroUsize;
use std::sync::{Arc, Mutex};

use rekindle_engine::{Device, Drafting, Engine, Options, Request, TierOptions};
use rekindle_executor::{
    Block, DraftMethod, DraftVocabulary, Drafted, Executor, MultiStepDecode, PageOp, Placement, PreparedPrefix, Step,
};
use rekindle_kernels::multi_step::AcceptedToken;
use rekindle_kernels::sampling::SampleResult;
use rekindle_kernels::{Ceilings, Format, Result};
use rekindle_models::Checkpoint;
use serde_json::{Value, from_value};

use super::checkpoints::{MODEL, trained, with_steps};
use crate::support::{fixture, request};

/// A greedy reply, and llama.cpp's draft after each of its tokens.
struct Oracle {
    prompt: Vec<u32>,
    reply: Vec<u32>,
    drafts: Vec<Vec<u32>>,
    /// How many tokens each draft has before its first near tie.
    clear: Vec<usize>,
}

/// What has become of one draft.
struct Round {
    anchor_slot: usize,
    vocabulary: DraftVocabulary,
    outcome: Outcome,
}

enum Outcome {
    Drafted(Vec<u32>),
    /// The drafts of a multi-step decode stay on the device.
    Accepted {
        count: usize,
        verified: usize,
    },
}

/// An executor that notes its drafts.
struct Watched {
    inner: Box<dyn Executor>,
    rounds: Arc<Mutex<Vec<Round>>>,
    /// It leaves out the last page when it copies a state, which is the head's.
    is_forgetful: bool,
}

impl Executor for Watched {
    fn draft(&mut self, blocks: &[Block]) -> Result<Vec<Vec<Drafted>>> {
        let drafts = self.inner.draft(blocks)?;
        for (&Block { anchor_slot, vocabulary, .. }, draft) in blocks.iter().zip(&drafts) {
            let outcome = Outcome::Drafted(draft.iter().map(|drafted| drafted.drawn.token).collect());
            self.rounds.lock().unwrap().push(Round { anchor_slot, vocabulary, outcome });
        }
        Ok(drafts)
    }

    fn multi_step_decode(&mut self, decode: &MultiStepDecode) -> Result<Vec<Vec<AcceptedToken>>> {
        let accepted = self.inner.multi_step_decode(decode)?;
        for (scheduled, tokens) in decode.sequences.iter().zip(&accepted) {
            let mut anchor_slot = scheduled.slots[0].anchor_slot;
            for step in tokens.chunk_by(|_, next| next.row > 0) {
                let outcome = Outcome::Accepted { count: step.len() - 1, verified: scheduled.sequence.rows - 1 };
                self.rounds.lock().unwrap().push(Round { anchor_slot, vocabulary: decode.draft_vocabulary, outcome });
                anchor_slot += step.len();
            }
        }
        Ok(accepted)
    }

    fn placement(&self) -> &Placement {
        self.inner.placement()
    }

    fn prepare_pages(&mut self, ops: &[PageOp]) -> Result<()> {
        let state = self.placement().layout.state_group();
        let last = ops.iter().rposition(|op| matches!(op, PageOp::Copy { group, .. } if Some(*group) == state));
        let lost = last.filter(|_| self.is_forgetful);
        ops.chunks(1)
            .enumerate()
            .filter(|&(index, _)| Some(index) != lost)
            .try_for_each(|(_, op)| self.inner.prepare_pages(op))
    }

    fn forward(&mut self, step: &Step) -> Result<()> {
        self.inner.forward(step)
    }

    fn wait(&mut self) -> Result<()> {
        self.inner.wait()
    }

    fn sample(&mut self, step: &Step, samples: &mut Vec<SampleResult>) -> Result<()> {
        self.inner.sample(step, samples)
    }

    fn take_key_weights(&mut self) -> Vec<Vec<u64>> {
        self.inner.take_key_weights()
    }

    fn add_packed(&mut self, prefix: PreparedPrefix) -> Result<u32> {
        self.inner.add_packed(prefix)
    }

    fn remove_packed(&mut self, id: u32) -> Result<()> {
        self.inner.remove_packed(id)
    }

    fn measure_ceilings(&mut self) -> Result<Ceilings> {
        self.inner.measure_ceilings()
    }

    fn experts_read(&mut self) -> Result<u64> {
        self.inner.experts_read()
    }
}

/// An engine in f32, whose every draft is compared with the oracle's.
struct Rig<'a> {
    engine: Engine,
    rounds: Arc<Mutex<Vec<Round>>>,
    oracle: &'a Oracle,
    /// The drafted tokens that have been compared: on the host, by their acceptance, and in drafts of common tokens.
    compared: [usize; 3],
}

impl<'a> Rig<'a> {
    fn new(model: &str, oracle: &'a Oracle, options: Options) -> Self {
        Self::with_fault(model, oracle, options, false)
    }

    fn with_fault(model: &str, oracle: &'a Oracle, options: Options, is_forgetful: bool) -> Self {
        let (checkpoint, options) =
            (Checkpoint::open(model, None).unwrap(), Options { format: Some(Format::F32), ..options });
        let (mut loaded, rounds) = (rekindle_executor::load(&checkpoint, &options).unwrap(), Arc::default());
        loaded.executor = Box::new(Watched { inner: loaded.executor, rounds: Arc::clone(&rounds), is_forgetful });
        Self { engine: Engine::with_executor(&checkpoint, loaded, &options).unwrap(), rounds, oracle, compared: [0; 3] }
    }

    /// Asks together for these parts of the reply, each after all that comes before it. Returns their cached tokens.
    fn ask(&mut self, parts: &[[usize; 2]]) -> Vec<usize> {
        let Oracle { prompt, reply, .. } = self.oracle;
        let part = |&[start, end]: &[usize; 2]| Request {
            drafting: Drafting::AllModel,
            ..request([prompt, &reply[..start]].concat(), end - start, 0)
        };
        let mut cached = Vec::new();
        for (stream, &[start, end]) in
            self.engine.submit_all(parts.iter().map(part).collect()).unwrap().into_iter().zip(parts)
        {
            let completion = stream.wait().unwrap();
            assert_eq!(Vec::from_iter(completion.tokens.iter().map(|token| token.id)), reply[start..end]);
            cached.push(completion.finish.cached_tokens);
        }
        let rounds = std::mem::take(&mut *self.rounds.lock().unwrap());
        assert!(!rounds.is_empty(), "nothing was drafted for {parts:?}");
        rounds.iter().for_each(|round| self.compare(round));
        cached
    }

    fn compare(&mut self, Round { anchor_slot, vocabulary, outcome }: &Round) {
        let Oracle { prompt, reply, drafts, clear } = self.oracle;
        let method = self.engine.model().placement.capacity.drafter.unwrap().method;
        let DraftMethod::PassPerToken { rare_tokens: [first, end] } = method else { panic!("{method:?}") };
        let (anchor, is_common) = (anchor_slot - prompt.len(), *vocabulary == DraftVocabulary::Common);
        let can_be_drafted = |token: &u32| !is_common || !(first..end).contains(token);
        let expected = Vec::from_iter(drafts[anchor][..clear[anchor]].iter().copied().take_while(can_be_drafted));
        let compared = match outcome {
            Outcome::Drafted(draft) => {
                let count = draft.len().min(expected.len());
                assert_eq!(draft[..count], expected[..count], "after token {anchor} of the reply");
                assert!(!draft.is_empty() && draft.iter().all(can_be_drafted));
                self.compared[0] += count;
                count
            }
            &Outcome::Accepted { count, verified } => {
                let known = expected.len().min(verified);
                let right = expected[..known].iter().zip(&reply[anchor + 1..]).take_while(|(a, b)| a == b).count();
                assert_eq!(count.min(known), right, "after token {anchor} of the reply");
                self.compared[1] += right;
                right
            }
        };
        self.compared[2] += if is_common { compared } else { 0 };
    }
}

fn oracle(name: &str) -> Oracle {
    let mut stored: Value = serde_json::from_slice(&fs::read(fixture(&format!("mtp/{name}.json"))).unwrap()).unwrap();
    let [prompt, reply] = ["prompt", "reply"].map(|field| from_value(stored[field].take()).unwrap());
    let (drafts, clear) = (from_value(stored["drafts"].take()).unwrap(), from_value(stored["clear"].take()).unwrap());
    Oracle { prompt, reply, drafts, clear }
}

fn assert_drafts_are_the_oracles(device: Device) {
    // These heads are always wrong, so every token of the reply is an anchor after a rejected draft.
    for name in ["qwen3_5", "qwen3_5_moe"] {
        for model in [format!("families/{name}"), format!("gguf/families/{name}.gguf")] {
            let oracle = oracle(name);
            let mut rig = Rig::new(&fixture(&model), &oracle, with_steps(1, device));
            rig.ask(&[[0, 40]]);
            assert_eq!(rig.ask(&[[40, 100]]), [oracle.prompt.len() + 39]);
            assert!(rig.compared[0] > 300, "{model}: {:?}", rig.compared);
        }
    }

    let ((_folder, model), oracle) = (trained(), oracle("trained"));
    for (steps, chunk) in [(1, 1), (1, 7), (8, 13), (8, 512)] {
        let disk = tempfile::tempdir().unwrap();
        let tiers = TierOptions { directory: Some(disk.path().into()), always_load: true, ..TierOptions::default() };
        let options = Options { chunk: NonZeroUsize::new(chunk), tiers, ..with_steps(steps, device) };
        let mut rig = Rig::new(&model, &oracle, options.clone());
        assert_eq!(rig.ask(&[[0, 40]]), [0]);
        assert_eq!(rig.ask(&[[40, 100]]), [oracle.prompt.len() + 39]);
        let cached = rig.ask(&[[0, 100], [1, 37], [2, 18], [5, 9], [13, 60], [14, 61], [41, 100]]);
        // By then the reply has long had no rare token.
        rig.ask(&[[92, 100]]);
        assert!(cached.iter().all(|&tokens| tokens > 0), "{cached:?}");
        println!("{steps} steps, chunks of {chunk}: {:?} drafted tokens compared", rig.compared);
        assert!(rig.compared[usize::from(steps > 1)] > 100 && rig.compared[2] > 0);
        drop(rig);

        let mut restarted = Rig::new(&model, &oracle, options);
        assert!(restarted.ask(&[[40, 70]])[0] >= oracle.prompt.len() - 1);
    }
}

#[test]
fn the_engines_drafts_are_those_of_llama_cpp() {
    assert_drafts_are_the_oracles(Device::Cpu);
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn the_engines_drafts_are_those_of_llama_cpp_on_the_gpu() {
    assert_drafts_are_the_oracles(Device::Cuda(0));
}

#[test]
#[should_panic(expected = "of the reply")]
fn one_hidden_state_that_the_cache_has_lost_fails_that_comparison() {
    let oracle = oracle("qwen3_5");
    let mut rig = Rig::with_fault(&fixture(MODEL), &oracle, with_steps(1, Device::Cpu), true);
    rig.ask(&[[0, 40]]);
    rig.ask(&[[40, 100]]);
}
