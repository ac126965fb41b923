//! Measures what the card can do at best.

use std::time::{Duration, Instant};

use super::memory::{Memory, Pinned};
use super::module::Module;
use super::noise::Noise;
use super::operands::{Operands, Size};
use super::product::Products;
use super::stream::{Grid, Stream};
use crate::{Ceilings, Format, Result};

pub fn ceilings(stream: &Stream, module: Module, products: &mut Products, format: Format) -> Result<Ceilings> {
    let noise = Noise::new(module, format)?;
    Ok(Ceilings {
        read_bandwidth: read_bandwidth(stream, module, &noise)?,
        matrix_rate: matrix_rate(stream, products, &noise)?,
        host_to_device: Some(host_to_device(stream)?),
    })
}

fn read_bandwidth(stream: &Stream, module: Module, noise: &Noise) -> Result<f64> {
    const THREADS: usize = 256;
    const BLOCK_BYTES: usize = 64 * THREADS;
    let blocks = (stream.card.free_memory()? / 2).min(2 << 30) / BLOCK_BYTES;
    let memory = noise.make(stream, blocks * BLOCK_BYTES / noise.format.size())?;
    let kernel = module.kernel("read_through")?;
    // SAFETY: each block reads its own `BLOCK_BYTES`.
    let read = || unsafe { stream.launch(&kernel, Grid::new([blocks, 1, 1], THREADS), &[&memory]) };
    best_rate(stream, memory.bytes(), read)
}

fn matrix_rate(stream: &Stream, products: &mut Products, noise: &Noise) -> Result<f64> {
    let side = if noise.format == Format::F32 { 2048 } else { 8192 };
    let inputs = noise.make(stream, side * side)?;
    let out = Memory::uninitialized(stream.card, 4 * side * side, "a measurement")?;
    let size = Size { rows: side, inner: side, outputs: side };
    let on = Operands { x: inputs.start(), weights: &inputs, out: out.start() };
    // SAFETY: the buffers were made for this size.
    best_rate(stream, 2 * side.pow(3), || unsafe { products.multiply(stream, size, on, None, false) })
}

fn host_to_device(stream: &Stream) -> Result<f64> {
    const BYTES: usize = 128 << 20;
    let (from, to) = (Pinned::zeroed(stream.card, BYTES)?, Memory::uninitialized(stream.card, BYTES, "a measurement")?);
    best_rate(stream, BYTES, || stream.upload(&from, to.start()))
}

/// The `amount` that each call of `work` stands for, per second.
fn best_rate(stream: &Stream, amount: usize, mut work: impl FnMut() -> Result<()>) -> Result<f64> {
    const ROUNDS: usize = 8;
    const CALLS: usize = 8;
    let mut best = Duration::MAX;
    for _ in 0..ROUNDS {
        let start = Instant::now();
        (0..CALLS).try_for_each(|_| work()).and(stream.wait())?;
        best = best.min(start.elapsed());
    }
    Ok((amount * CALLS) as f64 / best.as_secs_f64())
}
