//! Runs a model's own multi-token head, whose every pass drafts one more token for each sequence.

use rekindle_kernels::multi_step::{OPEN, SequenceChain};
use rekindle_kernels::selection::MAX_CHAINS;
use rekindle_kernels::state::StateSpan;
use rekindle_kernels::{AttentionShape, Backend, Batch, KvGroup, Limits, PageId, Result, Slots};
use rekindle_models::{Decoder, DraftVocabulary, Drafted, MtpCheckpoint, MtpHead};

use super::request::{Block, DraftCapacity, DraftMethod, DrafterPages};
use crate::multi_step::MultiStepDecode;

/// Two rounds of so many drafted tokens still fit one multi-step decode of a recurrent state.
const DEPTH: usize = 7;

pub(super) struct MtpDrafter<B: Backend> {
    pub head: MtpHead<B>,
    /// A loaded batch always runs the same operations. So each vocabulary has one for first passes, and one for later ones.
    batches: [[B::Batch; 2]; 2],
}

impl<B: Backend> MtpDrafter<B> {
    /// `limits` are the target's.
    pub fn load(
        backend: &mut B,
        checkpoint: &MtpCheckpoint,
        shape: AttentionShape,
        limits: Limits,
    ) -> rekindle_models::Result<(Self, DraftCapacity)> {
        let (blocks, rare) = (MAX_CHAINS, checkpoint.rare_tokens());
        let head = MtpHead::load(backend, checkpoint, limits, blocks)?;
        let pass_limits = Limits { rows: blocks, outputs: blocks, context: limits.context + DEPTH };
        let mut batch = || backend.batch(pass_limits, &[KvGroup::full(shape)]);
        let drafter = Self { head, batches: [[batch()?, batch()?], [batch()?, batch()?]] };
        let method = DraftMethod::PassPerToken { rare_tokens: [rare.start as u32, rare.end as u32] };
        Ok((drafter, DraftCapacity { blocks, slots: DEPTH, depth: DEPTH, method }))
    }

    /// A draft ends before its first fault.
    pub fn draft(
        &mut self,
        backend: &mut B,
        target: &Decoder<B>,
        pages: &mut DrafterPages<B>,
        blocks: &[Block],
    ) -> Result<Vec<Vec<Drafted>>> {
        let Block { depth, vocabulary, .. } = blocks[0];
        let mut drafts = vec![Vec::<Drafted>::new(); blocks.len()];
        let mut drafting = Vec::from_iter(0..blocks.len());
        for drafted in 0..depth {
            let (mut batch, mut chains) = (Batch::default(), Vec::new());
            let goes_on = |&(_, &index): &(usize, &usize)| drafts[index].len() == drafted;
            (batch.outputs, drafting) =
                drafting.iter().enumerate().filter(goes_on).map(|(row, &index)| (row, index)).unzip();
            for &index in &drafting {
                let Block { chain, anchor_slot, pages, state_pages, .. } = &blocks[index];
                let previous = drafts[index].last().map_or(chain.anchor, |last| last.drawn.token);
                batch.push(&[previous], [Slots::new(anchor_slot + drafted, pages)]);
                batch.states.extend((drafted == 0).then(|| state_span(state_pages, *anchor_slot)));
                chains.push(chain.rest_after(drafted, previous));
            }
            if chains.is_empty() {
                break;
            }
            self.pass(backend, target, pages, vocabulary, &batch)?;
            for (&index, selection) in drafting.iter().zip(self.head.select(backend, vocabulary, &chains)?) {
                drafts[index].extend(selection.map(|drawn| Drafted { drawn, confidence: None }));
            }
        }
        Ok(drafts)
    }

    /// Each sequence takes part in as many passes as it has rows for drafted tokens.
    pub fn queue_drafts(
        &mut self,
        backend: &mut B,
        target: &Decoder<B>,
        pages: &mut DrafterPages<B>,
        decode: &MultiStepDecode,
        step: usize,
    ) -> Result<()> {
        let mut chains = decode.chains();
        for drafted in 0..DEPTH {
            let mut batch = Batch { skipped_tokens: drafted, ..Batch::default() };
            let goes_on =
                |(_, chain): &(usize, SequenceChain)| decode.sequences[chain.sequence_id].sequence.rows > 1 + drafted;
            (batch.outputs, chains) = chains.into_iter().enumerate().filter(goes_on).unzip();
            for &SequenceChain { sequence_id, .. } in &chains {
                let scheduled = &decode.sequences[sequence_id];
                let anchor = scheduled.drafter_slots_in(step);
                batch.push(&[OPEN], [Slots { first_slot: anchor.first_slot + drafted, ..anchor }]);
                batch.sequence_ids.push(sequence_id);
                let state = scheduled.state.as_ref().filter(|_| drafted == 0);
                batch
                    .states
                    .extend(state.map(|state| state_span(&state.pages, state.confirmed.min(anchor.first_slot))));
            }
            if chains.is_empty() {
                break;
            }
            self.pass(backend, target, pages, decode.draft_vocabulary, &batch)?;
            self.head.queue_drafts(backend, decode.draft_vocabulary, &chains, drafted)?;
        }
        Ok(())
    }

    /// Only the batch of a first pass has states.
    fn pass(
        &mut self,
        backend: &mut B,
        target: &Decoder<B>,
        pages: &mut DrafterPages<B>,
        vocabulary: DraftVocabulary,
        batch: &Batch,
    ) -> Result<()> {
        let is_later = batch.states.is_empty();
        let (loaded, states) = (
            &mut self.batches[vocabulary as usize][usize::from(is_later)],
            pages.states.as_deref_mut().filter(|_| !is_later),
        );
        backend
            .run(batch, loaded, |backend, batch| self.head.pass(backend, batch, target, pages.kv, states, vocabulary))
    }
}

fn state_span(pages: &[PageId], confirmed: usize) -> StateSpan {
    StateSpan { pages: pages.to_vec(), confirmed, snapshots: Vec::new() }
}
