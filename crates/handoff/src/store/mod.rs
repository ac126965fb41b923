//! Named contexts: a folder of context files within a budget, which several processes may use at once.
//!
//! Every answer is checked against the folder, so no process contradicts another. Whoever changes the folder locks it.
//! A deleted context leaves a *tombstone* until its pages are erased from the KV cache, so that a crash or an
//! unreachable tier only delays that.

mod entry;
mod incoming;
mod keys;
mod listing;
mod names;

use std::fs::{self, File};
use std::io;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use bytesize::ByteSize;
pub use entry::{ContextId, Removed, Stored};
pub use incoming::Incoming;
use listing::{INCOMING_PREFIX, Listing, if_present};
pub use names::ContextName;
use rekindle_engine::TextKeys;

use crate::{Error, FileText, Result};

/// Clones share it. A context that it has taken stays until it is deleted or expires.
#[derive(Clone)]
pub struct ContextStore {
    folder: PathBuf,
    budget: u64,
    listing: Arc<Mutex<Listing>>,
}

/// Holding it proves that no other thread or process is changing the folder.
struct FolderLock(File);

impl ContextStore {
    /// Lists what `folder` holds. The folder is made when the first context arrives.
    pub fn open(folder: PathBuf, budget: u64) -> io::Result<Self> {
        let store = Self { folder, budget, listing: Arc::default() };
        let tombstones = store.tombstones()?;
        store.refreshed()?.removed.extend(tombstones.into_iter().map(Removed::of));
        Ok(store)
    }

    pub fn budget(&self) -> u64 {
        self.budget
    }

    /// How many contexts it holds, and their bytes with those of files that are still arriving. While the folder cannot
    /// be read, these are the last that it knew.
    pub fn usage(&self) -> (usize, u64) {
        self.refreshed().unwrap_or_else(|_| self.listing()).usage()
    }

    /// Oldest first.
    pub fn list(&self) -> io::Result<Vec<Arc<Stored>>> {
        let mut all: Vec<_> = self.refreshed()?.live().cloned().collect();
        all.sort_by_key(|stored| (stored.created, stored.id));
        Ok(all)
    }

    pub fn get(&self, id: ContextId) -> io::Result<Option<Arc<Stored>>> {
        let known = self.listing().get(id).cloned();
        let stored = match known {
            Some(stored) if fs::exists(self.path(&stored))? => Some(stored),
            known => {
                let mut listing = self.listing();
                if known.is_some() {
                    listing.invalidate();
                }
                listing.refresh(&self.folder)?;
                listing.get(id).cloned()
            }
        };
        Ok(stored.filter(|stored| !stored.has_expired()))
    }

    /// `None` if the context has been deleted meanwhile.
    pub fn file(&self, stored: &Stored) -> io::Result<Option<File>> {
        if_present(File::open(self.path(stored)))
    }

    /// Deletes a context's file, and returns what is left to erase. `None` if another caller was first. `keys_of` is
    /// asked if the context was stored without keys.
    pub fn delete(
        &self,
        stored: &Stored,
        keys_of: impl FnOnce(&FileText) -> Vec<TextKeys>,
    ) -> io::Result<Option<Removed>> {
        let Some(file) = self.file(stored)? else { return Ok(None) };
        let from_text = || FileText::read(file).ok().flatten().as_ref().map(keys_of).unwrap_or_default();
        let keys = self.read_keys(stored.id)?.unwrap_or_else(from_text);
        let removed = Removed { id: stored.id, owner: stored.owner.clone(), keys };
        self.change(&self.lock_folder()?, |listing| {
            if listing.get(stored.id).is_none() {
                return Ok(None);
            }
            self.write_tombstone(&removed);
            if_present(fs::remove_file(self.path(stored)))?;
            self.remove_name(stored.id);
            Ok(listing.remove(stored.id).map(|_| removed))
        })
    }

    /// The contexts whose time is up. They are no longer served or counted, and are left to be deleted.
    pub fn expired(&self) -> Vec<Arc<Stored>> {
        self.listing().expired().cloned().collect()
    }

    /// Whether [`expired`](Self::expired) or [`take_removed`](Self::take_removed) would give any context.
    pub fn needs_tidying(&self) -> bool {
        self.refreshed().is_ok_and(|listing| listing.expired().next().is_some() || !listing.removed.is_empty())
    }

    /// The contexts that other processes have deleted, or left half made or half erased, since the last call.
    pub fn take_removed(&self) -> io::Result<Vec<Removed>> {
        if !self.refreshed()?.incoming.is_empty() {
            self.remove_abandoned(&self.lock_folder()?)?;
        }
        let removed = std::mem::take(&mut self.listing().removed);
        // Keys that cannot be read must not keep the context's own pages from being erased.
        let keys = |id| self.read_keys(id).ok().flatten().unwrap_or_default();
        Ok(removed.into_iter().map(|removed| Removed { keys: keys(removed.id), ..removed }).collect())
    }

    /// Refuses so many more `bytes` if they would not fit now.
    pub fn check_room(&self, bytes: u64) -> Result<()> {
        let (_, used) = self.refreshed()?.usage();
        if used.saturating_add(bytes) <= self.budget {
            return Ok(());
        }
        let [used, budget] = [used, self.budget].map(ByteSize);
        let way_out = "delete some contexts, pack this one smaller, or raise --context-storage";
        Err(Error::Full(format!("the context does not fit: {used} of {budget} is in use; {way_out}")))
    }

    /// Removes the incoming files whose writers have died.
    fn remove_abandoned(&self, folder_lock: &FolderLock) -> io::Result<()> {
        let incoming = self.refreshed()?.incoming.clone();
        for path in incoming.iter().filter(|path| File::open(path).is_ok_and(|file| file.try_lock().is_ok())) {
            let id = path.file_name().and_then(|name| name.to_str()?.strip_prefix(INCOMING_PREFIX)?.parse().ok());
            let removed = id.map(Removed::of).inspect(|removed| self.write_tombstone(removed));
            self.change(folder_lock, |listing| {
                if fs::remove_file(path).is_ok() {
                    listing.incoming.retain(|other| other != path);
                    listing.removed.extend(removed);
                }
                Ok(())
            })?;
        }
        Ok(())
    }

    /// Runs `change`, which must do to the listing what it does to the folder. This process then need not list the
    /// folder again, and every other one will.
    fn change<T>(&self, lock: &FolderLock, change: impl FnOnce(&mut Listing) -> io::Result<T>) -> io::Result<T> {
        let mut listing = self.refreshed()?;
        let outcome = change(&mut listing);
        if listing.stamp(&lock.0).is_err() || outcome.is_err() {
            listing.invalidate();
        }
        outcome
    }

    fn lock_folder(&self) -> io::Result<FolderLock> {
        let folder = File::open(&self.folder)?;
        folder.lock()?;
        Ok(FolderLock(folder))
    }

    fn listing(&self) -> MutexGuard<'_, Listing> {
        self.listing.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn refreshed(&self) -> io::Result<MutexGuard<'_, Listing>> {
        let mut listing = self.listing();
        listing.refresh(&self.folder)?;
        Ok(listing)
    }

    fn path(&self, stored: &Stored) -> PathBuf {
        self.folder.join(stored.file_name())
    }
}
