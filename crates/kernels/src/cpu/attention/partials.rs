//! Attention's results so far: in a task's own memory, or where the parts of a split task leave them.

use std::ops::Range;

use super::super::memory::Region;
use super::plan::MAX_PARTIALS;
use super::softmax::Softmax;
use crate::Result;

/// For each of some queries, its weighted sum of values and the softmax that will normalize it.
pub struct States<'a> {
    pub values: &'a mut [f32],
    pub softmaxes: &'a mut [Softmax],
    width: usize,
}

impl<'a> States<'a> {
    pub fn new(values: &'a mut [f32], softmaxes: &'a mut [Softmax]) -> Self {
        Self { width: values.len() / softmaxes.len(), values, softmaxes }
    }

    pub fn part(&mut self, queries: Range<usize>) -> States<'_> {
        let values = &mut self.values[queries.start * self.width..queries.end * self.width];
        States { values, softmaxes: &mut self.softmaxes[queries], width: self.width }
    }

    pub fn each(&mut self) -> impl Iterator<Item = (&mut Softmax, &mut [f32])> {
        self.softmaxes.iter_mut().zip(self.values.chunks_exact_mut(self.width))
    }
}

/// Space for [`MAX_PARTIALS`] states.
pub struct Partials {
    values: Region,
    softmaxes: Region,
    width: usize,
}

impl Partials {
    /// For values of this `width`, in the memory of the `earlier` ones if that is large enough.
    pub fn reusing(earlier: Option<Self>, width: usize) -> Result<Self> {
        let bytes = MAX_PARTIALS * width * size_of::<f32>();
        match earlier.filter(|earlier| earlier.values.len() >= bytes) {
            Some(earlier) => Ok(Self { width, ..earlier }),
            None => {
                let softmaxes = Region::new(MAX_PARTIALS * size_of::<Softmax>(), "attention")?;
                Ok(Self { values: Region::new(bytes, "attention")?, softmaxes, width })
            }
        }
    }

    /// # Safety
    /// Nothing else reads or writes these states while the result lives.
    pub unsafe fn claim(&self, states: Range<usize>) -> States<'_> {
        let values = states.start * self.width..states.end * self.width;
        // SAFETY: the caller's promise.
        unsafe {
            States { values: self.values.claim(values), softmaxes: self.softmaxes.claim(states), width: self.width }
        }
    }
}
