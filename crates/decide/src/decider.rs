//! The model that answers, of either kind.

use rekindle_engine::Engine;
use rekindle_models::{EncoderFamily, Tokenizer};

use crate::calibration::YES_NO_BUCKET;
use crate::job::{Asked, Model, Running};
use crate::{Calibration, EncoderEngine, Job, Pending, Prepared, Questions, Result};

/// A loaded model and its temperatures. Clones share the model.
#[derive(Clone)]
pub struct Decider {
    model: Model,
    calibration: Calibration,
}

impl From<Engine> for Decider {
    fn from(engine: Engine) -> Self {
        Self { model: Model::Chat(engine), calibration: Calibration::default() }
    }
}

impl From<EncoderEngine> for Decider {
    fn from(encoder: EncoderEngine) -> Self {
        let calibration = match &encoder.model().family {
            EncoderFamily::Decision => Calibration::default(),
            EncoderFamily::Laya(settings) => Calibration::of_laya(settings),
        };
        Self { model: Model::Encoder(encoder), calibration }
    }
}

impl Decider {
    /// Uses these temperatures in place of the model's own.
    #[must_use]
    pub fn calibrated(mut self, calibration: Calibration) -> Self {
        if self.engine().is_some() && calibration.has_outdated_yes_no() {
            tracing::warn!(
                "the calibration's {YES_NO_BUCKET} temperature was fitted to an earlier yes/no prompt, and does not \
                 suit this one; run `rekindle calibrate` again"
            );
        }
        if let Some(other) = calibration.model.filter(|model| model != self.name()) {
            tracing::warn!("the calibration was fitted for {other}, and may not suit {}", self.name());
        }
        self.calibration.temperatures.extend(calibration.temperatures);
        self
    }

    /// The engine of a chat model.
    pub fn engine(&self) -> Option<&Engine> {
        match &self.model {
            Model::Chat(engine) => Some(engine),
            Model::Encoder(_) => None,
        }
    }

    pub fn encoder(&self) -> Option<&EncoderEngine> {
        match &self.model {
            Model::Chat(_) => None,
            Model::Encoder(encoder) => Some(encoder),
        }
    }

    pub fn name(&self) -> &str {
        match &self.model {
            Model::Chat(engine) => &engine.model().name,
            Model::Encoder(encoder) => &encoder.model().name,
        }
    }

    /// The hardware and its kernels, for people.
    pub fn runs_on(&self) -> &str {
        match &self.model {
            Model::Chat(engine) => &engine.model().placement.description,
            Model::Encoder(encoder) => &encoder.placement().description,
        }
    }

    pub fn tokenizer(&self) -> &Tokenizer {
        match &self.model {
            Model::Chat(engine) => &engine.model().tokenizer,
            Model::Encoder(encoder) => &encoder.model().tokenizer,
        }
    }

    /// The most tokens that a state and one question may have together.
    pub fn context_length(&self) -> usize {
        match &self.model {
            Model::Chat(engine) => engine.model().context_length(),
            Model::Encoder(encoder) => encoder.model().config.row_length,
        }
    }

    /// False once the device has failed.
    pub fn is_running(&self) -> bool {
        match &self.model {
            Model::Chat(engine) => engine.is_running(),
            Model::Encoder(encoder) => encoder.is_running(),
        }
    }

    /// With `rotations`, each question is asked in several orders of its candidates, and the logits are averaged.
    pub fn prepare(&self, questions: Questions, rotations: bool) -> Result<Prepared> {
        Prepared::new(&self.model, &self.calibration, questions, rotations)
    }

    /// Starts jobs that arrive together, from questions that this decider prepared.
    pub fn start(&self, jobs: Vec<Job>) -> Result<Vec<Pending>> {
        let mut tasks = Vec::new();
        let start = |job: Job| {
            let (input_tokens, prepared) = (job.input_tokens(), job.prepared);
            let running = match job.asked {
                Asked::Chat(job) => Running::Chat(Box::new(job.start()?)),
                Asked::Encoder(rows) => Running::Encoder(rows.enlist(&mut tasks)),
            };
            Ok(Pending { prepared, running, input_tokens })
        };
        let pending = jobs.into_iter().map(start).collect::<Result<_>>()?;
        self.encoder().map_or(Ok(()), |encoder| encoder.submit(tasks))?;
        Ok(pending)
    }
}
