//! Puts the lower cache tiers under a back end's pages, and names what those pages depend on.

use std::path::Path;

use rekindle_cache::{Key, LowerTiers, TierOptions};
use rekindle_kernels::{Backend, cpu};

use crate::{Device, Error, Group, Placement};

/// Attaches one group of `pages`, whose keys start from `root` and the `fingerprint` of its weights.
pub(crate) fn attach<B: Backend>(
    backend: &mut B,
    pages: &B::Pages,
    placement: &Placement,
    options: &TierOptions,
    mut root: Key,
    fingerprint: impl FnOnce(Option<&Path>) -> rekindle_models::Result<[u8; 32]>,
) -> Result<Group, Error> {
    let (mut storage, port) =
        (options.open(default_host_bytes(placement)).map_err(Error::Tiers)?, backend.page_io(pages)?);
    // Every group gets room for equally many pages.
    storage.host_bytes = storage.host_bytes / placement.page_bytes * port.page_bytes();
    // Only pages that leave the process can meet other weights, and hashing those takes seconds the first time.
    if storage.disk.is_some() || storage.remote.is_some() {
        root = root.with("checkpoint", &fingerprint(options.hash_directory().as_deref())?);
    }
    Ok(Group { root, tiers: LowerTiers::new(port, root, storage) })
}

/// The host tier also holds what the device holds, so it only adds room beyond the device tier's size.
fn default_host_bytes(placement: &Placement) -> usize {
    if placement.device == Device::Cpu {
        return 0;
    }
    (cpu::free_memory() / 2).min(2 * placement.capacity.pages * placement.page_bytes)
}
