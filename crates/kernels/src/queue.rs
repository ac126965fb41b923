//! Picks that wait to be collected, for the back ends that have them on the host at once.

use std::borrow::Cow;

use crate::sampling::{Pick, SampleBatch};

#[derive(Default)]
pub(crate) struct PickQueue {
    /// Step by step, and row by row.
    pub picks: Vec<Pick>,
}

impl PickQueue {
    /// Replaces `tokens` by the last step's picks.
    pub fn feed(&self, tokens: &mut [u32]) {
        let last = &self.picks[self.picks.len() - tokens.len()..];
        tokens.iter_mut().zip(last).for_each(|(token, pick)| *token = token_of(pick));
    }

    /// What the `first` step's requests have become with the picks since.
    pub fn advance<'a>(&self, first: &'a SampleBatch) -> Cow<'a, SampleBatch> {
        let mut requests = Cow::Borrowed(first);
        for (pick, index) in self.picks.iter().zip((0..first.rows.len()).cycle()) {
            let requests = requests.to_mut();
            let row = requests.rows[index].clone();
            requests.rows[index] = requests.row_after(&row, token_of(pick));
        }
        requests
    }

    pub fn collect(&mut self, picks: &mut Vec<Pick>) {
        picks.clear();
        picks.append(&mut self.picks);
    }
}

fn token_of(pick: &Pick) -> u32 {
    pick.as_ref().map_or(0, |picked| picked.token)
}
