//! The trials, summed up for each family and condition, and set against the whole text and the whole KV.

use rekindle_engine::Model;
use serde::Serialize;

use super::conditions::{Condition, IN_MEMORY, TEXT, WHOLE_KV};
use super::task::{Family, Plan};
use super::trial::{Answer, Payload, Trial};
use crate::method::{self, Ratio, share_interval};

#[derive(Serialize)]
pub(super) struct Summary {
    #[serde(flatten)]
    pub row: CsvRow,
    /// Its quality over that of the whole KV, or else of the whole text.
    pub relative_quality: Option<Ratio>,
    /// The whole KV's payload over its own.
    pub times_smaller: Option<f64>,
    #[serde(flatten)]
    pub against_text: Option<AgainstText>,
    /// For a condition that loses nothing, the answers whose tokens differ from those of the whole text.
    pub differing_answers: Option<usize>,
}

/// A line of `handoff.csv`.
#[derive(Clone, Serialize)]
pub(super) struct CsvRow {
    pub family: String,
    pub pair: String,
    pub condition: String,
    pub method: String,
    pub access: &'static str,
    pub n: usize,
    pub n_docs: usize,
    pub quality: f64,
    pub q_lo: Option<f64>,
    pub q_hi: Option<f64>,
    pub success_rate: f64,
    pub payload_bytes_median: f64,
    pub cache_bytes_median: Option<f64>,
    pub cold_ms_p50: f64,
    pub warm_ms_p50: f64,
    pub amortized_ms_p50: f64,
    pub ttft_ms_p50: f64,
    pub peak_decode_mem_median: f64,
    pub fetched_bytes_mean: f64,
}

#[derive(Serialize)]
pub(super) struct AgainstText {
    pub first_token_speedup: Ratio,
    /// The time of packing over that of the first token from the text.
    pub packing_prefills: Ratio,
    /// Over a slower link, the text gives the first token sooner.
    pub break_even_bits_per_second: Option<f64>,
}

fn mean(trials: &[&Trial], value: impl Fn(&Answer) -> f64) -> f64 {
    method::mean(&Vec::from_iter(trials.iter().flat_map(|trial| &trial.answers).map(value)))
}

fn median(trials: &[&Trial], value: impl Fn(&Payload) -> f64) -> f64 {
    method::median(&Vec::from_iter(trials.iter().flat_map(|trial| &trial.payloads).map(value)))
}

type Measure = fn(&[&Trial]) -> f64;

const QUALITY: Measure = |trials| mean(trials, |answer| answer.right.into());
const BYTES: Measure = |trials| median(trials, |payload| payload.bytes as f64);
const FIRST_TOKEN: Measure = |trials| median(trials, |payload| payload.first_token_ms);
const PACKING: Measure = |trials| median(trials, |payload| payload.packing_ms);

/// The questions on one document are not independent, so intervals count documents.
fn by_document(trials: &[&Trial], measure: Measure) -> Vec<f64> {
    trials.chunks(1).map(measure).collect()
}

/// `trials` are in the order of the families, then of their documents, and then of the conditions.
pub(super) fn summarize(models: [&Model; 2], plan: &Plan, families: &[Family], trials: &[Trial]) -> Vec<Summary> {
    let name = |model: &Model| {
        let last_part = model.name.trim_end_matches('/').rsplit('/').next().unwrap_or_default();
        format!("{last_part}-{}", model.storage.name)
    };
    let (pair, conditions) = (models.map(name).join("->"), &plan.conditions);
    let mut summaries = Vec::new();
    for (family, trials) in families.iter().zip(trials.chunks(plan.documents * conditions.len())) {
        let of = |index: usize| trials.iter().skip(index).step_by(conditions.len()).collect::<Vec<_>>();
        let named = |name: &str| conditions.iter().position(|condition| condition.name == name).map(of);
        let (text, whole_kv) = (named(TEXT), named(WHOLE_KV).or_else(|| named(IN_MEMORY)));
        for (index, condition) in conditions.iter().enumerate() {
            let row = CsvRow::new(&family.name, &pair, condition, &of(index));
            summaries.push(Summary::new(row, condition, &of(index), text.as_deref(), whole_kv.as_deref()));
        }
    }
    summaries
}

impl CsvRow {
    fn new(family: &str, pair: &str, condition: &Condition, trials: &[&Trial]) -> Self {
        let n: usize = trials.iter().map(|trial| trial.answers.len()).sum();
        let questions_a_payload = n as f64 / trials.iter().map(|trial| trial.payloads.len()).sum::<usize>() as f64;
        let interval = share_interval(&by_document(trials, QUALITY), n / trials.len());
        Self {
            family: family.to_owned(),
            pair: pair.to_owned(),
            condition: condition.name.clone(),
            method: condition.code().to_owned(),
            access: condition.access(),
            n,
            n_docs: trials.len(),
            quality: QUALITY(trials),
            q_lo: interval.map(|ends| ends[0]),
            q_hi: interval.map(|ends| ends[1]),
            success_rate: mean(trials, |answer| answer.ended.into()),
            payload_bytes_median: BYTES(trials),
            cache_bytes_median: condition.sends_kv().then(|| median(trials, |sent| sent.kv_bytes.unwrap_or(0) as f64)),
            cold_ms_p50: median(trials, |sent| sent.packing_ms + sent.answer_ms),
            warm_ms_p50: median(trials, |sent| sent.answer_ms),
            amortized_ms_p50: median(trials, |sent| sent.packing_ms / questions_a_payload + sent.answer_ms),
            ttft_ms_p50: FIRST_TOKEN(trials),
            peak_decode_mem_median: median(trials, |sent| sent.memory_bytes as f64),
            fetched_bytes_mean: mean(trials, |answer| answer.fetched_bytes as f64),
        }
    }
}

impl Summary {
    fn new(
        row: CsvRow,
        condition: &Condition,
        own: &[&Trial],
        text: Option<&[&Trial]>,
        whole_kv: Option<&[&Trial]>,
    ) -> Self {
        let against_text = |text| {
            let (more_bytes, seconds_saved) = (BYTES(own) - BYTES(text), (FIRST_TOKEN(text) - FIRST_TOKEN(own)) / 1e3);
            let from_text = by_document(text, FIRST_TOKEN);
            AgainstText {
                first_token_speedup: Ratio::of_times(&from_text, &by_document(own, FIRST_TOKEN)),
                packing_prefills: Ratio::of_times(&by_document(own, PACKING), &from_text),
                break_even_bits_per_second: (condition.sends_kv() && seconds_saved > 0.0)
                    .then(|| 8.0 * more_bytes / seconds_saved),
            }
        };
        let differing = |text: &[&Trial]| {
            let [own, text] = [own, text].map(|trials| trials.iter().flat_map(|trial| &trial.answers));
            own.zip(text).filter(|(own, text)| own.tokens != text.tokens).count()
        };
        let lossless = condition.name != TEXT && condition.recipe.as_ref().is_some_and(|recipe| recipe.is_lossless());
        Self {
            relative_quality: whole_kv.or(text).filter(|whole| QUALITY(whole) > 0.0).map(|whole| {
                Ratio::of_shares(&by_document(own, QUALITY), &by_document(whole, QUALITY), row.n / row.n_docs)
            }),
            times_smaller: whole_kv.filter(|_| condition.sends_kv()).map(|whole| BYTES(whole) / BYTES(own)),
            against_text: text.map(against_text),
            differing_answers: text.filter(|_| lossless).map(differing),
            row,
        }
    }
}
