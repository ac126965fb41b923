//! What one process knows of a folder of contexts that others change too. The folder is the truth, and this is a cache.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use super::{ContextId, Removed, Stored};
use crate::Error;

pub(super) const INCOMING_PREFIX: &str = ".incoming-";
/// File systems round modification times, to 2 s at worst.
const TIME_GRAIN: Duration = Duration::from_secs(2);

#[derive(Default)]
pub(super) struct Listing {
    /// Those that have expired stay here until their files are deleted.
    contexts: HashMap<ContextId, Arc<Stored>>,
    by_expiry: BTreeSet<(u64, ContextId)>,
    bytes: u64,
    /// The files that any process is still writing.
    pub incoming: Vec<PathBuf>,
    /// The contexts that were found gone, and whose pages this process has yet to erase.
    pub removed: Vec<Removed>,
    /// The folder's modification time when this last agreed with it. Every change gives it a new one.
    listed_at: Option<SystemTime>,
    /// Set when the folder must be listed even if that time is the same.
    is_stale: bool,
    reported_unreadable: HashSet<String>,
}

impl Listing {
    pub fn get(&self, id: ContextId) -> Option<&Arc<Stored>> {
        self.contexts.get(&id)
    }

    pub fn live(&self) -> impl Iterator<Item = &Arc<Stored>> {
        self.contexts.values().filter(|stored| !stored.has_expired())
    }

    pub fn expired(&self) -> impl Iterator<Item = &Arc<Stored>> {
        self.by_expiry.iter().map(|(_, id)| &self.contexts[id]).take_while(|stored| stored.has_expired())
    }

    /// How many contexts are live, and their bytes with those of the files that are still arriving.
    pub fn usage(&self) -> (usize, u64) {
        let expired: Vec<u64> = self.expired().map(|stored| stored.description.bytes as u64).collect();
        let arriving: u64 = self.incoming.iter().filter_map(|path| Some(fs::metadata(path).ok()?.len())).sum();
        (self.contexts.len() - expired.len(), self.bytes - expired.iter().sum::<u64>() + arriving)
    }

    pub fn insert(&mut self, stored: Arc<Stored>) {
        self.bytes += stored.description.bytes as u64;
        self.by_expiry.extend(stored.expires.map(|expires| (expires, stored.id)));
        self.contexts.insert(stored.id, stored);
    }

    pub fn remove(&mut self, id: ContextId) -> Option<Removed> {
        let stored = self.contexts.remove(&id)?;
        self.bytes -= stored.description.bytes as u64;
        if let Some(expires) = stored.expires {
            self.by_expiry.remove(&(expires, id));
        }
        stored.owner.mark_erased();
        Some(Removed { id, owner: stored.owner.clone(), keys: Vec::new() })
    }

    /// Takes in what has changed in `folder`. An unchanged folder costs one look at its modification time.
    pub fn refresh(&mut self, folder: &Path) -> io::Result<()> {
        let modified = if_present(fs::metadata(folder))?.map(|folder| folder.modified()).transpose()?;
        if modified.is_some() && modified == self.listed_at && !self.is_stale {
            return Ok(());
        }
        let mut names = file_names(folder)?;
        let gone = self.contexts.values().filter(|stored| !names.remove(&stored.file_name()));
        for id in Vec::from_iter(gone.map(|stored| stored.id)) {
            let removed = self.remove(id);
            self.removed.extend(removed);
        }
        self.incoming =
            names.extract_if(|name| name.starts_with(INCOMING_PREFIX)).map(|name| folder.join(name)).collect();
        (self.listed_at, self.is_stale) = (modified, false);
        names.into_iter().for_each(|name| self.read_new(folder, name));
        Ok(())
    }

    pub fn invalidate(&mut self) {
        self.is_stale = true;
    }

    /// Gives the locked `folder` a modification time later than any that it had, after a change that this listing has
    /// taken in. The file system's own time is too coarse to tell two changes apart.
    pub fn stamp(&mut self, folder: &File) -> io::Result<()> {
        let modified = || folder.metadata()?.modified();
        let latest = self.listed_at.unwrap_or(SystemTime::UNIX_EPOCH).max(modified()?);
        for step in [Duration::from_nanos(1), Duration::from_millis(10), TIME_GRAIN] {
            folder.set_modified(SystemTime::now().max(latest + step))?;
            if modified()? > latest {
                break;
            }
        }
        self.listed_at = Some(modified()?);
        Ok(())
    }

    fn read_new(&mut self, folder: &Path, name: String) {
        let path = folder.join(&name);
        match Stored::read(&path) {
            Some(Ok(stored)) if self.get(stored.id).is_none() => self.insert(Arc::new(stored)),
            Some(Err(Error::Io(error))) if error.kind() == ErrorKind::NotFound => {}
            Some(Err(error)) => {
                // It may be readable next time, such as when file descriptors are free again.
                self.is_stale |= matches!(error, Error::Io(_));
                if self.reported_unreadable.insert(name) {
                    tracing::warn!("{} is left as it is, and not served: {error}", path.display());
                }
            }
            Some(Ok(_)) | None => {}
        }
    }
}

/// A folder that does not exist has none, and a name that is not UTF-8 is none of the store's.
pub(super) fn file_names(folder: &Path) -> io::Result<HashSet<String>> {
    let entries = if_present(fs::read_dir(folder))?.into_iter().flatten();
    entries.filter_map(|entry| entry.map(|entry| entry.file_name().into_string().ok()).transpose()).collect()
}

pub(super) fn if_present<T>(outcome: io::Result<T>) -> io::Result<Option<T>> {
    outcome.map(Some).or_else(|error| if error.kind() == ErrorKind::NotFound { Ok(None) } else { Err(error) })
}
