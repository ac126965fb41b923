//! Counts the tasks of each job of a decode step, for the shapes of real models on 64 threads.
//!
//! A job must have a task for every thread, or else tasks that take only microseconds.

use std::iter::zip;

use super::buffers::{Floats, Operand};
use super::tasks::TASK_VALUES;
use super::{Cpu, Isa};
use crate::sampling::{SampleBatch, SampleRow};
use crate::state::{Recurrence, RecurrentShape, StateSpan};
use crate::*;

const THREADS: usize = 64;
const STREAMS: [usize; 3] = [1, 8, 64];
const ENCODINGS: [Encoding; 2] = [Encoding::Quantized(Quant::Q4_0), Encoding::Float(Format::Bf16)];

/// What a job does, in all.
#[derive(Debug, Clone, Copy)]
enum Work {
    /// Passes over so many values.
    Pass(usize),
    /// Multiplies so many weights, each with so many rows.
    Product { weights: usize, rows: usize },
}

impl Work {
    fn is_shared_well(self, tasks: usize) -> bool {
        // Reading a weight from memory takes as long as multiplying it with about this many rows.
        const FREE_ROWS: usize = 12;
        // One core reads them in about five microseconds.
        const FEW_WEIGHTS: usize = 128 << 10;
        let (amount, little) = match self {
            Self::Pass(values) => (values, 2 * TASK_VALUES),
            Self::Product { weights, rows } => (weights * rows.max(FREE_ROWS) / FREE_ROWS, FEW_WEIGHTS),
        };
        tasks >= THREADS || amount <= tasks * little
    }
}

/// Runs an operation, whose jobs do this `work` in turn.
#[track_caller]
fn assert_shared_well(cpu: &mut Cpu, work: &[Work], operation: impl FnOnce(&mut Cpu) -> Result<()>) {
    let jobs = jobs_of(cpu, operation);
    assert_eq!(jobs.len(), work.len(), "the operation has other jobs: {jobs:?}");
    for (tasks, work) in zip(jobs, work) {
        assert!(work.is_shared_well(tasks), "{work:?} has only {tasks} tasks");
    }
}

/// The tasks of each job that has any.
fn jobs_of(cpu: &mut Cpu, operation: impl FnOnce(&mut Cpu) -> Result<()>) -> Vec<usize> {
    cpu.pool.jobs.clear();
    operation(cpu).unwrap();
    cpu.pool.jobs.drain(..).filter(|&tasks| tasks > 0).collect()
}

/// With the widest panels that this processor has, which make the fewest tasks.
fn cpu() -> Cpu {
    Cpu::with_isa(Isa::supported()[0], Format::Bf16, Some(THREADS)).unwrap()
}

fn zeros(bytes: &[u8], encoding: Encoding, rows: usize, columns: usize) -> Tensor<'_> {
    Tensor { encoding, rows, columns, bytes: &bytes[..encoding.bytes(rows * columns)] }
}

fn floats(cpu: &mut Cpu, rows: usize, width: usize) -> Floats {
    let mut floats = cpu.floats(rows, width).unwrap();
    floats.reset(rows, width);
    floats
}

fn operand(cpu: &mut Cpu, rows: usize, width: usize) -> Operand {
    let mut operand = cpu.operand(rows, width).unwrap();
    operand.reset(rows, width);
    operand
}

/// A quantized product first rounds its inputs.
fn product(encoding: Encoding, rows: usize, inputs: usize, weights: usize) -> Vec<Work> {
    let rounding = encoding.quant().map(|_| Work::Pass(rows * inputs));
    rounding.into_iter().chain([Work::Product { weights, rows }]).collect()
}

#[test]
fn dense_layers_have_enough_tasks() {
    // SmolLM2-360M, Qwen3.5-0.8B, SmolLM3-3B and Llama-3.1-8B: the hidden, QKV and intermediate widths.
    const SHAPES: [[usize; 3]; 4] = [[960, 1600, 2560], [1024, 5120, 3584], [2048, 3072, 11008], [4096, 6144, 14336]];
    let (cpu, bytes) = (&mut cpu(), vec![0; 2 * 4096 * 14336]);
    for ([hidden, qkv, inner], encoding) in SHAPES.into_iter().flat_map(|shape| ENCODINGS.map(|one| (shape, one))) {
        let tensor = |rows, columns| zeros(&bytes, encoding, rows, columns);
        let linears = [[qkv, hidden], [hidden, hidden], [hidden, inner]];
        let matrices = linears.map(|[outputs, inputs]| cpu.matrix(&[tensor(outputs, inputs)], None).unwrap());
        let gated = cpu.gated_matrix(tensor(inner, hidden), tensor(inner, hidden)).unwrap();
        let norm = Norm { gain: vec![1.0; hidden], epsilon: 1e-5 };
        for rows in STREAMS {
            let (mut stream, mut normed) = (floats(cpu, rows, hidden), operand(cpu, rows, hidden));
            let pass = &[Work::Pass(rows * hidden)];
            assert_shared_well(cpu, pass, |cpu| cpu.rms_norm(&stream, &norm, &mut normed));
            let (output, branch) = (floats(cpu, rows, hidden), Branch { norm: None, weight: 1.0, scale: 1.0 });
            assert_shared_well(cpu, pass, |cpu| cpu.add_branch(&output, &branch, &mut stream));
            for (matrix, [outputs, inputs]) in zip(&matrices, linears) {
                let (x, mut out) = (operand(cpu, rows, inputs), floats(cpu, rows, outputs));
                let work = product(encoding, rows, inputs, outputs * inputs);
                assert_shared_well(cpu, &work, |cpu| cpu.project(&x, matrix, &mut out));
            }
            let (mut out, work) = (operand(cpu, rows, inner), product(encoding, rows, hidden, 2 * inner * hidden));
            assert_shared_well(cpu, &work, |cpu| cpu.project_gated(&normed, &gated, Gating::Silu, &mut out));
        }
    }
}

