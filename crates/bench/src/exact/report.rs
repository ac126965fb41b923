//! The results of `bench exact`.

use serde::Serialize;
use serde_json::json;

use super::conditions::Counters;
use super::requests::Requests;
use crate::method::{Difference, PeakMemory};
use crate::report::{Bars, Report, Row, Series, Subject, Table, peak_memory_note};

#[derive(Serialize)]
pub(super) struct Outcome {
    pub name: String,
    pub hardware: String,
    /// Later conditions with the same prompts are compared with this one.
    pub is_baseline: bool,
    pub identical: usize,
    #[serde(flatten)]
    pub counters: Counters,
    pub differences: Vec<Mismatch>,
}

#[derive(Serialize)]
pub(super) struct Mismatch {
    prompt: usize,
    sampling: &'static str,
    #[serde(flatten)]
    difference: Difference,
}

impl Mismatch {
    pub fn new(request: usize, difference: Difference) -> Self {
        let (prompt, seeded) = Requests::identify(request);
        Self { prompt, sampling: if seeded { "seeded" } else { "greedy" }, difference }
    }
}

/// `shared_tokens` is the length of the longest shared prefix, and `tokens` that of each reply.
pub(super) fn report(
    subject: Subject,
    prompt_lengths: &[usize],
    shared_tokens: usize,
    tokens: usize,
    outcomes: &[Outcome],
) -> Report {
    let failure = outcomes.iter().find_map(|Outcome { name, differences, .. }| {
        let Mismatch { prompt, sampling, difference } = differences.first()?;
        Some(format!("not exact: under \"{name}\", the {sampling} reply to prompt {prompt} differs: {difference}"))
    });
    let (prompts, requests, peak_bytes) = (prompt_lengths.len(), outcomes[0].identical, PeakMemory::default().bytes());
    let figures = json!({
        "exact": failure.is_none(),
        "prompt_lengths": prompt_lengths,
        "shared_tokens": shared_tokens,
        "requests": requests,
        "tokens": tokens,
        "peak_bytes": peak_bytes,
        "conditions": outcomes,
    });
    let table = Table::of(outcomes.iter().map(|Outcome { name, is_baseline, identical, counters, .. }| {
        Row::new("condition", name)
            .cell(
                "identical replies",
                if *is_baseline { "baseline".into() } else { format!("{identical} of {requests}") },
            )
            .cell("steps", counters.steps)
            .cell("cached tokens", counters.cached_tokens)
            .cell("preemptions", counters.preemptions)
            .cell("accepted", counters.accepted_tokens)
    }));
    let longest = prompt_lengths[0];
    let mut notes =
        vec![format!("Prompts: {prompts} of up to {longest} tokens, greedy and seeded, with replies of {tokens}.")];
    notes.push(format!("Shared prefixes: up to {shared_tokens} tokens before the same prompts."));
    let compared = Vec::from_iter(outcomes.iter().filter(|outcome| !outcome.is_baseline));
    notes.extend(peak_memory_note(peak_bytes));
    let verdict = failure.as_deref().unwrap_or("exact in every token and every log-probability bit");
    notes.push(format!("Verdict: {verdict}."));
    Report { failure, ..Report::new(subject, figures, table, notes, chart(prompts, &compared)) }
}

fn chart(prompts: usize, compared: &[&Outcome]) -> Bars {
    let series = |sampling: &str| {
        let bar = |outcome: &&Outcome| {
            let identical = prompts - outcome.differences.iter().filter(|wrong| wrong.sampling == sampling).count();
            Some((100.0 * identical as f64 / prompts as f64, format!("{identical} of {prompts}")))
        };
        Series { name: sampling.into(), bars: compared.iter().map(bar).collect() }
    };
    Bars {
        axis: "% of replies identical to the same request alone",
        full_scale: 100.0,
        groups: compared.iter().map(|outcome| outcome.name.clone()).collect(),
        series: ["greedy", "seeded"].map(series).into(),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::Value;

    use super::*;

    #[test]
    fn one_difference_fails_the_run_and_is_located() {
        let outcome = |name: &str, differences: Vec<_>| Outcome {
            name: name.into(),
            hardware: "h".into(),
            is_baseline: name == "alone",
            identical: 4 - differences.len(),
            counters: Counters::default(),
            differences,
        };
        let outcomes = [outcome("alone", vec![]), outcome("batched", vec![Mismatch::new(3, Difference::Logprobs(5))])];
        let results = report(Subject::named("m", "h"), &[1, 1], 0, 8, &outcomes);

        let message = results.verdict().unwrap_err().to_string();
        assert!(message.contains("\"batched\", the seeded reply to prompt 1"), "{message}");
        let report: Value = serde_json::from_str(&results.json()).unwrap();
        assert_eq!(report["exact"], false);
        let located = json!([{ "prompt": 1, "sampling": "seeded", "kind": "logprobs", "position": 5 }]);
        assert_eq!(report["conditions"][1]["differences"], located);
        assert!(results.summary().contains("3 of 4"));
    }
}
