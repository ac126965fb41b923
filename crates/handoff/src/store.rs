//! Named contexts: a folder of context files, within a budget.
//!
//! A file's name holds what the file itself does not, so that one rename stores a context whole.

use std::collections::{BTreeSet, HashMap};
use std::fs::{self, DirBuilder, File};
use std::io::{self, BufReader, Seek, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{SystemTime, UNIX_EPOCH};
use std::{fmt, hash};

use bytesize::ByteSize;
use tempfile::NamedTempFile;

use crate::{ContextFile, Description, Error, Result};

const ID_PREFIX: &str = "ctx_";
const INCOMING_PREFIX: &str = ".incoming-";
const NEVER: u64 = u64::MAX;

/// A number, so that no text that a client sends becomes part of a path.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ContextId(u128);

impl ContextId {
    fn unguessable() -> Self {
        let keys = hash::RandomState::new();
        let half = |part: u8| u128::from(hash::BuildHasher::hash_one(&keys, part));
        Self(half(0) << 64 | half(1))
    }
}

impl fmt::Display for ContextId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{ID_PREFIX}{:032x}", self.0)
    }
}

impl FromStr for ContextId {
    type Err = ();

    fn from_str(text: &str) -> Result<Self, ()> {
        let number = text.strip_prefix(ID_PREFIX).and_then(|digits| u128::from_str_radix(digits, 16).ok());
        number.map(Self).filter(|id| id.to_string() == text).ok_or(())
    }
}

#[derive(Debug, Clone)]
pub struct Stored {
    pub id: ContextId,
    pub created: SystemTime,
    /// In seconds since 1970.
    pub expires: Option<u64>,
    /// The positions that it took in the context of the model that first served it.
    pub tokens: usize,
    pub description: Description,
}

impl Stored {
    fn file_name(&self) -> String {
        let expires = self.expires.map_or("never".to_owned(), |expires| expires.to_string());
        format!("{}.{}.{expires}.ctx", self.id, self.tokens)
    }

    /// `None` if the name is not one that [`file_name`](Self::file_name) gives.
    fn read(path: &Path) -> Option<Result<Self>> {
        let [id, tokens, expires, "ctx"] = path.file_name()?.to_str()?.split('.').collect::<Vec<_>>()[..] else {
            return None;
        };
        let (id, tokens) = (id.parse().ok()?, tokens.parse().ok()?);
        let expires = if expires == "never" { None } else { Some(expires.parse().ok()?) };
        Some(File::open(path).map_err(Error::from).and_then(|file| {
            let created = file.metadata()?.modified()?;
            Ok(Self { id, created, expires, tokens, description: Description::read(BufReader::new(file))? })
        }))
    }
}

/// Clones share it. A context that it has taken stays until it is deleted or expires.
#[derive(Clone)]
pub struct ContextStore {
    folder: PathBuf,
    budget: u64,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
struct State {
    contexts: HashMap<ContextId, Arc<Stored>>,
    by_expiry: BTreeSet<(u64, ContextId)>,
    /// Of the stored files, and of those that are still arriving.
    bytes: u64,
}

impl State {
    fn insert(&mut self, stored: Arc<Stored>) {
        self.bytes += stored.description.bytes as u64;
        self.by_expiry.insert((stored.expires.unwrap_or(NEVER), stored.id));
        self.contexts.insert(stored.id, stored);
    }

    fn remove(&mut self, id: ContextId) -> Option<Arc<Stored>> {
        let stored = self.contexts.remove(&id)?;
        self.bytes -= stored.description.bytes as u64;
        self.by_expiry.remove(&(stored.expires.unwrap_or(NEVER), id));
        Some(stored)
    }
}

impl ContextStore {
    /// Lists what `folder` holds. The folder is made when the first context arrives.
    pub fn open(folder: PathBuf, budget: u64) -> io::Result<Self> {
        let mut state = State::default();
        let entries = match fs::read_dir(&folder) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => None,
            entries => Some(entries?),
        };
        for entry in entries.into_iter().flatten() {
            let (path, name) = entry.map(|entry| (entry.path(), entry.file_name()))?;
            match Stored::read(&path) {
                Some(Ok(stored)) => state.insert(Arc::new(stored)),
                Some(Err(error)) => tracing::warn!("{} is left as it is, and not served: {error}", path.display()),
                // Whoever is still writing such a file holds its lock.
                None if name.as_encoded_bytes().starts_with(INCOMING_PREFIX.as_bytes()) => {
                    let _ = File::open(&path).map(|file| file.try_lock().map(|()| fs::remove_file(&path)));
                }
                None => {}
            }
        }
        Ok(Self { folder, budget, state: Arc::new(Mutex::new(state)) })
    }

    pub fn budget(&self) -> u64 {
        self.budget
    }

