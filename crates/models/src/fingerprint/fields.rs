//! Named values, hashed without ambiguity.

use blake3::{Hash, Hasher};

/// Each field goes in with its tag and its length, so no two lists of fields give the same bytes.
pub(super) struct Fields(Hasher);

impl Fields {
    pub fn new(purpose: &str) -> Self {
        Self(Hasher::new_derive_key(purpose))
    }

    pub fn add(&mut self, tag: &str, value: impl AsRef<[u8]>) -> &mut Self {
        for bytes in [tag.as_bytes(), value.as_ref()] {
            self.0.update(&(bytes.len() as u64).to_le_bytes()).update(bytes);
        }
        self
    }

    pub fn add_all<const N: usize>(&mut self, tag: &str, values: &[[u8; N]]) -> &mut Self {
        self.add(tag, values.as_flattened())
    }

    pub fn hash(&self) -> Hash {
        self.0.finalize()
    }
}
