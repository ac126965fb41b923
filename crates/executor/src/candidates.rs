//! The log-probabilities of tokens that a request names.

use rekindle_kernels::sampling::{Pick, Picked};
use rekindle_kernels::{Backend, Result};

/// Adds the [`Step::candidates`](crate::Step::candidates) to their rows' picks.
///
/// A log-probability is its logit less a constant of the row, which the picked token gives away. So only these few
/// logits leave the device.
pub(crate) fn report<B: Backend>(
    backend: &mut B,
    logits: &B::Floats,
    candidates: &[[u32; 2]],
    picks: &mut [Pick],
) -> Result<()> {
    if candidates.is_empty() {
        return Ok(());
    }
    let picked = |row: u32| [row, picks[row as usize].as_ref().map_or(0, |picked| picked.token)];
    let places: Vec<_> = candidates.iter().flat_map(|&place| [place, picked(place[0])]).collect();
    let values = backend.read_at(logits, &places)?;
    for (&[row, token], [logit, picked_logit]) in candidates.iter().zip(values.as_chunks().0) {
        if let Ok(Picked { logprobs: Some(logprobs), .. }) = &mut picks[row as usize] {
            logprobs.top.push((token, logit - picked_logit + logprobs.chosen));
        }
    }
    Ok(())
}
