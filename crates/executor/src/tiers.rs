//! Puts the lower cache tiers under a back end's pages, and names what those pages depend on.

use std::path::Path;
use std::sync::Arc;
use std::{panic, thread};

use rekindle_cache::{GroupKind, GroupSpec, GroupStorage, Key, LowerTiers, TierOptions};
use rekindle_kernels::{PageIo, cpu};
use rekindle_models::Checkpoint;

use crate::drafting::DrafterSource;
use crate::{Device, Error, Placement};

/// The host tier holds so many pages of a full group for each of a window group, of which only some are kept.
const FULL_PAGES_PER_WINDOW_PAGE: usize = 4;

/// Runs `load`, and meanwhile hashes the weights if a tier will need that, which takes seconds the first time.
pub(crate) fn fingerprint_during<T>(
    checkpoint: &Checkpoint,
    options: &TierOptions,
    load: impl FnOnce() -> T,
) -> (T, Option<[u8; 32]>) {
    if options.remote.is_none() && options.disk().is_none_or(|disk| disk.budget() == 0) {
        return (load(), None);
    }
    thread::scope(|scope| {
        // `attach` meets any error again, and reports it.
        let hashing = scope.spawn(|| checkpoint.fingerprint(options.hash_directory().as_deref()).ok());
        (load(), hashing.join().unwrap_or_else(|cause| panic::resume_unwind(cause)))
    })
}

/// The storage for each of the placement's groups, whose `page_io` this is. `known` is the checkpoint's fingerprint.
pub(crate) fn attach(
    arithmetic: &str,
    page_io: &[Arc<dyn PageIo>],
    placement: &Placement,
    options: &TierOptions,
    (checkpoint, drafter): (&Checkpoint, Option<&DrafterSource>),
    known: Option<[u8; 32]>,
) -> Result<Vec<GroupStorage>, Error> {
    let specs = &placement.layout.groups;
    let open = |_| options.open(default_host_bytes(placement)).map_err(Error::Tiers);
    let stores: Vec<_> = specs.iter().map(open).collect::<Result<_, _>>()?;
    // Only pages that leave the process can meet other weights.
    let leaves_process = stores[0].disk.is_some() || stores[0].remote.is_some();
    let with_weights = |root: Key, fingerprint: &dyn Fn(Option<&Path>) -> rekindle_models::Result<[u8; 32]>| {
        let fingerprint = leaves_process.then(|| fingerprint(options.hash_directory().as_deref())).transpose()?;
        Ok::<_, Error>(fingerprint.map_or(root, |fingerprint| root.with("checkpoint", &fingerprint)))
    };
    let first = Key::root("target").with("arithmetic", arithmetic.as_bytes());
    let first = with_weights(first, &|memos| known.map_or_else(|| checkpoint.fingerprint(memos), Ok))?;

    let total_weight: usize = specs.iter().map(|group| host_weight(group, specs)).sum();
    let attach = |(index, mut stores): (usize, rekindle_cache::TierStores)| {
        let root = match drafter.filter(|_| specs[index].optional) {
            // Its weights lie in the model's files.
            Some(DrafterSource::Mtp(_)) => first.with("group", b"mtp"),
            Some(DrafterSource::Blocks(drafter)) => {
                with_weights(first.with("group", b"drafter"), &|memos| drafter.fingerprint(memos))?
            }
            None if index == 0 => first,
            // Its index depends on whether there is a drafter.
            None if let GroupKind::State { layers } = specs[index].kind => {
                first.with("state", &(layers as u64).to_le_bytes())
            }
            None => first.with("group", &(index as u64).to_le_bytes()),
        };
        stores.host_bytes =
            (stores.host_bytes as u128 * host_weight(&specs[index], specs) as u128 / total_weight as u128) as usize;
        Ok(GroupStorage { root, tiers: LowerTiers::new(page_io[index].clone(), root, stores) })
    };
    stores.into_iter().enumerate().map(attach).collect()
}

/// Snapshots get as much of the host tier as the first full group, since neither is of use without the other.
fn host_weight(group: &GroupSpec, all: &[GroupSpec]) -> usize {
    match group.kind {
        GroupKind::Full => group.page_bytes * FULL_PAGES_PER_WINDOW_PAGE,
        GroupKind::Window(_) => group.page_bytes,
        GroupKind::State { .. } => host_weight(&all[0], all),
    }
}

/// The host tier also holds what the device holds, so it only adds capacity beyond the device tier's size.
fn default_host_bytes(placement: &Placement) -> usize {
    if placement.device == Device::Cpu {
        return 0;
    }
    (cpu::free_memory() / 2).min(2 * placement.layout.bytes())
}
