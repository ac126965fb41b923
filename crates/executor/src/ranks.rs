//! Where a scored token stands among all tokens, which vLLM reports with a prompt's log-probabilities.

use rekindle_kernels::sampling::{SampleResult, SampledToken};
use rekindle_kernels::{Backend, Result};

/// Fills in the ranks of the [`Step::ranked`](crate::Step::ranked) rows, which ascend. It takes whole rows of logits
/// to the host, so it is done only on request.
pub(crate) fn report<B: Backend>(
    backend: &mut B,
    logits: &B::Floats,
    rows: &[usize],
    samples: &mut [SampleResult],
) -> Result<()> {
    let Some(&last) = rows.last() else { return Ok(()) };
    let values = backend.read(logits, last + 1)?;
    let vocab_size = values.len() / (last + 1);
    for &row in rows {
        if let Ok(SampledToken { token, logprobs: Some(logprobs) }) = &mut samples[row] {
            let (lower_ids, own_and_higher_ids) = values[row * vocab_size..][..vocab_size].split_at(*token as usize);
            let own = own_and_higher_ids[0];
            let ahead = lower_ids.iter().filter(|&&logit| logit >= own).count()
                + own_and_higher_ids.iter().filter(|&&logit| logit > own).count();
            logprobs.rank = Some(ahead + 1);
        }
    }
    Ok(())
}
