//! Which positions each head has kept.

use safetensors::Dtype;

use crate::file::container::{Container, Part};
use crate::file::header::KvHeader;
use crate::{Error, Result};

pub(super) const KEPT: &str = "kept";

pub(crate) struct Kept {
    heads: usize,
    positions: usize,
    /// For each head, a bit for each position from the lowest bit on, padded to whole bytes. `None` keeps all.
    bitmap: Option<Vec<u8>>,
}

impl Kept {
    pub fn all(heads: usize, positions: usize) -> Self {
        Self { heads, positions, bitmap: None }
    }

    /// Keeps these pairs of a head and a position.
    pub fn only(heads: usize, positions: usize, entries: impl Iterator<Item = (usize, usize)>) -> Self {
        let width = positions.div_ceil(8);
        let mut bitmap = vec![0; heads * width];
        entries.for_each(|(head, position)| bitmap[head * width + position / 8] |= 1 << (position % 8));
        let kept = Self { heads, positions, bitmap: Some(bitmap) };
        if kept.entries() == heads * positions { Self::all(heads, positions) } else { kept }
    }

    pub fn read(container: &Container, header: &KvHeader) -> Result<Self> {
        let (heads, positions) = (header.heads(), header.positions);
        if header.entries == heads * positions {
            return Ok(Self::all(heads, positions));
        }
        let bitmap = container.tensor(KEPT, Dtype::U8, &Self::shape(header))?;
        let marked: usize = bitmap.iter().map(|byte| byte.count_ones() as usize).sum();
        let kept = Self { heads, positions, bitmap: Some(bitmap.into()) };
        if marked != header.entries || kept.entries() != marked {
            return Err(Error::damaged("it marks other positions than it has keys for"));
        }
        Ok(kept)
    }

    pub fn part(&self, header: &KvHeader) -> Option<Part> {
        let bytes = self.bitmap.clone()?.into();
        Some(Part { name: KEPT.into(), dtype: Dtype::U8, shape: Self::shape(header).into(), bytes })
    }

    pub fn is_all(&self) -> bool {
        self.bitmap.is_none()
    }

    pub fn positions(&self) -> usize {
        self.positions
    }

    pub fn entries(&self) -> usize {
        self.lengths().sum()
    }

    pub fn lengths(&self) -> impl Iterator<Item = usize> {
        (0..self.heads).map(|head| if self.is_all() { self.positions } else { self.of(head).count() })
    }

    /// Rising.
    pub fn of(&self, head: usize) -> impl Iterator<Item = usize> {
        let bits = self.bitmap.as_ref().map(|bitmap| &bitmap[head * self.positions.div_ceil(8)..]);
        (0..self.positions)
            .filter(move |position| bits.is_none_or(|bits| bits[position / 8] >> (position % 8) & 1 == 1))
    }

    fn shape(header: &KvHeader) -> [usize; 3] {
        [header.layers, header.kv_heads, header.positions.div_ceil(8)]
    }
}
