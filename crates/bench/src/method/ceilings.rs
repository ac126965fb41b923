//! How fast the hardware could do some work, and goals judged with that in mind.

use anyhow::Result;
use rekindle_engine::Engine;
use serde::Serialize;

/// A goal stated as a ratio to a peer is also met at this share of the ceiling.
const NEAR_THE_CEILING: f64 = 0.85;

/// The best rates measured during a run, each a second.
#[derive(Debug, Clone, Copy, Default, Serialize)]
pub struct Ceilings {
    pub read_bytes_per_second: f64,
    pub flops_per_second: f64,
    pub host_to_device_bytes_per_second: Option<f64>,
}

/// What some work cannot do without.
#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
pub struct Cost {
    pub flops: f64,
    pub bytes: f64,
}

/// The ceiling that limits some work.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Bound {
    Arithmetic,
    Bandwidth,
}

impl Ceilings {
    /// Measures once more. Keeping the best means that a moment's noise cannot flatter the shares.
    pub fn measure(&mut self, engine: &Engine) -> Result<()> {
        let measured = engine.measure_ceilings()?;
        self.read_bytes_per_second = self.read_bytes_per_second.max(measured.read_bandwidth);
        self.flops_per_second = self.flops_per_second.max(measured.matrix_rate);
        let copy = &mut self.host_to_device_bytes_per_second;
        *copy = copy.iter().copied().chain(measured.host_to_device).reduce(f64::max);
        Ok(())
    }

    pub fn least_seconds(&self, cost: Cost) -> (f64, Bound) {
        let (computing, reading) = (cost.flops / self.flops_per_second, cost.bytes / self.read_bytes_per_second);
        if computing > reading { (computing, Bound::Arithmetic) } else { (reading, Bound::Bandwidth) }
    }
}

/// A figure that the project aims for. Missing it never fails a benchmark.
#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
pub struct Goal {
    pub target: f64,
    pub met: bool,
}

impl Goal {
    pub fn at_most(target: f64, value: f64) -> Self {
        Self { target, met: value <= target }
    }

    pub fn at_least(target: f64, value: f64) -> Self {
        Self { target, met: value >= target }
    }

    pub fn speedup(target: f64, ratio: f64, ceiling_share: f64) -> Self {
        Self { target, met: ratio >= target || ceiling_share >= NEAR_THE_CEILING }
    }

    pub fn verdict(&self) -> &'static str {
        if self.met { "met" } else { "missed" }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_slower_resource_sets_the_ceiling() {
        let ceilings = Ceilings { read_bytes_per_second: 10.0, flops_per_second: 100.0, ..Ceilings::default() };
        assert_eq!(ceilings.least_seconds(Cost { flops: 300.0, bytes: 20.0 }), (3.0, Bound::Arithmetic));
        assert_eq!(ceilings.least_seconds(Cost { flops: 300.0, bytes: 40.0 }), (4.0, Bound::Bandwidth));
    }

    #[test]
    fn a_speedup_goal_is_met_by_the_ratio_or_near_the_ceiling() {
        let met = |ratio, share| Goal::speedup(2.0, ratio, share).met;
        assert_eq!([met(2.0, 0.1), met(1.0, 0.85), met(1.99, 0.84)], [true, true, false]);
    }
}
