//! Measures the speeds that no kernel can exceed.

use std::hint::black_box;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::host::free_memory;
use super::isa::Isa;
use super::kernel::Kernel;
use super::memory::Region;
use super::streaming::Streaming;
use super::thread_pool::ThreadPool;
use crate::{Ceilings, Quant, Result};

/// Several times the largest caches.
const STREAMED_BYTES: usize = 1 << 30;
const TASK_BYTES: usize = 1 << 20;
/// Each ceiling is the best of the rounds that fit into this time.
const MEASURING: Duration = Duration::from_millis(350);

/// The matrix rate is that of the `integers` kernels, if there are any in use.
pub fn ceilings(
    kernel: &dyn Kernel,
    streaming: Streaming,
    integers: Option<Isa>,
    pool: &mut ThreadPool,
) -> Result<Ceilings> {
    let tasks = STREAMED_BYTES.min(free_memory() / 2).div_ceil(TASK_BYTES);
    let memory = Region::new(tasks * TASK_BYTES, "measuring the memory's speed")?;
    let part = |task: usize| task * TASK_BYTES / 4..(task + 1) * TASK_BYTES / 4;
    // Untouched pages would all be one page of zeros.
    // SAFETY: each task has its own part.
    pool.run(tasks, |task, _| unsafe { memory.claim(part(task)) }.fill(1f32));
    let read_bandwidth = best_rate(|| {
        pool.run(tasks, |task, _| _ = black_box(kernel.stream(streaming, memory.get(part(task)))));
        memory.len()
    });

    let multiply = |turns| match integers {
        Some(isa) => super::quant::choose(isa, Quant::Q8_0).multiply_in_registers(turns),
        None => kernel.multiply_in_registers(turns),
    };
    let matrix_rate = best_rate(|| {
        let operations = AtomicUsize::new(0);
        pool.run(64 * pool.threads(), |_, _| _ = operations.fetch_add(multiply(1 << 16), Relaxed));
        operations.into_inner()
    });
    Ok(Ceilings { read_bandwidth, matrix_rate, host_to_device: None })
}

/// The most that `round` does in a second. It returns how much it did.
fn best_rate(mut round: impl FnMut() -> usize) -> f64 {
    let (start, mut best) = (Instant::now(), 0f64);
    while start.elapsed() < MEASURING {
        let began = Instant::now();
        best = best.max(round() as f64 / began.elapsed().as_secs_f64());
    }
    best
}
