//! Tiled attention, the same for prefill and decode.
//!
//! A query takes the softmax of each segment of keys by itself, and merges the segments in order. Whether one thread
//! does that as it goes, or several compute the segments and one merges them afterwards, the arithmetic is the same.
//! Keys that a query does not see get a weight of exactly zero, so it does not matter which queries share a tile. The
//! queries of all sequences that have the same pages in a segment therefore go through it together.

mod call;
mod context;
mod partials;
mod plan;
mod probe;
pub mod products;
mod sharing;
pub mod softmax;
mod task;
#[cfg(test)]
mod tests;
mod tile_reader;

use call::Call;
pub use context::Context;
use partials::Partials;
use plan::Plan;
pub use probe::weigh;
pub use sharing::Sharing;

use super::buffers::{Floats, Operand};
use super::kernel::Kernel;
use super::thread_pool::ThreadPool;
use crate::Result;

/// What attention keeps between calls, so that it allocates nothing.
#[derive(Default)]
pub struct Attention {
    plan: Plan,
    partials: Option<Partials>,
}

impl Attention {
    pub fn run(
        &mut self,
        kernel: &dyn Kernel,
        pool: &mut ThreadPool,
        context: &Context,
        qkv: &Floats,
        out: &mut Operand,
    ) -> Result<()> {
        assert_eq!(qkv.width, context.width, "the rows have another width");
        out.reset(context.rows, context.pages.shape.query_width());
        let partials = Partials::reusing(self.partials.take(), context.pages.kv_tile.value_width())?;
        let call = Call { kernel, context, qkv, out, partials: self.partials.insert(partials) };
        self.plan.make(context, pool.threads());
        let Plan { tasks, merges, .. } = &self.plan;
        // SAFETY: the plan is for this context, and the pool runs each task once.
        pool.run(tasks.len(), |index, scratch| unsafe { call.attend(&tasks[index], tasks.get(index + 1), scratch) });
        // SAFETY: the tasks are done, and the pool runs each merge once.
        pool.run(merges.len(), |index, _| unsafe { call.merge(&merges[index], &tasks[merges[index].task]) });
        Ok(())
    }
}
