//! The measurements behind the choice between loading and recomputing, and the counters beside them.

use std::collections::VecDeque;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use crate::{Tier, TierStats, lock};

const SAMPLES: usize = 15;

/// The median of the latest times that something took.
pub(super) struct Meter {
    samples: Mutex<VecDeque<(Instant, Duration)>>,
    fewest: usize,
    lifetime: Duration,
}

impl Meter {
    pub fn of_computation() -> Self {
        Self { samples: Mutex::default(), fewest: 1, lifetime: Duration::MAX }
    }

    /// A slow first connection says little. And a tier that is passed over is not measured, so its verdict expires.
    fn of_transfers() -> Self {
        Self { samples: Mutex::default(), fewest: 5, lifetime: Duration::from_secs(60) }
    }

    pub fn record(&self, time: Duration) {
        let mut samples = lock(&self.samples);
        samples.truncate(SAMPLES - 1);
        samples.push_front((Instant::now(), time));
    }

    pub fn typical(&self) -> Option<Duration> {
        let mut times: Vec<Duration> =
            lock(&self.samples).iter().filter(|(at, _)| at.elapsed() < self.lifetime).map(|&(_, time)| time).collect();
        times.sort_unstable();
        (times.len() >= self.fewest).then(|| times[times.len() / 2])
    }
}

/// What has gone in and out of one tier.
pub(super) struct Traffic {
    /// From asking for a page until it is on the device.
    pub page_time: Meter,
    /// From asking until hearing that there is no such entry.
    pub miss_time: Meter,
    totals: Mutex<Totals>,
}

#[derive(Clone, Copy, Default)]
struct Totals {
    loaded: (u64, Duration),
    stored: (u64, Duration),
    faults: u64,
}

impl Traffic {
    pub fn new() -> Self {
        Self { page_time: Meter::of_transfers(), miss_time: Meter::of_transfers(), totals: Mutex::default() }
    }

    pub fn record_load(&self, bytes: usize, time: Duration) {
        self.page_time.record(time);
        let loaded = &mut lock(&self.totals).loaded;
        *loaded = (loaded.0 + bytes as u64, loaded.1 + time);
    }

    pub fn record_store(&self, bytes: usize, time: Duration) {
        let stored = &mut lock(&self.totals).stored;
        *stored = (stored.0 + bytes as u64, stored.1 + time);
    }

    pub fn record_fault(&self) {
        lock(&self.totals).faults += 1;
    }

    pub fn stats(&self, tier: Tier, fill: Option<(u64, u64)>) -> TierStats {
        let Totals { loaded: (loaded_bytes, load_time), stored: (stored_bytes, store_time), faults } =
            *lock(&self.totals);
        TierStats { tier, fill, loaded_bytes, load_time, stored_bytes, store_time, faults }
    }
}
