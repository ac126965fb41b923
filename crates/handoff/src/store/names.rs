//! The names that users give their contexts. Each is a small file of its own, so that renaming leaves the context's
//! file and its checksum as they are.

use std::fs::{self, DirBuilder};
use std::io::{self, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::PathBuf;

use super::{ContextId, ContextStore, Stored, if_present};
use crate::{Error, Result};

const FOLDER: &str = ".names";
const MAX_CHARACTERS: usize = 200;

#[derive(Debug, Clone)]
pub struct ContextName(String);

impl ContextName {
    pub fn new(name: &str) -> Result<Self> {
        let name = name.trim();
        if !(1..=MAX_CHARACTERS).contains(&name.chars().count()) || name.contains(char::is_control) {
            return Err(Error::invalid("name", format!("must be one line of 1 to {MAX_CHARACTERS} characters")));
        }
        Ok(Self(name.to_owned()))
    }
}

impl ContextStore {
    pub fn name(&self, id: ContextId) -> io::Result<Option<String>> {
        Ok(if_present(fs::read(self.name_file(id)))?.map(|bytes| String::from_utf8_lossy(&bytes).into_owned()))
    }

    /// `None` takes the name away. Returns false if the context has been deleted meanwhile.
    pub fn rename(&self, stored: &Stored, name: Option<&ContextName>) -> io::Result<bool> {
        let _folder_lock = self.lock_folder()?;
        let is_there = fs::exists(self.path(stored))?;
        match name.filter(|_| is_there) {
            Some(name) => self.write_name(stored.id, name)?,
            None => drop(if_present(fs::remove_file(self.name_file(stored.id)))?),
        }
        Ok(is_there)
    }

    pub(super) fn write_name(&self, id: ContextId, ContextName(name): &ContextName) -> io::Result<()> {
        let folder = self.folder.join(FOLDER);
        DirBuilder::new().recursive(true).mode(0o700).create(&folder)?;
        let mut file = tempfile::NamedTempFile::new_in(folder)?;
        file.write_all(name.as_bytes())?;
        file.as_file().sync_all()?;
        file.persist(self.name_file(id)).map(drop).map_err(|failure| failure.error)
    }

    /// A failure must not keep a context from being deleted.
    pub(super) fn remove_name(&self, id: ContextId) {
        let _ = fs::remove_file(self.name_file(id));
    }

    fn name_file(&self, id: ContextId) -> PathBuf {
        self.folder.join(FOLDER).join(id.to_string())
    }
}
