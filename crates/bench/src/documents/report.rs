//! The report of `bench documents`.

use rekindle_chat::NOTHING_FOUND;
use serde_json::{Value, json};

use super::answering::{FirstToken, Outcome, Way};
use super::{Plan, Timing};
use crate::method::{Ratio, bracketed, mean, median, share_interval};
use crate::report::{Bars, Report, Row, Series, Subject, Table};

const WAYS: [(Way, &str); 3] =
    [(Way::RightFile, "the right file"), (Way::Pasted, "pasted passages"), (Way::Sections, "sections")];

/// `scored` follows `WAYS`.
pub(super) fn report(subject: Subject, plan: &Plan, scored: [Vec<Outcome>; 3], timings: [Timing; 2]) -> Report {
    let (files, questions) = (plan.files.files().len(), plan.scored.len());
    let per_file = questions / files;
    let shares = |outcomes: &[Outcome], holds: fn(&Outcome) -> bool| {
        let share = |of_file: &[Outcome]| of_file.iter().filter(|it| holds(it)).count() as f64 / per_file as f64;
        Vec::from_iter(outcomes.chunks(per_file).map(share))
    };
    let with_interval = |shares: &[f64]| format!("{:.3}{}", mean(shares), bracketed(share_interval(shares, per_file)));
    let of_sections = shares(&scored[2], |outcome| outcome.is_right);

    let (mut rows, mut ways, mut bars) = (Vec::new(), Vec::new(), Vec::new());
    for ((way, name), outcomes) in WAYS.into_iter().zip(&scored) {
        let (right, right_file) = (shares(outcomes, |it| it.is_right), shares(outcomes, |it| it.has_right_file));
        let ratio = (way != Way::Sections).then(|| Ratio::of_shares(&of_sections, &right, per_file));
        rows.push(
            Row::new("answers from", name)
                .cell("accuracy", with_interval(&right))
                .optional("sections against it", ratio)
                .cell("right file among the sources", with_interval(&right_file)),
        );
        bars.push(Some((mean(&right), with_interval(&right))));
        ways.push(json!({
            "way": way,
            "accuracy": mean(&right),
            "accuracy_interval_95": share_interval(&right, per_file),
            "sections_against_it": ratio,
            "right_file": mean(&right_file),
            "answers": outcomes,
        }));
    }

    let not_found = scored[2].iter().filter(|outcome| outcome.answer == NOTHING_FOUND).count();
    let mut notes = vec![
        format!("{questions} questions on {files} files with {} sections.", plan.files.section_ids().len()),
        format!("Nothing was found for {not_found} of them."),
        "In brackets are 95% intervals, which count whole files.".to_owned(),
    ];
    let [in_this_process, in_new_processes] = &timings;
    let (first_tokens, timing_notes): (Vec<_>, Vec<_>) = [
        first_token("in the process that read them", in_this_process, |time| time.seconds),
        first_token("in a new process, once it has loaded the model", in_new_processes, |time| time.seconds),
        first_token("in a new process, from its start", in_new_processes, |time| time.since_start.unwrap_or_default()),
    ]
    .into_iter()
    .unzip();
    notes.extend(timing_notes);

    let figures = json!({
        "seed": plan.seed,
        "files": files,
        "questions": questions,
        "nothing_found": not_found,
        "first_token": first_tokens,
        "ways": ways,
    });
    let groups = WAYS.map(|(_, name)| name.to_owned()).into();
    let chart =
        Bars { axis: "accuracy", full_scale: 1.0, groups, series: vec![Series { name: subject.model.clone(), bars }] };
    Report::new(subject, figures, Table::of(rows), notes, chart)
}

fn first_token(place: &str, Timing { sections, pasted }: &Timing, seconds: fn(&FirstToken) -> f64) -> (Value, String) {
    let seconds = [sections, pasted].map(|side| Vec::from_iter(side.iter().map(seconds)));
    let tokens = [sections, pasted].map(|side| mean(&Vec::from_iter(side.iter().map(|it| it.tokens_read as f64))));
    let (ratio, [ours, theirs]) =
        (Ratio::of_times(&seconds[1], &seconds[0]), seconds.each_ref().map(|side| median(side)));
    let note = format!(
        "With the sections cached, {place}, the first token comes after {ours:.2} s and {:.0} tokens read; from pasted \
         passages after {theirs:.2} s and {:.0}. That is {ratio} sooner.",
        tokens[0], tokens[1]
    );
    let side = |at: usize| json!({"seconds": seconds[at], "mean_tokens_read": tokens[at]});
    (json!({"where": place, "sections": side(0), "pasted": side(1), "sooner": ratio}), note)
}
