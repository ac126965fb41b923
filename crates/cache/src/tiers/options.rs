//! The lower tiers as a user sets them.

use std::io;
use std::path::PathBuf;

use crate::{DiskStore, RemoteStore, RemoteUrl, Store};

/// What the lower tiers are made of.
#[derive(Default)]
pub struct TierStores {
    /// 0 turns the host tier off.
    pub host_bytes: usize,
    pub disk: Option<Box<dyn Store>>,
    pub remote: Option<Box<dyn Store>>,
    /// Loads from a tier even where recomputing has been faster.
    pub always_load: bool,
}

/// The default has every lower tier off. A budget of 0 turns its tier off, and `None` follows the machine.
#[derive(Debug, Clone)]
pub struct TierOptions {
    pub host_bytes: Option<usize>,
    pub disk_bytes: Option<u64>,
    /// Holds the disk tier, and the remembered hashes of checkpoints. Without one there is no disk tier.
    pub directory: Option<PathBuf>,
    pub remote: Option<RemoteUrl>,
    /// Loads from a tier even where recomputing has been faster.
    pub always_load: bool,
}

impl Default for TierOptions {
    fn default() -> Self {
        Self { host_bytes: Some(0), disk_bytes: None, directory: None, remote: None, always_load: false }
    }
}

impl TierOptions {
    /// What a user gets without asking: budgets that follow the machine, and a disk tier in their cache folder.
    pub fn standard() -> Self {
        Self { host_bytes: None, directory: dirs::cache_dir().map(|cache| cache.join("rekindle")), ..Self::default() }
    }

    pub fn hash_directory(&self) -> Option<PathBuf> {
        self.directory.as_ref().map(|directory| directory.join("weights"))
    }

    pub fn disk(&self) -> Option<DiskStore> {
        self.directory.as_ref().map(|directory| DiskStore::new(directory, self.disk_bytes))
    }

    pub fn remote(&self) -> io::Result<Option<RemoteStore>> {
        let open = |url: &RemoteUrl| {
            RemoteStore::new(url.clone())
                .map_err(|error| io::Error::other(format!("cannot use the remote cache {url}: {error}")))
        };
        self.remote.as_ref().map(open).transpose()
    }

    /// Only wrong settings fail: no store is touched yet.
    pub fn open(&self, default_host_bytes: usize) -> io::Result<TierStores> {
        Ok(TierStores {
            host_bytes: self.host_bytes.unwrap_or(default_host_bytes),
            disk: self.disk().filter(|disk| disk.budget() > 0).map(|disk| Box::new(disk) as _),
            remote: self.remote()?.map(|remote| Box::new(remote) as _),
            always_load: self.always_load,
        })
    }
}
