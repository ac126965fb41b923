//! Recurrent layers in a multi-step decode, whose spans the back end moves back by the rejected rows.

use rekindle_kernels::Backend;
use rekindle_kernels::multi_step::{DecodeSequence, OPEN, SequenceChain};
use rekindle_kernels::sampling::{NoiseKey, SampleBatch, SampleRow};
use rekindle_kernels::selection::{Blocks, Chain, Draw, Vocabulary};

use super::cases::{Case, TOKENS};
use super::rig::{LIMITS, Part, Rig, batch, batch_buffer};
use super::truth::{Truth, random_tokens};
use crate::inputs::matrix;

const STEPS: usize = 5;
const DEPTH: usize = 2;
/// Each sequence's prompt, and its rows in a step. The last one confirms every step, and the others none.
const SEQUENCES: [(usize, usize); 5] = [(30, 3), (1, 2), (47, 3), (9, 1), (14, 1)];
const WIDTH: usize = TOKENS as usize;

/// The model counts from 0 to 3 over and over.
fn next_token(token: u32) -> u32 {
    (token + 1) % 4
}

fn logits_table(next: impl Fn(u32) -> u32) -> Vec<f32> {
    (0..TOKENS)
        .flat_map(|token| (0..TOKENS).map(move |id| (token, id)))
        .map(|(token, id)| f32::from(id == next(token)))
        .collect()
}

pub fn are_the_same_in_a_multi_step_decode<B: Backend>(backend: &mut B, case: Case) {
    let sequence = |&(prompt, _): &(usize, usize)| {
        let mut tokens = random_tokens(prompt as u64, prompt + 1);
        (0..30).for_each(|_| tokens.push(next_token(tokens[tokens.len() - 1])));
        tokens
    };
    let mut plain = Rig::new(backend, case);
    let truths = SEQUENCES.each_ref().map(|own| Truth::new(&mut plain, sequence(own)));
    drop(plain);

    // A draft's first token is wrong after a 0, and its second is always 3.
    let (table, draft_table) =
        (logits_table(next_token), logits_table(|token| if token == 0 { 7 } else { next_token(token) }));
    let [table, draft_table] = [table, draft_table].map(|table| matrix(backend, &table, WIDTH));
    let [mut logits, mut draft_logits] = [(); 2].map(|()| backend.floats(LIMITS.rows, WIDTH).unwrap());
    let tokens = Vec::from_iter(0..TOKENS);
    let mut selector = backend.selector(Vocabulary { tokens: &tokens, shard_starts: &[], markov: None }).unwrap();
    let (mut draft_loaded, mut rig) = (batch_buffer(backend), Rig::new(backend, case));
    let mut queue = |rig: &mut Rig<B>, parts: &[Part], sequence_ids: Vec<usize>| {
        let (mut batch, sampled) = (batch(parts), !sequence_ids.is_empty());
        batch.outputs.extend((0..batch.tokens.len()).filter(|_| sampled));
        batch.sequence_ids = sequence_ids;
        rig.queue(&batch, |backend, batch| backend.embed(batch, &table, 1.0, &mut logits));
        if sampled {
            rig.backend.queue_sampling(&logits).unwrap();
        }
    };
    let ids = Vec::from_iter(0..SEQUENCES.len());
    let prompts = ids.iter().map(|&id| Part::of(id, &truths[id].tokens, 0..SEQUENCES[id].0));
    queue(&mut rig, &Vec::from_iter(prompts), Vec::new());

    let decode = |&id: &usize| DecodeSequence { anchor: truths[id].tokens[SEQUENCES[id].0], rows: SEQUENCES[id].1 };
    let sequences = Vec::from_iter(ids.iter().map(decode));
    let greedy = SampleRow { temperature: 0.0, ..SampleRow::default() };
    let chains = Vec::from_iter(ids.iter().filter(|&&id| sequences[id].rows > 1).map(|&id| {
        let (anchor, noise) = (sequences[id].anchor, NoiseKey::default());
        SequenceChain { sequence_id: id, chain: Chain { anchor, temperature: 0.0, noise, draw: Draw::SharedNoise } }
    }));
    let requests = SampleBatch { rows: vec![greedy; ids.len()], ..SampleBatch::default() };
    rig.backend.start_multi_step(&sequences, &requests).unwrap();
    let mut parts = Vec::new();
    for step in 0..STEPS {
        parts = Vec::from_iter(SEQUENCES.iter().enumerate().map(|(state, &(prompt, rows))| {
            let start = prompt + step * rows;
            let confirmed = if state + 1 == SEQUENCES.len() { start + rows } else { prompt };
            Part { state, start, tokens: vec![OPEN; rows], confirmed, snapshots: Vec::new() }
        }));
        let block = |own: &SequenceChain| Part { tokens: vec![OPEN, 2], ..parts[own.sequence_id].clone() };
        let mut blocks = batch(&Vec::from_iter(chains.iter().map(block)));
        blocks.states.clear();
        blocks.outputs.extend(0..blocks.tokens.len());
        blocks.sequence_ids.extend(chains.iter().map(|own| own.sequence_id));
        let embed = |backend: &mut B, batch: &B::Batch| backend.embed(batch, &draft_table, 1.0, &mut draft_logits);
        rig.backend.run(&blocks, &mut draft_loaded, embed).unwrap();
        let positions = Blocks { rows: DEPTH, positions: 0..DEPTH };
        rig.backend.queue_drafts(&mut selector, &draft_logits, &positions, &chains, 0).unwrap();
        queue(&mut rig, &parts, ids.clone());
    }
    let accepted = rig.backend.finish_multi_step().unwrap();
    assert!((STEPS + 1..3 * STEPS).contains(&accepted[0].len()), "some drafts are to be right, and some wrong");

    let ends = Vec::from_iter(ids.iter().map(|&id| SEQUENCES[id].0 + accepted[id].len()));
    for (id, rows) in rig.read(&parts).iter().enumerate() {
        let right = accepted[id].last().unwrap().row + 1;
        truths[id].assert_rows(ends[id] - right, &rows[..right], "the last step of a multi-step decode");
    }
    let rests =
        Vec::from_iter(ids.iter().map(|&id| Part::of(id, &truths[id].tokens, ends[id]..truths[id].tokens.len())));
    queue(&mut rig, &rests, Vec::new());
    for (id, rows) in rig.read(&rests).iter().enumerate() {
        truths[id].assert_rows(ends[id], rows, "after a multi-step decode");
        truths[id].assert_last_state(&mut rig, id, "after a multi-step decode");
    }
}
