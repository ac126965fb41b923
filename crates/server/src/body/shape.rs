//! The limits on the nesting and the number of values in JSON.

use crate::wire::Nesting;

const MAX_DEPTH: usize = 64;
/// A parsed value takes up to 50 times the memory of its text, so the size of the body is no limit by itself.
const MAX_VALUES: usize = 1 << 20;

/// Refuses JSON that is nested too deeply or has too many values, before any of it is built.
#[derive(Default)]
pub struct ShapeLimit {
    /// In all the texts that were checked.
    values: usize,
    nesting: Nesting,
}

impl ShapeLimit {
    /// Checks one more whole text.
    pub fn check(&mut self, json: &[u8]) -> Result<(), String> {
        self.nesting = Nesting::default();
        self.take(json)
    }

    /// Checks the next piece of a text.
    pub(super) fn take(&mut self, piece: &[u8]) -> Result<(), String> {
        for &byte in piece {
            self.values += usize::from(self.nesting.take(byte) && matches!(byte, b',' | b'[' | b'{'));
            if self.nesting.depth > MAX_DEPTH {
                return Err(format!("is nested more than {MAX_DEPTH} levels deep"));
            }
            if self.values > MAX_VALUES {
                return Err(format!("has more than {MAX_VALUES} values"));
            }
        }
        Ok(())
    }
}
