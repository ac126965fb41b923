//! How fast the hardware could do some work.

use anyhow::Result;
use rekindle_engine::Engine;
use serde::Serialize;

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
    /// The part of `bytes` that is not KV.
    pub weight_bytes: f64,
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

    pub fn describe(&self) -> String {
        let (read, products) = (self.read_bytes_per_second / 1e9, self.flops_per_second / 1e9);
        let copy = self.host_to_device_bytes_per_second.map(|rate| format!(", host to device {:.1} GB/s", rate / 1e9));
        format!("Ceilings: reading {read:.1} GB/s, products {products:.0} GFLOP/s{}.", copy.unwrap_or_default())
    }

    pub fn least_seconds(&self, cost: Cost) -> (f64, Bound) {
        let (computing, reading) = (cost.flops / self.flops_per_second, cost.bytes / self.read_bytes_per_second);
        if computing > reading { (computing, Bound::Arithmetic) } else { (reading, Bound::Bandwidth) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_slower_resource_sets_the_ceiling() {
        let ceilings = Ceilings { read_bytes_per_second: 10.0, flops_per_second: 100.0, ..Ceilings::default() };
        assert_eq!(
            ceilings.least_seconds(Cost { flops: 300.0, bytes: 20.0, weight_bytes: 0.0 }),
            (3.0, Bound::Arithmetic)
        );
        assert_eq!(
            ceilings.least_seconds(Cost { flops: 300.0, bytes: 40.0, weight_bytes: 0.0 }),
            (4.0, Bound::Bandwidth)
        );
    }
}