#[test]
fn logits_have_enough_tasks() {
    let cpu = &mut cpu();
    for (vocabulary, rows) in [49_152, 262_144].into_iter().flat_map(|tokens| STREAMS.map(|rows| (tokens, rows))) {
        let (mut logits, pass) = (floats(cpu, rows, vocabulary), Work::Pass(rows * vocabulary));
        assert_shared_well(cpu, &[pass], |cpu| cpu.soft_cap(&mut logits, 30.0));
        let row = SampleRow { temperature: 1.0, ..SampleRow::default() };
        let requests = SampleBatch { rows: vec![row; rows], ..SampleBatch::default() };
        // The survey, the choice of each row's best part, and the race.
        let work = [pass, Work::Pass(rows * vocabulary / TASK_VALUES), pass];
        assert_shared_well(cpu, &work, |cpu| cpu.sample(&logits, &requests, &mut Vec::new()));
    }
}

#[test]
fn experts_have_enough_tasks() {
    // Granite 3.1 1B-A400M, and Qwen3-30B-A3B with a quarter of its experts.
    const SHAPES: [[usize; 2]; 2] = [[1024, 512], [2048, 768]];
    let (cpu, bytes, count, top_k) = (&mut cpu(), vec![0; 2 * 2048 * 768], 32, 8);
    for ([hidden, inner], encoding) in SHAPES.into_iter().flat_map(|shape| ENCODINGS.map(|one| (shape, one))) {
        let shape = ExpertShape { count, top_k, hidden_size: hidden, intermediate_size: inner };
        let (up, down) = (zeros(&bytes, encoding, inner, hidden), zeros(&bytes, encoding, hidden, inner));
        let layer = ExpertLayer {
            shape,
            experts: &vec![Expert { gate: Some(up), up, down, biases: None }; count],
            gating: Gating::Silu,
            scoring: Scoring::Softmax,
            renormalize: true,
            scales: None,
            last_is_shared: false,
        };
        let experts = cpu.experts(layer).unwrap();
        for rows in STREAMS {
            // The rows take the experts in turn.
            let chosen = Vec::from_iter((0..rows * count).map(|at| f32::from(at % count / top_k == at / count % 4)));
            let logits = reference::upload(cpu, &chosen, count).unwrap();
            let (x, mut out) = (operand(cpu, rows, hidden), floats(cpu, rows, hidden));
            let (routes, read) = (rows * top_k, count.min(rows * top_k));
            let product = |matrices| Work::Product { weights: matrices * read * hidden * inner, rows: routes / read };
            let rounding = |values| encoding.quant().map(|_| Work::Pass(values));
            let work = [
                Some(Work::Pass(rows * count)),
                rounding(rows * hidden),
                Some(Work::Pass(routes * hidden)),
                Some(product(2)),
                rounding(routes * inner),
                Some(product(1)),
                Some(Work::Pass(routes * hidden)),
            ];
            let (work, mut scratch) =
                (Vec::from_iter(work.into_iter().flatten()), cpu.expert_scratch(rows, shape).unwrap());
            assert_shared_well(cpu, &work, |cpu| {
                cpu.apply_experts(&x, &logits, &experts, &mut scratch, true, &mut out)
            });
        }
    }
}

/// Sequences that each decode the token at `slot`, with pages of their own.
fn decode_batch(rows: usize, slot: usize) -> Batch {
    let (mut batch, pages) = (Batch::default(), slot / PAGE_TOKENS + 1);
    for row in 0..rows {
        let table = Vec::from_iter((row * pages..(row + 1) * pages).map(|page| page as PageId));
        batch.push(&[0], [Slots::new(slot, &table)]);
    }
    batch
}

