//! Chooses the back end.

use std::num::NonZeroUsize;

use rekindle_kernels::cpu::Cpu;
use rekindle_kernels::cuda::{self, Cuda};
use rekindle_kernels::{Ceilings, DeviceOps, Format};
use rekindle_models::Checkpoint;

use crate::runner::{Runner, Tuning};
use crate::{Device, Error, Loaded, Options};

/// Products reach their full rate well below either chunk size, so chunks are kept short enough to cancel promptly.
const CPU: Tuning = Tuning { sequences: 64, chunk: 512, mixed_chunk: 128, steps: 1, free_rows: 6, cache_share: 0.5 };
const GPU: Tuning =
    Tuning { sequences: 256, chunk: 8192, mixed_chunk: 2048, steps: 8, free_rows: 96, cache_share: 0.8 };

/// Loads `checkpoint` onto the device that `options` name.
pub fn load(checkpoint: &Checkpoint, options: &Options) -> Result<Loaded, Error> {
    match open(options, options.format.unwrap_or_else(|| checkpoint.stored_format()))? {
        Opened::Cpu(cpu) => Runner::load(*cpu, Device::Cpu, CPU, checkpoint, options),
        Opened::Cuda(ordinal, gpu) => Runner::load(*gpu, Device::Cuda(ordinal), GPU, checkpoint, options),
    }
}

/// Measures the device that `options` name, on a back end of its own.
pub fn measure_ceilings(options: &Options, format: Format) -> Result<Ceilings, Error> {
    Ok(match open(options, format)? {
        Opened::Cpu(mut cpu) => cpu.measure_ceilings()?,
        Opened::Cuda(_, mut gpu) => gpu.measure_ceilings()?,
    })
}

/// A back end that has no model yet.
pub enum Opened {
    Cpu(Box<Cpu>),
    Cuda(usize, Box<Cuda>),
}

/// Opens the device that `options` name.
pub fn open(options: &Options, format: Format) -> Result<Opened, Error> {
    let gpu = match options.device {
        Device::Cuda(ordinal) => Some((ordinal, Cuda::new(ordinal, format)?)),
        Device::Auto if cuda::has_gpu() => {
            Cuda::new(0, format).inspect_err(|error| tracing::warn!("using the CPU: {error}")).ok().map(|gpu| (0, gpu))
        }
        Device::Auto | Device::Cpu => None,
    };
    if let Some((ordinal, gpu)) = gpu {
        return Ok(Opened::Cuda(ordinal, Box::new(gpu)));
    }
    let threads = options.threads.map(NonZeroUsize::get);
    let cpu = match options.isa {
        Some(isa) => Cpu::with_isa(isa, format, threads)?,
        None => Cpu::new(format, threads)?,
    };
    Ok(Opened::Cpu(Box::new(cpu)))
}
