//! `bench selector`: the last stage of a drafter on random weights, checked against the plain reference and timed.

use std::collections::BTreeMap;
use std::thread;
use std::time::Instant;

use anyhow::{Result, ensure};
use rekindle_engine::{Device, Options};
use rekindle_executor::Opened;
use rekindle_kernels::reference::{Reference, selector_edge_cases, upload};
use rekindle_kernels::sampling::NoiseKey;
use rekindle_kernels::selection::{Blocks, Chain, Draw, Selection, Vocabulary};
use rekindle_kernels::{Backend, Format, SamplingOps, Tensor};
use serde::Serialize;
use serde_json::json;

use crate::method::{median, percentile};
use crate::report::{Bars, Report, Row, Series, Subject, Table};

const BATCHES: usize = 4;
const DEPTHS: [usize; 2] = [4, 5];
const BLOCK_ROWS: usize = 5;
const ANCHORS: [u32; 2] = [0, 17];

#[derive(Debug, Clone, Copy)]
pub struct Plan {
    pub vocabulary: usize,
    pub rank: usize,
    pub replays: usize,
}

#[derive(Serialize)]
struct Measured {
    batch: usize,
    depth: usize,
    sampled_rows: usize,
    exact_position_checks: usize,
    graph_replays: usize,
    selector_median_ms: f64,
    selector_p95_ms: f64,
    /// Counting one reading of the Markov matrix for each position.
    bandwidth_share: f64,
}

pub fn run(options: &Options, plan: Plan) -> Result<Report> {
    match rekindle_executor::open(options, Format::Bf16)? {
        Opened::Cpu(cpu) => measure(*cpu, Device::Cpu, plan),
        Opened::Cuda(ordinal, gpu) => measure(*gpu, Device::Cuda(ordinal), plan),
    }
}

fn measure<B: Backend>(mut backend: B, device: Device, plan: Plan) -> Result<Report> {
    let (Plan { vocabulary: width, rank, replays }, rng) = (plan, &mut fastrand::Rng::with_seed(4104));
    let [w1, w2] = [(); 2].map(|()| normal(rng, width * rank, 1.0 / 8.0));
    let (values, tokens) = (normal(rng, BATCHES * BLOCK_ROWS * width, 1.0), Vec::from_iter(0..width as u32));
    let markov = Some([&w1, &w2].map(|values| Tensor::from_f32(values, rank)));
    // Two unequal shards: of 129,280 columns, the first gets 64,768.
    let vocabulary = Vocabulary { tokens: &tokens, shard_starts: &[width / 2 + (width / 16).min(128)], markov };
    let expected = oracle(vocabulary, &values)?;
    let (mut selector, logits) = (backend.selector(vocabulary)?, upload(&mut backend, &values, width)?);
    let read_bytes_per_second = backend.measure_ceilings()?.read_bandwidth;

    let mut rows = Vec::new();
    for (batch, depth, all_sampled) in
        (1..=BATCHES).flat_map(|b| DEPTHS.into_iter().flat_map(move |d| [(b, d, true), (b, d, false)]))
    {
        let (blocks, is_sampled) =
            (Blocks { rows: BLOCK_ROWS, positions: 0..depth }, |row: usize| all_sampled || row.is_multiple_of(2));
        let mut select = |anchor, round| {
            let chains: Vec<_> = (0..batch).map(|row| chain(row, is_sampled(row), anchor, round)).collect();
            backend.select(&mut selector, &logits, &blocks, &chains)
        };
        for (anchor, expected) in ANCHORS.into_iter().zip(&expected) {
            let wanted = (0..batch).flat_map(|row| &expected[row][usize::from(is_sampled(row))][..depth]);
            ensure!(select(anchor, 0)?.iter().eq(wanted), "batch {batch} at depth {depth} differs from the reference");
        }
        let mut time = |round| {
            let start = Instant::now();
            select(ANCHORS[0], round).map(|_| 1e3 * start.elapsed().as_secs_f64())
        };
        let times: Vec<f64> = (1..=replays as u64).map(&mut time).collect::<Result<_, _>>()?;
        let median = median(&times);
        rows.push(Measured {
            batch,
            depth,
            sampled_rows: (0..batch).filter(|&row| is_sampled(row)).count(),
            exact_position_checks: ANCHORS.len() * batch * depth,
            graph_replays: replays,
            selector_median_ms: median,
            selector_p95_ms: percentile(&times, 95.0),
            bandwidth_share: (depth * 2 * width * rank) as f64 / read_bytes_per_second / (median / 1e3),
        });
    }
    let subject = Subject::named(&format!("A Markov head of rank {rank} over {width} tokens"), &backend.describe());
    let edges = selector_edge_cases(&mut backend)?;
    Ok(report(subject.placed(Format::Bf16, device), plan, read_bytes_per_second, &rows, &edges))
}

