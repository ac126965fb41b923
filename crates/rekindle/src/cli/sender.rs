//! Finds the model that packed a context file on this machine.

use std::path::Path;

use rekindle_handoff::KvHeader;
use rekindle_models::{Checkpoint, local_path};

use crate::Weights;

/// Weights on this machine that can use a file's KV.
pub struct Sender {
    pub path: String,
    /// `None` for the weights as they are stored.
    pub weights: Option<Weights>,
}

/// The file comes from elsewhere, so the name in it is only a hint. Nothing is downloaded for it, a model counts only
/// if its fingerprint is the file's, and no error tells what else lies at that path.
///
/// `hash_directory` remembers the hashes of weight files, so that they are read once for all formats.
pub fn find(kv: &KvHeader, hash_directory: Option<&Path>) -> Option<Sender> {
    let path = local_path(&kv.model)?.into_os_string().into_string().ok()?;
    let (stored, float_format) = (Checkpoint::open(&path, None).ok()?, kv.format().ok()?);
    let is_senders = |weights: &Option<Weights>| {
        let checkpoint = weights.iter().map(|weights| weights.conversion()).fold(stored.clone(), Checkpoint::converted);
        weights.map_or(stored.stored_format(), Weights::float_format) == float_format
            && checkpoint.fingerprint(hash_directory).is_ok_and(|fingerprint| kv.is_for(fingerprint))
    };
    let converted = [Weights::Q8, Weights::Q4, Weights::Bf16, Weights::F16, Weights::F32].map(Some);
    [None].into_iter().chain(converted).find(is_senders).map(|weights| Sender { path, weights })
}
