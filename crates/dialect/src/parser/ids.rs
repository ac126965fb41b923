//! Holds each call back until the start of its arguments has shown their spelling, which its id must tell.

use std::mem::take;

use super::piece::Piece;
use super::whole_json::{Scan, scan};
use crate::call_id::{Layout, Spelling, short_id};
use crate::json::Nesting;

/// About 16 tokens. It covers the first key and, in most calls, a value that may have an escape.
const SAMPLE_BYTES: usize = 64;

#[derive(Clone, Default)]
pub(super) struct CallIds {
    /// A call, and its arguments so far.
    waiting: Vec<Piece>,
    sample: String,
}

impl CallIds {
    /// The ids among `pieces` tell only what was known before their arguments.
    pub fn complete(&mut self, pieces: Vec<Piece>, is_last: bool) -> Vec<Piece> {
        let mut ready = Vec::new();
        for piece in pieces {
            match &piece {
                Piece::Arguments(text) if !self.waiting.is_empty() => self.sample.push_str(text),
                _ => self.release(&mut ready),
            }
            let waits = matches!(piece, Piece::Call { .. }) || !self.waiting.is_empty();
            if waits { self.waiting.push(piece) } else { ready.push(piece) }
        }
        let is_whole = || !matches!(scan(&self.sample, &mut Nesting::default()), Scan::Open);
        if is_last || self.sample.len() >= SAMPLE_BYTES || is_whole() {
            self.release(&mut ready);
        }
        ready
    }

    fn release(&mut self, ready: &mut Vec<Piece>) {
        if let Some(Piece::Call { id, .. }) = self.waiting.first_mut() {
            let (sample, known) = (take(&mut self.sample), Spelling::of_id(id).unwrap_or_default());
            let is_ascii = sample.is_ascii() && sample.replace("\\\\", "").contains("\\u");
            *id = Spelling { layout: Layout::of(&sample), is_ascii, ..known }.new_id(&short_id(id));
        }
        ready.append(&mut self.waiting);
    }
}
