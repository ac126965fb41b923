//! Named contexts: a folder of context files within a budget, which several processes may use at once.
//!
//! Every answer is checked against the folder, so no process contradicts another. Whoever adds bytes locks the folder.
//! A deleted context leaves an empty *tombstone* file until its pages are erased from the KV cache, so that a crash or
//! an unreachable tier only delays that.

mod entry;
mod incoming;
mod listing;

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use bytesize::ByteSize;
pub use entry::{ContextId, Stored};
pub use incoming::Incoming;
use listing::{Listing, file_names};
use rekindle_engine::Owner;

use crate::{Error, FileText, Result};

const INCOMING_PREFIX: &str = ".incoming-";
const TOMBSTONE_PREFIX: &str = ".erasing-";

/// Clones share it. A context that it has taken stays until it is deleted or expires.
#[derive(Clone)]
pub struct ContextStore {
    folder: PathBuf,
    budget: u64,
    listing: Arc<Mutex<Listing>>,
}

/// A context that is gone, and whose pages may still be in the KV cache.
pub struct Removed {
    pub id: ContextId,
    pub owner: Owner,
    /// Known only to the process that deleted the file.
    pub text: Option<FileText>,
}

/// Holding it proves that no other thread or process is adding to the folder.
struct FolderLock {
    _folder: File,
}

impl ContextStore {
    /// Lists what `folder` holds. The folder is made when the first context arrives.
    pub fn open(folder: PathBuf, budget: u64) -> io::Result<Self> {
        let names = file_names(&folder)?;
        let store = Self { folder, budget, listing: Arc::default() };
        let tombstones = names.iter().filter_map(|name| name.strip_prefix(TOMBSTONE_PREFIX)?.parse().ok());
        store.refreshed()?.removed.extend(tombstones.map(Removed::of));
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
            _ => self.refreshed()?.get(id).cloned(),
        };
        Ok(stored.filter(|stored| !stored.has_expired()))
    }

    /// `None` if the context has been deleted meanwhile.
    pub fn file(&self, stored: &Stored) -> io::Result<Option<File>> {
        if_present(File::open(self.path(stored)))
    }

    /// Deletes a context's file, and returns what is left to erase. `None` if another caller was first.
    pub fn delete(&self, stored: &Stored) -> io::Result<Option<Removed>> {
        let Some(file) = self.file(stored)? else { return Ok(None) };
        let text = FileText::read(file).ok().flatten();
        self.write_tombstone(stored.id);
        let mut listing = self.listing();
        let deleted = if_present(fs::remove_file(self.path(stored)));
        if deleted.inspect_err(|_| self.remove_tombstone(stored.id))?.is_none() {
            // The other caller may have finished already, and so would not remove this tombstone.
            listing.removed.push(Removed::of(stored.id));
            return Ok(None);
        }
        Ok(listing.remove(stored.id).map(|removed| Removed { text, ..removed }))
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
        Ok(std::mem::take(&mut self.listing().removed))
    }

    /// Makes the next process that opens the folder erase this context's pages.
    pub fn write_tombstone(&self, id: ContextId) {
        // A full disk must not keep anyone from deleting.
        let _ = File::create(self.tombstone(id));
    }

    pub fn remove_tombstone(&self, id: ContextId) {
        // One that stays only has the pages erased again.
        let _ = fs::remove_file(self.tombstone(id));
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
    fn remove_abandoned(&self, _: &FolderLock) -> io::Result<()> {
        let mut listing = self.refreshed()?;
        for path in listing.incoming.clone() {
            let is_abandoned = File::open(&path).is_ok_and(|file| file.try_lock().is_ok());
            if !is_abandoned {
                continue;
            }
            let id = path.file_name().and_then(|name| name.to_str()?.strip_prefix(INCOMING_PREFIX)?.parse().ok());
            id.into_iter().for_each(|id| self.write_tombstone(id));
            if fs::remove_file(&path).is_ok() {
                listing.removed.extend(id.map(Removed::of));
            }
        }
        Ok(())
    }

    fn lock_folder(&self) -> io::Result<FolderLock> {
        let folder = File::open(&self.folder)?;
        folder.lock()?;
        Ok(FolderLock { _folder: folder })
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

    fn tombstone(&self, id: ContextId) -> PathBuf {
        self.folder.join(format!("{TOMBSTONE_PREFIX}{id}"))
    }
}

impl Removed {
    fn of(id: ContextId) -> Self {
        Self { id, owner: id.owner(), text: None }
    }
}

fn if_present<T>(outcome: io::Result<T>) -> io::Result<Option<T>> {
    outcome.map(Some).or_else(|error| if error.kind() == ErrorKind::NotFound { Ok(None) } else { Err(error) })
}
