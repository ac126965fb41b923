//! One layer's state in a form that any back end can go on from.

use bytes::Bytes;

use super::StateLayout;

/// The state after a sequence's first tokens. Clones share the memory.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct DenseState {
    /// So many of the last tokens are not yet in the matrices: fewer than [`MAX_STATE_CHUNK`](super::MAX_STATE_CHUNK).
    pub pending: usize,
    /// Little-endian, in the order of [`StateLayout::matrices`].
    pub matrices: Bytes,
    /// The [logged rows](StateLayout::logged_positions), oldest first and without padding.
    pub log: Bytes,
}

impl DenseState {
    /// Reads a `page` whose last span confirmed all of its tokens, up to `position`.
    pub fn from_page(layout: StateLayout, page: &[u8], position: usize) -> Self {
        let has_base = !layout.matrices().is_empty();
        let base = if has_base { u32::from_le_bytes(page.as_chunks().0[0]) as usize } else { position };
        let rows = layout.logged_positions(base, position).map(|logged| &page[layout.logged_row(logged)]);
        Self {
            pending: position - base,
            matrices: Bytes::copy_from_slice(&page[layout.matrices()]),
            log: rows.collect::<Vec<_>>().concat().into(),
        }
    }

    /// The page from which a span can start at `position`.
    pub fn to_page(&self, layout: StateLayout, position: usize) -> Vec<u8> {
        let (mut page, base) = (vec![0; layout.page_bytes()], position - self.pending);
        page.as_chunks_mut().0[0] = (base as u32).to_le_bytes();
        page[layout.matrices()].copy_from_slice(&self.matrices);
        let logged = layout.logged_positions(base, position);
        assert_eq!(self.log.len(), logged.len() * layout.logged_bytes(), "the log has another shape");
        for (logged, row) in logged.zip(self.log.chunks_exact(layout.logged_bytes())) {
            page[layout.logged_row(logged)].copy_from_slice(row);
        }
        page
    }
}
