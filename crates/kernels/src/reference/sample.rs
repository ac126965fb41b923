//! The steps of [`crate::sampling`], with a full sort.

use crate::sampling::{
    Fault, Logprobs, SampleBatch, SampleResult, SampleRow, SampledToken, discount, gumbel, ratio_noise, weight,
};
use crate::selection::Drawn;

pub fn sample_row(logits: &[f32], row: &SampleRow, batch: &SampleBatch) -> SampleResult {
    if logits.iter().any(|&logit| logit.is_nan() || logit == f32::INFINITY) {
        return Err(Fault::NotFinite);
    }
    let token = match row.forced {
        Some(token) => token,
        None => draw(&adjusted(logits, row, batch), row, row.draft.map(|index| &batch.drafts[index]))?,
    };
    Ok(SampledToken { token, logprobs: row.logprobs.map(|count| logprobs(logits, token, count)) })
}

fn adjusted(logits: &[f32], row: &SampleRow, batch: &SampleBatch) -> Vec<f32> {
    let mut logits = logits.to_vec();
    for adjustment in &batch.adjustments[row.adjustments.clone()] {
        let logit = &mut logits[adjustment.token as usize];
        *logit = adjustment.apply(*logit);
    }
    if let Some(start) = row.mask {
        for (token, logit) in logits.iter_mut().enumerate() {
            if batch.masks[start + token / 32] & (1 << (token % 32)) == 0 {
                *logit = f32::NEG_INFINITY;
            }
        }
    }
    logits
}

/// Tokens and their logits, best first. The sort is stable, so ties keep their rising ids.
fn ranking(logits: &[f32]) -> Vec<(u32, f32)> {
    let mut ranked: Vec<(u32, f32)> = (0..).zip(logits.iter().map(|logit| logit + 0.0)).collect();
    ranked.sort_by(|a, b| b.1.total_cmp(&a.1));
    ranked
}

fn draw(logits: &[f32], row: &SampleRow, draft: Option<&Drawn>) -> Result<u32, Fault> {
    let mut kept = ranking(logits);
    kept.retain(|(_, logit)| logit.is_finite());
    let &(first, best) = kept.first().ok_or(Fault::NothingAllowed)?;
    if row.temperature == 0.0 {
        return Ok(first);
    }
    kept.iter_mut().for_each(|(_, logit)| *logit = (*logit - best) / row.temperature);

    if row.top_k > 0 {
        kept.truncate(row.top_k as usize);
    }
    if row.top_p < 1.0 {
        let needed = f64::from(row.top_p) * kept.iter().map(|&(_, z)| weight(z)).sum::<u64>() as f64;
        let mut reached = 0;
        let last = kept.iter().position(|&(_, z)| {
            reached += weight(z);
            reached as f64 >= needed
        });
        kept.truncate(last.map_or(kept.len(), |last| last + 1));
    }
    kept.retain(|&(token, z)| token == first || z.exp() >= row.min_p);

    if let Some(draft) = draft {
        let total = kept.iter().map(|&(_, z)| weight(z)).sum::<u64>() as f64;
        let p = |z| weight(z) as f64 / total;
        let drafted = kept.iter().find(|&&(token, _)| token == draft.token).map_or(0.0, |&(_, z)| p(z));
        if ratio_noise(row.noise) * draft.probability(draft.token) < drafted {
            return Ok(draft.token);
        }
        kept.iter_mut().for_each(|(token, z)| *z += discount(p(*z), draft.probability(*token)));
        kept.retain(|(_, z)| z.is_finite());
    }
    let noisy = kept.iter().map(|&(token, z)| (token, z + gumbel(row.noise, token)));
    Ok(noisy.max_by(|a, b| a.1.total_cmp(&b.1).then(b.0.cmp(&a.0))).map_or(first, |(token, _)| token))
}

fn logprobs(logits: &[f32], token: u32, count: usize) -> Logprobs {
    let ranked = ranking(logits);
    let best = f64::from(ranked[0].1);
    let log_total = best + logits.iter().map(|&logit| (f64::from(logit) - best).exp()).sum::<f64>().ln();
    let logprob = |logit: f32| (f64::from(logit) - log_total) as f32;
    Logprobs {
        rank: None,
        chosen: logprob(logits[token as usize]),
        top: ranked.iter().take(count).map(|&(token, logit)| (token, logprob(logit))).collect(),
    }
}
