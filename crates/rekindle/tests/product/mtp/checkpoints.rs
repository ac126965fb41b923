//! The checkpoints with a head, and how they are run.

use std::fs;
use std::num::NonZeroUsize;

use rekindle_engine::{Device, Options};
use safetensors::SafeTensors;
use tempfile::TempDir;

use crate::support::{copy_of, edit_tensor, fixture, on};

/// Its head is random.
pub const MODEL: &str = "families/qwen3_5";

/// The model, with a head that is often right.
pub fn trained() -> (TempDir, String) {
    let (folder, head) = (copy_of(MODEL), fs::read(fixture("mtp/trained.safetensors")).unwrap());
    for (name, tensor) in SafeTensors::deserialize(&head).unwrap().tensors() {
        edit_tensor(folder.path(), &name, |bytes| bytes.copy_from_slice(tensor.data()));
    }
    let path = folder.path().display().to_string();
    (folder, path)
}

pub fn with_steps(steps: usize, device: Device) -> Options {
    Options { steps: NonZeroUsize::new(steps), ..on(device) }
}
