//! The results of `bench exact`.

use anyhow::{Result, bail};
use serde::Serialize;

use super::conditions::Counters;
use super::requests::Requests;
use crate::method::Difference;
use crate::report::{Bars, Chart, Report, Series, Subject, Table, megabytes};

#[derive(Serialize)]
pub struct Results {
    #[serde(flatten)]
    subject: Subject,
    exact: bool,
    prompt_lengths: Vec<usize>,
    /// In each condition.
    requests: usize,
    /// In each reply.
    tokens: usize,
    peak_bytes: Option<u64>,
    /// The first is the baseline.
    conditions: Vec<Outcome>,
}

#[derive(Serialize)]
pub(super) struct Outcome {
    pub name: String,
    pub hardware: String,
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

impl Results {
    pub(super) fn new(
        subject: Subject,
        requests: &Requests,
        peak_bytes: Option<u64>,
        conditions: Vec<Outcome>,
    ) -> Self {
        Self {
            subject,
            exact: conditions.iter().all(|outcome| outcome.differences.is_empty()),
            prompt_lengths: requests.prompts.iter().map(Vec::len).collect(),
            requests: requests.count(),
            tokens: requests.tokens,
            peak_bytes,
            conditions,
        }
    }
}

impl Report for Results {
    const NAME: &str = "exact";

    fn subject(&self) -> &Subject {
        &self.subject
    }

    fn table(&self) -> Table {
        let row = |(index, Outcome { name, identical, counters, .. }): (usize, &Outcome)| {
            let identical = if index == 0 { "baseline".into() } else { format!("{identical} of {}", self.requests) };
            let counts = [counters.steps, counters.cached_tokens, counters.preemptions, counters.accepted_tokens]
                .map(|count| count.to_string());
            [name.clone(), identical].into_iter().chain(counts).collect()
        };
        let headings = ["condition", "identical replies", "steps", "cached tokens", "preemptions", "accepted"];
        Table {
            headings: headings.map(String::from).into(),
            rows: self.conditions.iter().enumerate().map(row).collect(),
        }
    }

    fn notes(&self) -> Vec<String> {
        let (prompts, longest, tokens) = (self.prompt_lengths.len(), self.prompt_lengths[0], self.tokens);
        let mut notes =
            vec![format!("Prompts: {prompts} of up to {longest} tokens, greedy and seeded, with replies of {tokens}.")];
        notes.extend(self.peak_bytes.map(|bytes| format!("Peak host memory: {}.", megabytes(bytes as f64))));
        notes.push(match self.verdict() {
            Ok(()) => "Verdict: exact in every token and every log-probability bit.".into(),
            Err(difference) => format!("Verdict: {difference}."),
        });
        notes
    }

    /// An error that names the first difference, if there is any.
    fn verdict(&self) -> Result<()> {
        for Outcome { name, differences, .. } in &self.conditions {
            if let Some(Mismatch { prompt, sampling, difference }) = differences.first() {
                bail!("not exact: under \"{name}\", the {sampling} reply to prompt {prompt} differs: {difference}");
            }
        }
        Ok(())
    }

    fn chart(&self) -> impl Chart {
        let compared = &self.conditions[1..];
        let series = |sampling: &str| {
            let bar = |outcome: &Outcome| {
                let prompts = self.prompt_lengths.len();
                let identical = prompts - outcome.differences.iter().filter(|wrong| wrong.sampling == sampling).count();
                Some((100.0 * identical as f64 / prompts as f64, format!("{identical} of {prompts}")))
            };
            Series { name: sampling.into(), bars: compared.iter().map(bar).collect() }
        };
        Bars {
            axis: "% of replies identical to the same request alone and cold",
            full_scale: 100.0,
            groups: compared.iter().map(|outcome| outcome.name.clone()).collect(),
            series: ["greedy", "seeded"].map(series).into(),
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn one_difference_fails_the_run_and_is_located() {
        let outcome = |name: &str, differences: Vec<_>| Outcome {
            name: name.into(),
            hardware: "h".into(),
            identical: 4 - differences.len(),
            counters: Counters::default(),
            differences,
        };
        let outcomes =
            vec![outcome("alone", vec![]), outcome("batched", vec![Mismatch::new(3, Difference::Logprobs(5))])];
        let subject = Subject::named("m", "h");
        let results = Results::new(subject, &Requests { prompts: vec![vec![1], vec![2]], tokens: 8 }, None, outcomes);

        let message = results.verdict().unwrap_err().to_string();
        assert!(message.contains("\"batched\", the seeded reply to prompt 1"), "{message}");
        let report: Value = serde_json::from_str(&results.json().unwrap()).unwrap();
        assert_eq!(report["exact"], false);
        let located = json!([{ "prompt": 1, "sampling": "seeded", "kind": "logprobs", "position": 5 }]);
        assert_eq!(report["conditions"][1]["differences"], located);
        assert!(results.summary().contains("3 of 4"));
    }
}
