//! Times the sides of a comparison in turns, so that a machine whose speed drifts favours none of them.

use std::time::{Duration, Instant};

use anyhow::Result;
use serde::Serialize;

use super::{BOOTSTRAP, percentile};

/// One of the things compared, already warmed up.
pub struct Side<'a> {
    pub name: &'a str,
    /// Does the work once, checks its output, and returns the time that counts.
    pub run: Box<dyn FnMut() -> Result<Duration> + 'a>,
}

/// Whether a block ran the sides as listed or backwards.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Order {
    AB,
    BA,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Block {
    pub order: Order,
    /// For each side as listed, the seconds of its repetitions.
    pub seconds: Vec<Vec<f64>>,
}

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

    pub(crate) fn run(&self, label: &str, sides: &mut [Side]) -> Result<Timings> {
        let start = Instant::now();
        let mut blocks = Vec::new();
        for pairs in 1..=self.blocks.div_ceil(2) as u32 {
            for order in [Order::AB, Order::BA] {
                let block = self.run_block(order, sides)?;
                let medians = sides.iter().zip(&block.seconds);
                let medians: Vec<_> = medians
                    .map(|(side, seconds)| format!("{} {:.1} ms", side.name, 1e3 * percentile(seconds, 50.0)))
                    .collect();
                blocks.push(block);
                eprintln!("{label}, block {}: {}", blocks.len(), medians.join(", "));
            }
            if start.elapsed() / pairs * (pairs + 1) > self.time_limit {
                break;
            }
        }
        Ok(Timings { blocks })
    }

    fn run_block(&self, order: Order, sides: &mut [Side]) -> Result<Block> {
        let mut seconds = vec![Vec::new(); sides.len()];
        let mut turns: Vec<_> = sides.iter_mut().zip(&mut seconds).collect();
        if order == Order::BA {
            turns.reverse();
        }
        for (side, seconds) in turns {
            for _ in 0..self.repetitions {
                seconds.push((side.run)()?.as_secs_f64());
            }
        }
        Ok(Block { order, seconds })
    }
}

/// The blocks of one comparison.
#[derive(Debug, Clone, PartialEq)]
pub struct Timings {
    pub blocks: Vec<Block>,
}

/// The number of blocks in each order.
#[derive(Serialize)]
#[serde(rename_all = "UPPERCASE")]
pub struct OrderStrata {
    ab: usize,
    ba: usize,
}

impl Timings {
    pub fn sides(&self) -> usize {
        self.blocks.first().map_or(0, |block| block.seconds.len())
    }

    /// All of one side's times, in the order in which they were taken.
    pub fn seconds(&self, side: usize) -> Vec<f64> {
        self.blocks.iter().flat_map(|block| &block.seconds[side]).copied().collect()
    }

    pub fn percentile(&self, side: usize, percent: f64) -> f64 {
        percentile(&self.seconds(side), percent)
    }

    /// One side's median time over another's, and its 95% interval.
    pub fn ratio(&self, top: usize, bottom: usize) -> (f64, Option<[f64; 2]>) {
        let ratio = |timings: &Self| timings.percentile(top, 50.0) / timings.percentile(bottom, 50.0);
        (ratio(self), BOOTSTRAP.over_blocks(self, ratio))
    }

    pub fn order_strata(&self) -> OrderStrata {
        OrderStrata { ab: self.in_order(Order::AB).len(), ba: self.in_order(Order::BA).len() }
    }

    pub(super) fn in_order(&self, order: Order) -> Vec<&Block> {
        self.blocks.iter().filter(|block| block.order == order).collect()
    }
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;

    use super::*;

    /// The turns taken, and timings in which each run took as many seconds as there had been runs.
    fn run(schedule: Schedule) -> (String, Timings) {
        let turns = RefCell::new(String::new());
        let side = |name| {
            let turns = &turns;
            let run = move || {
                turns.borrow_mut().push_str(name);
                Ok(Duration::from_secs(turns.borrow().len() as u64))
            };
            Side { name, run: Box::new(run) }
        };
        let timings = schedule.run("test", &mut [side("a"), side("b")]).unwrap();
        (turns.into_inner(), timings)
    }

    #[test]
    fn blocks_alternate_and_times_stay_with_their_side() {
        let schedule = Schedule { blocks: 3, repetitions: 2, time_limit: Duration::MAX };
        let (turns, timings) = run(schedule);
        assert_eq!(turns, "aabbbbaaaabbbbaa");
        assert_eq!(timings.seconds(0), [1.0, 2.0, 7.0, 8.0, 9.0, 10.0, 15.0, 16.0]);
        assert_eq!(timings.in_order(Order::BA)[0].seconds, [[7.0, 8.0], [5.0, 6.0]]);
        assert_eq!(timings.seconds(1).len(), schedule.runs());
    }

    #[test]
    fn the_time_limit_leaves_one_block_of_each_order() {
        assert_eq!(run(Schedule { blocks: 10, repetitions: 1, time_limit: Duration::ZERO }).0, "abba");
    }
}
