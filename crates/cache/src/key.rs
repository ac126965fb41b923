//! Names for runs of tokens, equal in every process.

use std::ops::Deref;

use rekindle_kernels::PAGE_TOKENS;

/// Names everything that a page's KV depends on: a root, and every token up to the page's end.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Key([u8; 32]);

impl Key {
    /// The root of the page group called `group`.
    pub fn root(group: &str) -> Self {
        Self([0; 32]).with("group", group.as_bytes())
    }

    /// This key narrowed by one field, such as a tenant's salt. Tags and lengths keep fields from running together.
    pub fn with(self, tag: &str, value: &[u8]) -> Self {
        let mut hasher = blake3::Hasher::new();
        hasher.update(&self.0);
        for field in [tag.as_bytes(), value] {
            hasher.update(&(field.len() as u64).to_le_bytes()).update(field);
        }
        Self(hasher.finalize().into())
    }

    /// Its first 64 bits.
    pub fn short(self) -> u64 {
        u64::from_le_bytes(self.0.as_chunks().0[0])
    }

    pub fn as_bytes(&self) -> &[u8; 32] {
        &self.0
    }

    pub(crate) fn from_bytes(bytes: [u8; 32]) -> Self {
        Self(bytes)
    }

    pub(crate) fn to_hex(self) -> impl Deref<Target = str> {
        blake3::Hash::from_bytes(self.0).to_hex()
    }

    /// The key of the entry in the partial-page index that lists the tokens of the latest page to follow this one and
    /// start with `token`.
    pub(crate) fn index_key(self, token: u32) -> Self {
        self.with("note", &token.to_le_bytes())
    }

    /// This key, and then that of each full page of `tokens`: the page at depth `d` follows the key at `d`.
    pub(crate) fn chain(self, tokens: &[u32]) -> Vec<Self> {
        let mut pages = tokens.chunks_exact(PAGE_TOKENS);
        std::iter::successors(Some(self), |parent| Some(parent.followed_by(pages.next()?))).collect()
    }

    /// The root of a sequence in one of the groups that have these `roots`, if this is its root in the first.
    /// Sequences thus share the pages of all groups or of none.
    pub(crate) fn in_group(self, roots: &[Self], group: usize) -> Self {
        if group == 0 { self } else { roots[group].with("target", self.as_bytes()) }
    }

    /// The key of the page that follows this one and holds `tokens`.
    pub(crate) fn followed_by(self, tokens: &[u32]) -> Self {
        self.with("tokens", bytemuck::cast_slice(tokens))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fields_do_not_run_together() {
        let root = Key::root("target");
        assert_ne!(root.with("salt", b"ab"), root.with("salta", b"b"));
        assert_ne!(root.with("salt", b""), root);
        assert_ne!(root.with("salt", &1u32.to_le_bytes()), root.followed_by(&[1]));
    }
}
