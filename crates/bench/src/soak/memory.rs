//! Whether a server's memory is flat once it is warm.

use serde::Serialize;

use super::findings::{Check, Outcome};
use crate::report::megabytes;

/// A life is cut into so many equal parts, of which the first half is its warm-up.
pub const PARTS: usize = 6;
/// What the allocator may keep on top of a warm server's memory: this many bytes, or one part in this many.
const SLACK_BYTES: u64 = 16 << 20;
const SLACK_SHARE: u64 = 20;

/// Resident bytes at even intervals.
#[derive(Default, Serialize)]
pub struct Memory {
    pub samples: Vec<u64>,
}

impl Memory {
    /// The median of each part, which passing peaks do not move. It is empty if there are too few samples.
    pub fn levels(&self) -> Vec<u64> {
        let median = |part: &[u64]| {
            let mut part = part.to_vec();
            part.sort_unstable();
            part[part.len() / 2]
        };
        match self.samples.len() / PARTS {
            0 => Vec::new(),
            length => self.samples.chunks(length).take(PARTS).map(median).collect(),
        }
    }

    /// The level at the end of the warm-up, and the last one.
    pub fn warm_and_last(&self) -> Option<(u64, u64)> {
        let levels = self.levels();
        Some((*levels.get(PARTS / 2 - 1)?, *levels.last()?))
    }

    pub fn check(&self) -> Outcome {
        let (warm, last) = self.warm_and_last().ok_or_else(|| Check::Memory.broken("it could not be measured"))?;
        Check::Memory.require(last <= warm + SLACK_BYTES.max(warm / SLACK_SHARE), || {
            format!("it rose from {} to {}", megabytes(warm as f64), megabytes(last as f64))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn is_flat(mebibytes: impl Fn(u64) -> u64) -> bool {
        Memory { samples: (0..60).map(|sample| mebibytes(sample) << 20).collect() }.check().is_ok()
    }

    #[test]
    fn a_warm_up_and_passing_peaks_are_flat_and_a_steady_rise_is_not() {
        assert!(is_flat(|sample| 100 + 20 * sample.min(20)));
        assert!(is_flat(|sample| if sample % 7 == 0 { 900 } else { 100 }));
        assert!(!is_flat(|sample| 100 + sample));
        assert!(Memory::default().check().is_err());
    }
}
