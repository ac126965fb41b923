//! Times the sides of a comparison in turns, so that a machine whose speed drifts favours none of them.

use std::time::{Duration, Instant};

use anyhow::Result;
use serde_json::{Value, json};

use super::statistics::{Ratio, median, percentile};

/// Does some work once, checks its output, and returns the time that counts.
pub type Timer<'a> = Box<dyn FnMut() -> Result<Duration> + 'a>;

/// One of the things compared, by its name. It is already warmed up.
pub type Side<'a> = (&'a str, Timer<'a>);

#[derive(Debug, Clone, Copy)]
pub struct Schedule {
    /// Blocks come in pairs, one of each order, so an odd number is rounded up.
    pub blocks: usize,
    /// Runs of each side in a block.
    pub repetitions: usize,
    /// No further pair of blocks starts unless it is likely to end within this time. The first pair always runs.
    pub time_limit: Duration,
}

impl Schedule {
    /// The most times that one side is run.
    pub(crate) fn runs(&self) -> usize {
        self.blocks.next_multiple_of(2) * self.repetitions
    }

    /// Even blocks run the sides as listed, and odd ones backwards. Returns the times of each side.
    pub(crate) fn run(&self, label: &str, mut sides: Vec<Side>) -> Result<Vec<Times>> {
        let start = Instant::now();
        let empty = |(name, _): &Side| Times { name: name.to_string(), ms: Vec::new(), repetitions: self.repetitions };
        let mut times = Vec::from_iter(sides.iter().map(empty));
        for block in 1..=self.blocks.next_multiple_of(2) as u32 {
            let ends_pair = block.is_multiple_of(2);
            for turn in 0..sides.len() {
                let side = if ends_pair { sides.len() - 1 - turn } else { turn };
                for _ in 0..self.repetitions {
                    times[side].ms.push(1e3 * (sides[side].1)()?.as_secs_f64());
                }
            }
            let latest = |side: &Times| format!("{} {:.1} ms", side.name, side.by_block()[block as usize - 1]);
            eprintln!("{label}, block {block}: {}", Vec::from_iter(times.iter().map(latest)).join(", "));
            if ends_pair && start.elapsed() / block * (block + 2) > self.time_limit {
                break;
            }
        }
        Ok(times)
    }
}

/// The times of one side of a comparison.
#[derive(Debug, Clone)]
pub struct Times {
    pub name: String,
    /// In the order in which they were taken.
    pub ms: Vec<f64>,
    pub repetitions: usize,
}

impl Times {
    pub fn blocks(&self) -> usize {
        self.ms.len() / self.repetitions
    }

    /// The number of blocks in each order.
    pub fn order_strata(&self) -> Value {
        json!({ "AB": self.blocks() / 2, "BA": self.blocks() / 2 })
    }

    /// The median of each block. Runs within a block are not independent, so intervals count blocks.
    pub fn by_block(&self) -> Vec<f64> {
        self.ms.chunks(self.repetitions).map(median).collect()
    }

    pub fn p50(&self) -> f64 {
        median(&self.ms)
    }

    pub fn p95(&self) -> f64 {
        percentile(&self.ms, 95.0)
    }

    /// How many times as long this side took as `other` did in the same blocks.
    pub fn over(&self, other: &Self) -> Ratio {
        Ratio::of_times(&self.by_block(), &other.by_block())
    }
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;

    use super::*;

    /// The turns taken, and times in which each run took as many seconds as there had been runs.
    fn run(schedule: Schedule) -> (String, Vec<Times>) {
        let turns = RefCell::new(String::new());
        let side = |name| -> Side {
            let turns = &turns;
            let run = move || {
                turns.borrow_mut().push_str(name);
                Ok(Duration::from_secs(turns.borrow().len() as u64))
            };
            (name, Box::new(run))
        };
        let times = schedule.run("test", vec![side("a"), side("b")]).unwrap();
        (turns.into_inner(), times)
    }

    #[test]
    fn blocks_alternate_and_times_stay_with_their_side() {
        let schedule = Schedule { blocks: 3, repetitions: 2, time_limit: Duration::MAX };
        let (turns, times) = run(schedule);
        assert_eq!(turns, "aabbbbaaaabbbbaa");
        assert_eq!(times[0].by_block(), [1500.0, 7500.0, 9500.0, 15_500.0]);
        assert_eq!(times[1].ms.len(), schedule.runs());
    }

    #[test]
    fn the_time_limit_leaves_one_block_of_each_order() {
        assert_eq!(run(Schedule { blocks: 10, repetitions: 1, time_limit: Duration::ZERO }).0, "abba");
    }
}
