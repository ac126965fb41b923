//! The tiers, and what is counted for each.

use std::fmt;
use std::time::{Duration, SystemTime};

/// Where KV can come from, nearest first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Tier {
    Device,
    Host,
    Disk,
    Remote,
}

impl Tier {
    pub const ALL: [Self; 4] = [Self::Device, Self::Host, Self::Disk, Self::Remote];
}

impl fmt::Display for Tier {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(["device", "host", "disk", "remote"][*self as usize])
    }
}

/// Reused tokens, by the tier that they came from.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Hits {
    pub device: usize,
    pub host: usize,
    pub disk: usize,
    pub remote: usize,
}

impl Hits {
    pub fn total(&self) -> usize {
        self.device + self.host + self.disk + self.remote
    }

    pub fn get(mut self, tier: Tier) -> usize {
        *self.of(tier)
    }

    pub fn add(&mut self, other: Self) {
        Tier::ALL.into_iter().for_each(|tier| *self.of(tier) += other.get(tier));
    }

    pub(crate) fn of(&mut self, tier: Tier) -> &mut usize {
        match tier {
            Tier::Device => &mut self.device,
            Tier::Host => &mut self.host,
            Tier::Disk => &mut self.disk,
            Tier::Remote => &mut self.remote,
        }
    }
}

/// When a page was last wanted. Tiers give up the oldest first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Stamp(pub SystemTime);

impl Stamp {
    pub fn now() -> Self {
        Self(SystemTime::now())
    }

    /// A page is useless without those before it, so deeper pages count as a little older.
    pub fn at_depth(self, depth: usize) -> Self {
        Self(self.0 - Duration::from_nanos(100 * depth as u64))
    }
}

/// One lower tier's state and traffic since the start.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct TierStats {
    pub tier: Tier,
    /// The bytes that it holds and may hold, where it has a budget.
    pub fill: Option<(u64, u64)>,
    pub loaded_bytes: u64,
    pub load_time: Duration,
    pub stored_bytes: u64,
    pub store_time: Duration,
    /// Damaged entries and failed calls.
    pub faults: u64,
}
