//! A name for what a checkpoint computes: the same for every copy of it, and another after any change.

mod fields;
mod files;
mod spec;

use std::path::Path;

use files::file_hash;
use spec::spec_fields;

use crate::tensors::ModelTensors;
use crate::{Checkpoint, DrafterCheckpoint, Result};

/// Rises whenever a conversion gives other weights than before.
const CONVERSION_VERSION: u32 = 1;

impl Checkpoint {
    /// A BLAKE3 hash of the spec, the content of the weight files and their conversion. Names and places
    /// play no part.
    ///
    /// Reading the weights takes seconds, so each file's hash is remembered in `memo_dir` until the file changes.
    /// A memo that cannot be read or written costs only that time.
    pub fn fingerprint(&self, memo_dir: Option<&Path>) -> Result<[u8; 32]> {
        let mut fields = spec_fields(self.spec());
        for shard in self.weights.shards() {
            fields.add("weights", file_hash(shard, memo_dir)?.as_bytes());
        }
        for name in ModelTensors::of(self.spec()).list.tensors.into_iter().map(|tensor| tensor.name) {
            // Stored context files name a model whose gate and up matrices differ in type as if both became Q8_0.
            if let Some(conversion) = self.weights.conversion_to_match(&name, true)? {
                fields.add("conversion", format!("{name} {conversion} {CONVERSION_VERSION}"));
            }
        }
        Ok(fields.hash().into())
    }
}

impl DrafterCheckpoint {
    /// The same for what a drafter's keys and values depend on, besides the target.
    pub fn fingerprint(&self, memo_dir: Option<&Path>) -> Result<[u8; 32]> {
        let mut fields = spec_fields(&self.config.backbone);
        fields.add_all("taps", &Vec::from_iter(self.config.taps.iter().map(|&tap| (tap as u64).to_le_bytes())));
        for shard in self.weights.shards() {
            fields.add("weights", file_hash(shard, memo_dir)?.as_bytes());
        }
        Ok(fields.hash().into())
    }
}
