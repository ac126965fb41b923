//! Puts the lower cache tiers under a back end's pages, and names what those pages depend on.

use rekindle_cache::{Key, LowerTiers, TierOptions};
use rekindle_kernels::Backend;
use rekindle_models::Checkpoint;
use sysinfo::{MemoryRefreshKind, RefreshKind, System};

use crate::{Device, Error, Placement};

pub(crate) fn attach<B: Backend>(
    backend: &mut B,
    pages: &B::Pages,
    placement: &Placement,
    checkpoint: &Checkpoint,
    options: &TierOptions,
) -> Result<(Key, Option<LowerTiers>), Error> {
    let storage = options.open(default_host_bytes(placement)).map_err(Error::Tiers)?;
    let mut root = Key::root("target").with("arithmetic", backend.arithmetic().as_bytes());
    // Only pages that leave the process can meet other weights, and hashing those takes seconds the first time.
    if storage.disk.is_some() || storage.remote.is_some() {
        root = root.with("checkpoint", &checkpoint.fingerprint(options.hash_directory().as_deref())?);
    }
    Ok((root, LowerTiers::new(backend.port(pages)?, root, storage)))
}

/// The host tier also holds what the device holds, so it only adds room beyond the device tier's size.
fn default_host_bytes(placement: &Placement) -> usize {
    if placement.device == Device::Cpu {
        return 0;
    }
    let system =
        System::new_with_specifics(RefreshKind::nothing().with_memory(MemoryRefreshKind::nothing().with_ram()));
    let free = system.cgroup_limits().map_or(u64::MAX, |limits| limits.free_memory).min(system.available_memory());
    (free as usize / 2).min(2 * placement.capacity.pages * placement.page_bytes)
}
