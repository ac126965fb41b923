//! The plot of `bench speed`: against the peers if there were any, and otherwise against the ceilings.

use super::results::{Comparison, Measured, Results};
use crate::method::Times;
use crate::report::{Bars, Series};

pub(super) fn chart(results: &Results) -> Bars {
    let rows = |is_shown: fn(&Measured) -> bool| Vec::from_iter(results.measured.iter().filter(|row| is_shown(row)));
    let (with_peers, with_ceilings) = (rows(|row| row.times.len() > 1), rows(|row| row.cost.is_some()));
    if !with_peers.is_empty() {
        let to_strongest = |row: &Measured, side: &Times| {
            row.times[1..].iter().map(|peer| peer.over(side).ratio).fold(f64::INFINITY, f64::min)
        };
        bars("times as fast as the strongest peer", 1.0, &with_peers, to_strongest)
    } else if !with_ceilings.is_empty() {
        let percent = |row: &Measured, side: &Times| 100.0 * row.ceiling_share(side, results.ceilings).unwrap_or(0.0);
        bars("% of the ceiling measured in this run", 100.0, &with_ceilings, percent)
    } else if !results.measured.is_empty() {
        bars("tokens/s", 1.0, &rows(|_| true), Measured::tokens_per_second)
    } else {
        let bar = |one: &Comparison| Some((one.ratio.ratio, format!("{:.1} tokens/s", one.on.tokens_per_second)));
        let series = vec![Series { name: "Rekindle".into(), bars: results.drafting.iter().map(bar).collect() }];
        let groups = results.drafting.iter().map(|one| one.name.clone()).collect();
        Bars { axis: "times as fast as without drafting", full_scale: 1.0, groups, series }
    }
}

fn bars(axis: &'static str, full_scale: f64, rows: &[&Measured], length: impl Fn(&Measured, &Times) -> f64) -> Bars {
    let mut series: Vec<Series> = Vec::new();
    for (group, row) in rows.iter().enumerate() {
        for side in &row.times {
            let index = series.iter().position(|known| known.name == side.name).unwrap_or_else(|| {
                series.push(Series { name: side.name.clone(), bars: vec![None; rows.len()] });
                series.len() - 1
            });
            let label = format!("{:.1} tokens/s", row.tokens_per_second(side));
            series[index].bars[group] = Some((length(row, side), label));
        }
    }
    Bars { axis, full_scale, groups: rows.iter().map(|row| row.name.clone()).collect(), series }
}