fn report(subject: Subject, plan: Plan, bandwidth: f64, rows: &[Measured], edges: &BTreeMap<&str, bool>) -> Report {
    let figures = json!({
        "vocabulary": plan.vocabulary,
        "rank": plan.rank,
        "read_bytes_per_second": bandwidth,
        "rows": rows,
        "edges": edges,
    });
    let name = |row: &Measured| format!("{} × {}, {} sampled", row.batch, row.depth, row.sampled_rows);
    let table = Table::of(rows.iter().map(|row| {
        Row::new("batch × depth", name(row))
            .number("p50 ms", row.selector_median_ms, 3)
            .number("p95 ms", row.selector_p95_ms, 3)
            .percent("of bandwidth", Some(row.bandwidth_share))
    }));
    let failed = Vec::from_iter(edges.iter().filter(|(_, passed)| !**passed).map(|(name, _)| *name));
    let failure = (!failed.is_empty()).then(|| format!("these edge cases failed: {}", failed.join(", ")));
    let checks: usize = rows.iter().map(|row| row.exact_position_checks).sum();
    let notes = vec![
        format!("Ceiling: reading {:.1} GB/s.", bandwidth / 1e9),
        format!("Outputs: all {checks} checked positions equal the plain reference's."),
        format!("Verdict: {}.", failure.as_deref().unwrap_or("all five edge cases pass")),
    ];
    let bar = |row: &Measured| Some((100.0 * row.bandwidth_share, format!("{:.3} ms", row.selector_median_ms)));
    let chart = Bars {
        axis: "% of the read bandwidth measured in this run",
        full_scale: 100.0,
        groups: rows.iter().map(name).collect(),
        series: vec![Series { name: "Rekindle".into(), bars: rows.iter().map(bar).collect() }],
    };
    Report { failure, ..Report::new(subject, figures, table, notes, chart) }
}

fn chain(row: usize, sampled: bool, anchor: u32, round: u64) -> Chain {
    let noise = NoiseKey { seed: 4104 + row as u64, choice: 0, position: 100 };
    Chain { anchor, temperature: if sampled { 0.7 } else { 0.0 }, noise, draw: Draw::Ticket { round } }
}

/// What the reference selects for each anchor and row, greedily and sampled.
fn oracle(vocabulary: Vocabulary, logits: &[f32]) -> Result<Vec<Vec<[Vec<Selection>; 2]>>> {
    let selector = &Reference::new(Format::F32).selector(vocabulary)?;
    let rows: Vec<_> = logits.chunks(vocabulary.tokens.len()).map(<[f32]>::to_vec).collect();
    let of_anchor = |anchor| {
        thread::scope(|scope| {
            let start = |(row, block)| {
                [false, true].map(|sampled| scope.spawn(move || selector.chain(&chain(row, sampled, anchor, 0), block)))
            };
            let running: Vec<_> = rows.chunks(BLOCK_ROWS).enumerate().map(start).collect();
            running
                .into_iter()
                .map(|both| both.map(|thread| thread.join().expect("the reference does not panic")))
                .collect()
        })
    };
    Ok(ANCHORS.map(of_anchor).into())
}

/// Close to normally distributed, and exact in bf16.
fn normal(rng: &mut fastrand::Rng, count: usize, deviation: f32) -> Vec<f32> {
    let mut sum_of_eight = || rng.u64(..).to_le_bytes().map(f32::from).iter().sum::<f32>();
    (0..count).map(|_| Format::Bf16.round((sum_of_eight() - 1020.0) / 209.0 * deviation)).collect()
}
