//! Takes prompts through the tiers. Each is read cold once, which both fills the tiers and gives the reply to expect.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context, Result};

use super::local::Site;
use super::plan::{Mode, Plan};
use super::probe::{Probe, Prompt, Sample};
use crate::method::{Ratio, Schedule, Side};

/// Enough to pass through every kind of step and copy.
const WARM_UP_TOKENS: usize = 130;

/// Everything measured at one length.
pub(super) struct Trials {
    pub length: usize,
    prompts: Vec<Prompt>,
    /// One for each prompt.
    pub samples: BTreeMap<Mode, Vec<Sample>>,
    /// The time of a whole cold request that writes the tiers, over that of one that does not.
    pub write_cost: Option<Ratio>,
}

/// The servers that are up while prompts are read for the first time.
pub(super) struct Readers<'a> {
    pub plan: &'a Plan,
    /// The one whose tiers are filled.
    pub keeper: &'a Probe,
    /// Returns when the keeper's writes are done, as far as can be known.
    pub settle: &'a dyn Fn() -> Result<()>,
    /// The lower tier that serves when the keeper's device tier is emptied, if it is to be measured there.
    pub next_tier: Option<Mode>,
    pub without_tiers: Option<&'a Probe>,
}

impl Readers<'_> {
    pub fn read(&self) -> Result<Vec<Trials>> {
        let lengths = self.plan.lengths_within(self.keeper.client.model.max_model_len.unwrap_or(usize::MAX))?;
        let vocabulary = self.keeper.vocabulary()?;
        let warm_up = Prompt::drawn_from(&vocabulary, WARM_UP_TOKENS.min(lengths[0]));
        self.keep(&warm_up)?;
        self.without_tiers.map(|probe| from_empty_device(probe, &warm_up, Mode::ColdNoTiers)).transpose()?;

        let trials = |length| {
            let prompts = (0..self.plan.prompts_per_length()).map(|_| Prompt::drawn_from(&vocabulary, length));
            self.trials(length, prompts.collect()).with_context(|| format!("{length} tokens"))
        };
        lengths.into_iter().map(trials).collect()
    }

    /// Each prompt makes one block, in which both servers read it.
    fn trials(&self, length: usize, prompts: Vec<Prompt>) -> Result<Trials> {
        let (mut kept, mut unkept) = (Vec::new(), Vec::new());
        let mut sides = vec![side("cold", &prompts, &mut kept, |prompt| self.keep(prompt))];
        if let Some(probe) = self.without_tiers {
            let read =
                |prompt: &Prompt| Ok(vec![(Mode::ColdNoTiers, from_empty_device(probe, prompt, Mode::ColdNoTiers)?)]);
            sides.push(side("with no tiers", &prompts, &mut unkept, read));
        }
        let schedule = Schedule { blocks: prompts.len(), repetitions: 1, time_limit: Duration::MAX };
        let cold = schedule.run(&format!("{length} tokens"), sides)?;
        let write_cost = cold.get(1).map(|without_tiers| cold[0].over(without_tiers));

        let mut trials = Trials { length, prompts, samples: BTreeMap::new(), write_cost };
        kept.into_iter().chain(unkept).for_each(|(mode, sample)| trials.record(mode, sample));
        Ok(trials)
    }

    /// The cold sample comes first.
    fn keep(&self, prompt: &Prompt) -> Result<Vec<(Mode, Sample)>> {
        let mut samples = vec![(Mode::Cold, from_empty_device(self.keeper, prompt, Mode::Cold)?)];
        (self.settle)()?;
        if let Some(tier) = self.next_tier {
            samples.push((tier, from_empty_device(self.keeper, prompt, tier)?));
        }
        if self.plan.has(Mode::Device) {
            samples.push((Mode::Device, self.keeper.sample(prompt, Mode::Device)?));
        }
        (self.settle)()?;
        Ok(samples)
    }
}

/// A side that reads the next prompt in each block, and whose time is that of its first sample.
fn side<'a>(
    name: &'a str,
    prompts: &'a [Prompt],
    samples: &'a mut Vec<(Mode, Sample)>,
    read: impl Fn(&Prompt) -> Result<Vec<(Mode, Sample)>> + 'a,
) -> Side<'a> {
    let mut prompts = prompts.iter();
    let run = move || {
        let taken = read(prompts.next().expect("there is a prompt for each block"))?;
        let time = Duration::from_secs_f64(taken[0].1.e2e_s);
        samples.extend(taken);
        Ok(time)
    };
    (name, Box::new(run))
}

fn from_empty_device(probe: &Probe, prompt: &Prompt, mode: Mode) -> Result<Sample> {
    probe.reset()?;
    probe.sample(prompt, mode)
}

impl Trials {
    /// Sends every prompt again, each to a newly started server that should find it in `tier`.
    pub fn restore(&mut self, site: &Site, tier: Mode) -> Result<()> {
        for index in 0..self.prompts.len() {
            let sample = site.after_restart(tier, &self.prompts[index])?;
            eprintln!("{} tokens from {}: {:.1} ms", self.length, sample.tier_observed, 1e3 * sample.ttft_s);
            self.record(tier, sample);
        }
        Ok(())
    }

    /// Takes a mode's samples in the order of the prompts, each after the cold one of its prompt.
    fn record(&mut self, mode: Mode, mut sample: Sample) {
        let prompt = self.samples.get(&mode).map_or(0, Vec::len);
        if mode != Mode::Cold {
            sample.difference = self.samples[&Mode::Cold][prompt].output.difference(&sample.output);
        }
        self.samples.entry(mode).or_default().push(sample);
    }
}