#[test]
fn rotation_and_attention_have_enough_tasks() {
    let cpu = &mut cpu();
    // SmolLM2-360M, SmolLM3-3B and Llama-3.1-8B.
    for [query_heads, kv_heads, head_dim] in [[15, 5, 64], [16, 4, 128], [32, 8, 128]] {
        let shape = AttentionShape { layers: 1, query_heads, kv_heads, head_dim };
        let layer = AttentionLayer::plain(0, head_dim, Mask::CAUSAL);
        for (rows, context) in [(1, 256), (1, 4096), (1, 32_768), (8, 1024), (64, 256)] {
            let mut pages = cpu.pages(shape, rows * context / PAGE_TOKENS).unwrap();
            let mut loaded = cpu.batch(Limits { rows, outputs: rows, context }, &[KvGroup::full(shape)]).unwrap();
            let (mut qkv, angles) = (floats(cpu, rows, shape.qkv_width()), floats(cpu, rows, head_dim));
            let mut out = operand(cpu, rows, shape.query_width());
            let step = |cpu: &mut Cpu, batch: &_| {
                assert_shared_well(cpu, &[Work::Pass(rows * shape.qkv_width())], |cpu| {
                    cpu.rotate_and_store(batch, &layer, &mut qkv, &angles, &mut pages)
                });
                // Keys and values are attention's weights. A second job merges the segments, if threads shared them.
                let weights = 2 * rows * context * kv_heads * head_dim;
                let partial_results = rows * shape.query_width() * context / 256;
                let work = [Work::Product { weights, rows: query_heads / kv_heads }, Work::Pass(partial_results)];
                for (tasks, work) in zip(jobs_of(cpu, |cpu| cpu.attend(batch, &layer, &qkv, &pages, &mut out)), work) {
                    assert!(work.is_shared_well(tasks), "{work:?} has only {tasks} tasks");
                }
                Ok(())
            };
            cpu.run(&decode_batch(rows, context - 1), &mut loaded, step).unwrap();
        }
    }
}

#[test]
fn recurrent_layers_have_enough_tasks() {
    const KV: AttentionShape = AttentionShape { layers: 1, query_heads: 1, kv_heads: 1, head_dim: 64 };
    let with_matrices = |kind, key_heads, value_heads, value_dim| RecurrentShape {
        kind,
        key_heads,
        key_dim: 128,
        value_heads,
        value_dim,
        taps: 4,
    };
    // Qwen3.5-0.8B, Granite 4.0 H-Tiny and LFM2-1.2B.
    let shapes = [
        with_matrices(Recurrence::DeltaNet, 16, 16, 128),
        with_matrices(Recurrence::Mamba2, 1, 48, 64),
        RecurrentShape::short_conv(2048, 3),
    ];
    let (cpu, ones) = (&mut cpu(), vec![1.0; 1 << 16]);
    for (shape, rows) in shapes.into_iter().flat_map(|shape| STREAMS.map(|rows| (shape, rows))) {
        let (width, per_head) = (shape.value_width(), &ones[..shape.value_heads]);
        let heads = (shape.matrix_values() > 0).then(|| HeadWeights {
            order: KeyHeadOrder::Grouped,
            decay_rates: &[-1.0; 48][..shape.value_heads],
            step_bias: per_head,
            skip: per_head,
            norm_width: shape.value_dim,
            norm_gain: &ones[..width],
            norm_epsilon: 1e-5,
        });
        let conv = &ones[..shape.conv_channels() * shape.taps];
        let layer = cpu.recurrent_layer(RecurrentWeights { shape, layer: 0, conv, conv_bias: None, heads }).unwrap();
        let page_bytes = cpu.state_layout(shape).page_bytes();
        let slabs = Slabs { count: rows, bytes: page_bytes.next_multiple_of(cpu.page_bytes(KV)) };
        let kv_pages = cpu.shared_pages(&[KV], slabs).unwrap().remove(0);
        let (mut pages, mut reads) =
            (cpu.state_pages(&kv_pages, page_bytes).unwrap(), cpu.recurrent_scratch(rows, rows, shape).unwrap());
        let (x, mut out) = (floats(cpu, rows, shape.input_width()), operand(cpu, rows, width));
        let mut loaded = cpu.batch(Limits { rows, outputs: rows, context: 1 }, &[KvGroup::full(KV)]).unwrap();
        let state = |row| StateSpan { pages: vec![row as PageId], confirmed: 1, snapshots: Vec::new() };
        let batch = Batch { states: (0..rows).map(state).collect(), ..decode_batch(rows, 0) };
        let work = [rows * shape.matrix_values().max(shape.taps * width), rows * (2 * width + shape.logged_width())];
        assert_shared_well(cpu, &work.map(Work::Pass), |cpu| {
            cpu.run(&batch, &mut loaded, |cpu, batch| {
                let inputs = RecurrentInputs { rows: &x, per_head: None };
                cpu.recur(batch, &layer, inputs, &mut pages, &mut reads, &mut out)
            })
        });
    }
}
