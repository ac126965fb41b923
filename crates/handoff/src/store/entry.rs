//! One stored context, and the name of its file.
//!
//! The name holds what the file itself does not, so that one rename stores a context whole.

use std::fs::File;
use std::io::BufReader;
use std::path::Path;
use std::str::FromStr;
use std::sync::OnceLock;
use std::time::{SystemTime, UNIX_EPOCH};
use std::{fmt, hash};

use rekindle_engine::{Owner, TextKeys};

use crate::{Description, Result};

const ID_PREFIX: &str = "ctx_";

/// A number, so that no text that a client sends becomes part of a path.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ContextId(u128);

impl ContextId {
    pub(super) fn unguessable() -> Self {
        let keys = hash::RandomState::new();
        let half = |part: u8| u128::from(hash::BuildHasher::hash_one(&keys, part));
        Self(half(0) << 64 | half(1))
    }

    pub(super) fn owner(self) -> Owner {
        Owner::new(&self.to_string())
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
    /// Owns the KV cache pages that are computed for it. It is marked as erased when the context is found gone.
    pub owner: Owner,
    /// Found out once, since that takes tokenizing its text.
    pub(crate) has_outdated_tools: OnceLock<bool>,
}

impl Stored {
    pub(super) fn file_name(&self) -> String {
        let expires = self.expires.map_or("never".to_owned(), |expires| expires.to_string());
        format!("{}.{}.{expires}.ctx", self.id, self.tokens)
    }

    pub(super) fn has_expired(&self) -> bool {
        self.expires.is_some_and(|expires| expires <= unix_time().floor() as u64)
    }

    /// `None` if the name is not one that [`file_name`](Self::file_name) gives.
    pub(super) fn read(path: &Path) -> Option<Result<Self>> {
        let [id, tokens, expires, "ctx"] = path.file_name()?.to_str()?.split('.').collect::<Vec<_>>()[..] else {
            return None;
        };
        let (id, tokens): (ContextId, _) = (id.parse().ok()?, tokens.parse().ok()?);
        let expires = if expires == "never" { None } else { Some(expires.parse().ok()?) };
        let read = || {
            let file = File::open(path)?;
            let (created, description) = (file.metadata()?.modified()?, Description::read(BufReader::new(file))?);
            Ok(Self {
                id,
                created,
                expires,
                tokens,
                description,
                owner: id.owner(),
                has_outdated_tools: OnceLock::new(),
            })
        };
        Some(read())
    }
}

pub(super) fn unix_time() -> f64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs_f64()
}

/// A context that is gone, and whose pages may still be in the KV cache.
pub struct Removed {
    pub id: ContextId,
    pub owner: Owner,
    /// They find what ordinary prompts have cached of its text.
    pub keys: Vec<TextKeys>,
}

impl Removed {
    pub(super) fn of(id: ContextId) -> Self {
        Self { id, owner: id.owner(), keys: Vec::new() }
    }
}
