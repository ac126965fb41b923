//! What must be known of the device before any engine is loaded on it.

use anyhow::{Result, ensure};
use bytesize::ByteSize;
use rekindle_engine::{Device, Options};
use rekindle_executor::Opened;
use rekindle_kernels::{DeviceOps, KvFormat};
use rekindle_models::{Checkpoint, Storage};

use crate::method;

/// What an engine takes on a GPU besides its weights and KV: its context, activations and logits.
const GPU_BUFFER_BYTES: usize = 3 << 30;

pub(super) struct Machine {
    /// [`Device::Cpu`] or [`Device::Cuda`].
    pub device: Device,
    pub description: String,
    pub threads: usize,
    /// Of the model that is measured.
    pub weights: Storage,
    /// A peer's KV must have as many bits.
    pub kv: KvFormat,
    free_bytes: usize,
}

impl Machine {
    pub fn find(checkpoint: &Checkpoint, options: &Options) -> Result<Self> {
        let format = options.format.unwrap_or(checkpoint.stored_format());
        let (device, description, free_bytes) = match rekindle_executor::open(options, format)? {
            Opened::Cpu(cpu) => (Device::Cpu, cpu.describe(), cpu.free_memory()?),
            Opened::Cuda(ordinal, gpu) => (Device::Cuda(ordinal), gpu.describe(), gpu.free_memory()?),
        };
        let description = match options.kv {
            KvFormat::Full => description,
            kv => format!("{description}, {kv} KV"),
        };
        let (threads, weights) = (method::cpu_threads(options)?, checkpoint.storage(format));
        Ok(Self { device, description, threads, weights, kv: options.kv, free_bytes })
    }

    pub fn is_gpu(&self) -> bool {
        self.device != Device::Cpu
    }

    /// About how much memory each of so many `engines` can have for its KV. Where an engine's default budget is the
    /// limit, this stays below it.
    pub fn kv_bytes_each(&self, engines: usize) -> usize {
        let each = (self.free_bytes / engines).saturating_sub(self.weights.bytes);
        match self.is_gpu() {
            false => each / 2,
            true if engines == 1 => each.saturating_sub(GPU_BUFFER_BYTES) / 5 * 4,
            true => each.saturating_sub(GPU_BUFFER_BYTES),
        }
    }

    /// `options` for an engine beside a llama.cpp that starts after it. By default Rekindle would leave it too little
    /// of a GPU, so each gets half.
    pub fn beside_peer(&self, options: &Options) -> Result<Options> {
        let mut options = options.clone();
        if self.is_gpu() && options.cache_bytes.is_none() {
            ensure!(
                self.kv_bytes_each(2) > 0,
                "the GPU has {} free, which is too little for two engines with {} of weights each; leave out the peer, or give --cache-device",
                ByteSize(self.free_bytes as u64),
                ByteSize(self.weights.bytes as u64)
            );
            options.cache_bytes = Some(self.kv_bytes_each(2));
        }
        Ok(options)
    }
}

#[cfg(test)]
impl Machine {
    /// With 16 GiB of weights.
    pub fn example(device: Device, free_bytes: usize) -> Self {
        let bytes = 16 << 30;
        let weights = Storage { name: "bf16".into(), bytes, product_bytes: bytes, expert_bytes: 0, embedding_bytes: 0 };
        Self { device, description: String::new(), threads: 6, weights, kv: KvFormat::Full, free_bytes }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_peer_gets_half_of_a_gpu_unless_the_user_sized_the_cache() {
        let cache = |device, free_bytes, cache_bytes| {
            let options = Options { cache_bytes, ..Options::default() };
            Machine::example(device, free_bytes).beside_peer(&options).map(|options| options.cache_bytes)
        };
        assert_eq!(cache(Device::Cuda(0), 80 << 30, None).unwrap(), Some((40 - 16 - 3) << 30));
        assert_eq!(cache(Device::Cuda(0), 36 << 30, Some(5)).unwrap(), Some(5));
        assert_eq!(cache(Device::Cpu, 80 << 30, None).unwrap(), None);
        assert!(cache(Device::Cuda(0), 36 << 30, None).unwrap_err().to_string().contains("too little for two"));
    }
}
