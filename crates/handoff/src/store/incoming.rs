//! A file on its way into the store. Its length is its claim on the budget, which every process can see.

use std::fs::{DirBuilder, File};
use std::io::{Seek, Write};
use std::os::unix::fs::DirBuilderExt;
use std::sync::{Arc, OnceLock};

use rekindle_engine::{Owner, TextKeys};
use tempfile::NamedTempFile;

use super::entry::unix_time;
use super::{ContextId, ContextName, ContextStore, INCOMING_PREFIX, Removed, Stored};
use crate::{ContextFile, Description, Result};

/// Dropping it leaves no file behind.
pub struct Incoming {
    store: ContextStore,
    id: ContextId,
    owner: Owner,
    /// Locked, which tells other processes that its writer is alive.
    file: NamedTempFile,
    bytes: u64,
}

impl ContextStore {
    pub fn receive(&self) -> Result<Incoming> {
        DirBuilder::new().recursive(true).mode(0o700).create(&self.folder)?;
        let id = ContextId::unguessable();
        let name = format!("{INCOMING_PREFIX}{id}");
        let file = self.change(&self.lock_folder()?, |listing| {
            let file = tempfile::Builder::new().prefix(&name).rand_bytes(0).tempfile_in(&self.folder)?;
            file.as_file().lock()?;
            listing.incoming.push(self.folder.join(&name));
            Ok(file)
        })?;
        Ok(Incoming { store: self.clone(), id, owner: id.owner(), file, bytes: 0 })
    }
}

impl Incoming {
    /// Owns the pages that are computed to make the context.
    pub fn owner(&self) -> &Owner {
        &self.owner
    }

    /// What has to be erased if the context is never stored.
    pub fn as_removed(&self) -> Removed {
        Removed { id: self.id, owner: self.owner.clone(), keys: Vec::new() }
    }

    pub fn write(&mut self, bytes: &[u8]) -> Result<()> {
        let folder_lock = self.store.lock_folder()?;
        self.store.remove_abandoned(&folder_lock)?;
        self.store.check_room(bytes.len() as u64)?;
        self.bytes += bytes.len() as u64;
        self.file.as_file().set_len(self.bytes)?;
        drop(folder_lock);
        Ok(self.file.write_all(bytes)?)
    }

    /// Records the keys of the context's text, where they cannot be worked out from its file when it is deleted.
    pub fn write_keys(&self, keys: &[TextKeys]) -> Result<()> {
        Ok(self.store.write_keys(self.id, keys)?.sync_all()?)
    }

    pub fn write_name(&self, name: &ContextName) -> Result<()> {
        Ok(self.store.write_name(self.id, name)?)
    }

    /// Reads and checks what was written.
    pub fn read(&mut self) -> Result<ContextFile> {
        self.file.rewind()?;
        ContextFile::read(self.file.as_file())
    }

    /// Keeps the file, which `description` describes, for at least `ttl` seconds or else for good.
    pub fn keep(self, description: Description, tokens: usize, ttl: Option<u32>) -> Result<Arc<Stored>> {
        let Self { store, id, owner, file, .. } = self;
        file.as_file().sync_all()?;
        let expires = ttl.map(|ttl| unix_time().ceil() as u64 + u64::from(ttl));
        let created = file.as_file().metadata()?.modified()?;
        let stored =
            Arc::new(Stored { id, created, expires, tokens, description, owner, has_outdated_tools: OnceLock::new() });
        store.change(&store.lock_folder()?, |listing| {
            listing.incoming.retain(|path| path.file_name() != file.path().file_name());
            file.persist(store.path(&stored)).map_err(|failure| failure.error)?;
            listing.insert(stored.clone());
            Ok(())
        })?;
        File::open(&store.folder)?.sync_all()?;
        Ok(stored)
    }
}