    /// How many contexts it holds, and their bytes with those of files that are still arriving.
    pub fn usage(&self) -> (usize, u64) {
        let state = self.current();
        (state.contexts.len(), state.bytes)
    }

    /// Oldest first.
    pub fn list(&self) -> Vec<Arc<Stored>> {
        let mut all: Vec<_> = self.current().contexts.values().cloned().collect();
        all.sort_by_key(|stored| (stored.created, stored.id));
        all
    }

    pub fn get(&self, id: ContextId) -> Option<Arc<Stored>> {
        self.current().contexts.get(&id).cloned()
    }

    /// `None` if somebody has removed the file, which is then forgotten.
    pub fn file(&self, stored: &Stored) -> io::Result<Option<File>> {
        match File::open(self.folder.join(stored.file_name())) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                self.current().remove(stored.id);
                Ok(None)
            }
            file => file.map(Some),
        }
    }

    /// Returns whether there was such a context.
    pub fn delete(&self, id: ContextId) -> io::Result<bool> {
        let Some(stored) = self.get(id) else { return Ok(false) };
        self.remove_file(&stored)?;
        Ok(self.current().remove(id).is_some())
    }

    /// Deletes the contexts whose time is up, as every other call does too.
    pub fn expire(&self) {
        drop(self.current());
    }

    /// Refuses a file of so many `bytes` that would not fit now.
    pub fn check_room(&self, bytes: u64) -> Result<()> {
        self.require_room(&self.current(), bytes)
    }

    pub fn receive(&self) -> Result<Incoming> {
        DirBuilder::new().recursive(true).mode(0o700).create(&self.folder)?;
        let file = NamedTempFile::with_prefix_in(INCOMING_PREFIX, &self.folder)?;
        file.as_file().lock()?;
        Ok(Incoming { file, room: Room { store: self.clone(), bytes: 0 } })
    }

    fn require_room(&self, state: &State, bytes: u64) -> Result<()> {
        if state.bytes.saturating_add(bytes) <= self.budget {
            return Ok(());
        }
        let [used, budget] = [state.bytes, self.budget].map(ByteSize);
        let way_out = "delete some contexts, pack this one smaller, or raise --context-storage";
        Err(Error::Full(format!("the context does not fit: {used} of {budget} is in use; {way_out}")))
    }

    fn current(&self) -> MutexGuard<'_, State> {
        let mut state = self.state.lock().unwrap_or_else(PoisonError::into_inner);
        while let Some(&(expires, id)) = state.by_expiry.first()
            && expires <= unix_time().floor() as u64
        {
            if let Some(Err(error)) = state.remove(id).map(|stored| self.remove_file(&stored)) {
                tracing::warn!("the expired context {id} could not be deleted: {error}");
            }
        }
        state
    }

    fn remove_file(&self, stored: &Stored) -> io::Result<()> {
        match fs::remove_file(self.folder.join(stored.file_name())) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            outcome => outcome,
        }
    }
}

fn unix_time() -> f64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs_f64()
}

/// A file on its way into the store. Dropping it leaves nothing behind.
pub struct Incoming {
    file: NamedTempFile,
    room: Room,
}

/// A part of the budget, taken until this is dropped.
struct Room {
    store: ContextStore,
    bytes: u64,
}

impl Drop for Room {
    fn drop(&mut self) {
        self.store.current().bytes -= self.bytes;
    }
}

impl Incoming {
    pub fn write(&mut self, bytes: &[u8]) -> Result<()> {
        let (mut state, length) = (self.room.store.current(), bytes.len() as u64);
        self.room.store.require_room(&state, length)?;
        (state.bytes, self.room.bytes) = (state.bytes + length, self.room.bytes + length);
        drop(state);
        Ok(self.file.write_all(bytes)?)
    }

    /// Reads and checks what was written.
    pub fn read(&mut self) -> Result<ContextFile> {
        self.file.rewind()?;
        ContextFile::read(self.file.as_file())
    }

    /// Keeps the file, which `description` describes, for at least `ttl` seconds or else for good.
    pub fn keep(self, description: Description, tokens: usize, ttl: Option<u32>) -> Result<Arc<Stored>> {
        let Self { file, mut room } = self;
        file.as_file().sync_all()?;
        let expires = ttl.map(|ttl| unix_time().ceil() as u64 + u64::from(ttl));
        let created = file.as_file().metadata()?.modified()?;
        let stored = Arc::new(Stored { id: ContextId::unguessable(), created, expires, tokens, description });
        file.persist(room.store.folder.join(stored.file_name())).map_err(|failure| failure.error)?;
        File::open(&room.store.folder)?.sync_all()?;
        let mut state = room.store.current();
        state.bytes -= std::mem::take(&mut room.bytes);
        state.insert(stored.clone());
        drop(state);
        Ok(stored)
    }
}
