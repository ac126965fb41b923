//! The log-probabilities of tokens that a request names.

use rekindle_kernels::sampling::{SampleResult, SampledToken};
use rekindle_kernels::{Backend, Result};

/// Adds the [`Step::candidates`](crate::Step::candidates) to their rows' sampled tokens.
///
/// A log-probability is its logit less a constant of the row, which the sampled token gives away. So only these few
/// logits leave the device.
pub(crate) fn report<B: Backend>(
    backend: &mut B,
    logits: &B::Floats,
    candidates: &[[u32; 2]],
    samples: &mut [SampleResult],
) -> Result<()> {
    if candidates.is_empty() {
        return Ok(());
    }
    let sampled = |row: u32| [row, samples[row as usize].as_ref().map_or(0, |sampled| sampled.token)];
    let places: Vec<_> = candidates.iter().flat_map(|&place| [place, sampled(place[0])]).collect();
    let values = backend.read_at(logits, &places)?;
    for (&[row, token], [logit, sampled_logit]) in candidates.iter().zip(values.as_chunks().0) {
        if let Ok(SampledToken { logprobs: Some(logprobs), .. }) = &mut samples[row as usize] {
            logprobs.top.push((token, logit - sampled_logit + logprobs.chosen));
        }
    }
    Ok(())
}
