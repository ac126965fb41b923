//! Zeroed memory in huge pages, which the system supplies only when it is first touched.

use std::ops::{Deref, DerefMut, Range};
use std::slice;
use std::sync::{Arc, Weak};

use bytemuck::Pod;
use memmap2::{MmapOptions, MmapRaw};

use super::panel_layout::LINE;
use crate::{Error, Result};

const HUGE_PAGE: usize = 2 << 20;
/// Large enough that the one partly used huge page of each mapping does not count.
const ARENA_BYTES: usize = 128 << 20;

/// Bytes that belong to this value alone, aligned to a cache line.
pub struct Region {
    mapping: Arc<MmapRaw>,
    bytes: Range<usize>,
}

impl Region {
    /// A mapping of its own. Callers saturate their sizes, so an overflow is refused like any other excess.
    pub fn new(bytes: usize, what: &'static str) -> Result<Self> {
        let alignment = if bytes < HUGE_PAGE { LINE } else { HUGE_PAGE };
        let mapping = MmapOptions::new().len(bytes.saturating_add(alignment)).map_anon();
        let mapping = MmapRaw::from(mapping.map_err(|_| Error::OutOfMemory { what, bytes })?);
        // A system without huge pages refuses the advice, and small pages serve.
        #[cfg(target_os = "linux")]
        let _ = mapping.advise(memmap2::Advice::HugePage);
        let start = mapping.as_ptr().align_offset(alignment);
        Ok(Self { mapping: Arc::new(mapping), bytes: start..start + bytes })
    }

    pub fn len(&self) -> usize {
        self.bytes.len()
    }

    /// The address of the element at `range.start`, after checking that all of `range` lies within.
    pub fn address<T: Pod>(&self, range: &Range<usize>) -> *mut T {
        assert!(range.start <= range.end && range.end <= self.len() / size_of::<T>(), "out of a buffer's bounds");
        self.mapping.as_mut_ptr().wrapping_add(self.bytes.start).cast::<T>().wrapping_add(range.start)
    }

    pub fn get<T: Pod>(&self, range: Range<usize>) -> &[T] {
        // SAFETY: the range is mapped, and whoever writes to it through `claim` promises that nobody reads it.
        unsafe { slice::from_raw_parts(self.address(&range), range.len()) }
    }

    pub fn get_mut<T: Pod>(&mut self, range: Range<usize>) -> &mut [T] {
        // SAFETY: `self` is borrowed exclusively.
        unsafe { self.claim(range) }
    }

    /// One task's part of a region that several write.
    ///
    /// # Safety
    /// Nothing else reads or writes `range` while the result lives.
    #[expect(clippy::mut_from_ref, reason = "the caller promises exclusive access")]
    pub unsafe fn claim<T: Pod>(&self, range: Range<usize>) -> &mut [T] {
        // SAFETY: the range is mapped, and the caller has it alone.
        unsafe { slice::from_raw_parts_mut(self.address(&range), range.len()) }
    }
}

impl Deref for Region {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        self.get(0..self.len())
    }
}

impl DerefMut for Region {
    fn deref_mut(&mut self) -> &mut [u8] {
        self.get_mut(0..self.len())
    }
}

/// Places matrices side by side, so that small ones share huge pages. A mapping goes when its last region does.
#[derive(Default)]
pub struct Arena {
    mapping: Weak<MmapRaw>,
    free: Range<usize>,
}

impl Arena {
    pub fn take(&mut self, bytes: usize) -> Result<Region> {
        if bytes > ARENA_BYTES / 2 {
            return Region::new(bytes, "weights");
        }
        let mapping = match self.mapping.upgrade().filter(|_| bytes <= self.free.len()) {
            Some(mapping) => mapping,
            None => {
                let fresh = Region::new(ARENA_BYTES, "weights")?;
                *self = Self { mapping: Arc::downgrade(&fresh.mapping), free: fresh.bytes };
                fresh.mapping
            }
        };
        let start = self.free.start;
        self.free.start += bytes.next_multiple_of(LINE);
        Ok(Region { mapping, bytes: start..start + bytes })
    }
}

/// One thread's working memory. It grows to the largest need and is then reused.
#[derive(Default)]
pub struct Scratch(Vec<Line>);

#[derive(Clone, Copy, Pod, bytemuck::Zeroable)]
#[repr(C, align(64))]
struct Line([f32; LINE / 4]);

impl Scratch {
    /// Slices of these lengths, each aligned to a cache line. They hold whatever earlier tasks left.
    pub fn split<const N: usize>(&mut self, lengths: [usize; N]) -> [&mut [f32]; N] {
        let lines = |length: usize| length.div_ceil(LINE / 4);
        let needed = lengths.into_iter().map(lines).sum();
        if self.0.len() < needed {
            self.0.resize(needed, bytemuck::Zeroable::zeroed());
        }
        let mut rest = self.0.as_mut_slice();
        lengths.map(|length| {
            let part = rest.split_off_mut(..lines(length)).expect("the scratch has just grown to fit");
            &mut bytemuck::cast_slice_mut(part)[..length]
        })
    }
}
