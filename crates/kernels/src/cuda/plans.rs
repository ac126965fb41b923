//! Chooses cuBLASLt's kernels for products of many rows.
//!
//! The library does not document the order in which a kernel sums. So each kernel is tried on noise before its first
//! use, and is taken only if it gives the bits of the engine's own product.

use std::collections::HashMap;

use super::blas::{Algorithm, Problem, WORKSPACE_BYTES};
use super::memory::Memory;
use super::module::Module;
use super::multiplier::Multiplier;
use super::noise::Noise;
use super::operands::{Operands, Part, Size};
use super::stream::Stream;
use crate::{Format, Result};

/// The rows and outputs of a trial.
const TRIAL_SIDE: usize = 256;

pub struct Plans {
    format: Format,
    noise: Noise,
    workspace: Memory,
    /// `None` if no kernel of the library passed.
    chosen: HashMap<Part, Option<(Problem, Algorithm)>>,
    /// Whether an algorithm passed its trial at an inner size.
    verdicts: HashMap<(Algorithm, usize), bool>,
}

impl Plans {
    pub fn new(stream: &Stream, module: Module, format: Format) -> Result<Self> {
        Ok(Self {
            format,
            noise: Noise::new(module, format)?,
            workspace: stream.zeroed(WORKSPACE_BYTES, "a workspace")?,
            chosen: HashMap::new(),
            verdicts: HashMap::new(),
        })
    }

    /// Runs the product if the library has a kernel for it, and says whether it did. The first product of each size
    /// may wait for the stream, so it must not be recorded.
    pub fn run(&mut self, stream: &Stream, own: &Multiplier, part: Part, on: Operands, add: bool) -> Result<bool> {
        self.prepare(stream, own, part)?;
        let Some((problem, algorithm)) = &self.chosen[&part] else { return Ok(false) };
        problem.run(stream, algorithm, &self.workspace, on, add).map(|()| true)
    }

    /// Says whether the library has a kernel for a product. A new kernel is loaded and tried, which is slow.
    pub fn prepare(&mut self, stream: &Stream, own: &Multiplier, part: Part) -> Result<bool> {
        if !self.chosen.contains_key(&part) {
            let plan = self.choose(stream, own, part)?;
            self.chosen.insert(part, plan);
        }
        Ok(self.chosen[&part].is_some())
    }

    fn choose(&mut self, stream: &Stream, own: &Multiplier, part: Part) -> Result<Option<(Problem, Algorithm)>> {
        let problem = Problem::new(part, self.format)?;
        for algorithm in problem.candidates(stream)? {
            let key = (algorithm, part.width());
            if !self.verdicts.contains_key(&key) {
                let verdict = self.passes_trial(stream, own, &algorithm, part.width())?;
                self.verdicts.insert(key, verdict);
            }
            if self.verdicts[&key] {
                return Ok(Some((problem, algorithm)));
            }
        }
        tracing::debug!("no kernel of cuBLASLt gives the same bits for {part:?}");
        Ok(None)
    }

    fn passes_trial(&self, stream: &Stream, own: &Multiplier, algorithm: &Algorithm, inner: usize) -> Result<bool> {
        let size = Size { rows: TRIAL_SIDE, inner, outputs: TRIAL_SIDE };
        let (problem, noise) =
            (Problem::new(Part::whole(size), self.format)?, self.noise.make(stream, TRIAL_SIDE * inner)?);
        let bytes = 4 * TRIAL_SIDE * TRIAL_SIDE;
        let results = stream.zeroed(2 * bytes, "a trial product")?;
        let into = |offset| Operands { x: noise.start(), weights: &noise, out: results.at(offset) };
        // The second product also tries adding to an earlier result.
        for add in [false, true] {
            // SAFETY: the buffers were made for this size.
            unsafe { own.run(stream, size, into(0), add) }?;
            // A kernel may refuse the trial's size. A failure of the device shows again below.
            if problem.run(stream, algorithm, &self.workspace, into(bytes), add).is_err() {
                return stream.wait().map(|()| false);
            }
        }
        let mut both = vec![0; 2 * bytes];
        stream.download(results.start(), &mut both)?;
        Ok(both[..bytes] == both[bytes..])
    }
}
