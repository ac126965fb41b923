//! Sampling and drafting.

use crate::multi_step::host::{MultiStepState, multi_step_on_the_host};
use crate::reference::Reference;
use crate::reference::math::Rows;
use crate::reference::sample_row;
use crate::reference::select::Selector;
use crate::sampling::{SampleBatch, SampleResult};
use crate::selection::{Blocks, Chain, Selection, Vocabulary};
use crate::{Result, SamplingOps};

impl SamplingOps for Reference {
    type Selector = Selector;

    fn selector(&mut self, vocabulary: Vocabulary) -> Result<Selector> {
        Ok(Selector::new(vocabulary))
    }

    fn sample(&mut self, logits: &Rows, requests: &SampleBatch, samples: &mut Vec<SampleResult>) -> Result<()> {
        *samples = requests.rows.iter().zip(logits).map(|(row, logits)| sample_row(logits, row, requests)).collect();
        Ok(())
    }

    fn select(
        &mut self,
        selector: &mut Selector,
        logits: &Rows,
        blocks: &Blocks,
        chains: &[Chain],
    ) -> Result<Vec<Selection>> {
        let blocks_and_chains = logits.chunks(blocks.rows).zip(chains);
        Ok(blocks_and_chains
            .flat_map(|(block, chain)| selector.chain(chain, &block[blocks.positions.clone()]))
            .collect())
    }

    multi_step_on_the_host!();
}
