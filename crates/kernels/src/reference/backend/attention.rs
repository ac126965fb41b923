//! Rotary embeddings and paged attention.

use crate::reference::attention::Pages;
use crate::reference::math::Rows;
use crate::reference::{Reference, attention};
use crate::{AttentionLayer, AttentionOps, Batch, Result, Rotary};

impl AttentionOps for Reference {
    fn angles(&mut self, batch: &Batch, rotary: &Rotary<Self>, out: &mut Rows) -> Result<()> {
        let row = |position: usize| {
            let angles = rotary.frequencies.iter().map(|frequency| position as f32 * frequency);
            let turns = angles.clone().map(f32::cos).chain(angles.map(f32::sin));
            turns.zip(rotary.magnitudes.iter().cycle()).map(|(turn, magnitude)| turn * magnitude).collect()
        };
        *out = batch.spans().iter().flat_map(|span| span.positions()).map(row).collect();
        Ok(())
    }

    fn rotate_and_store(
        &mut self,
        batch: &Batch,
        layer: &AttentionLayer<Self>,
        qkv: &mut Rows,
        angles: &Rows,
        pages: &mut Pages,
    ) -> Result<()> {
        let tables = &batch.groups[layer.group];
        for (span, first_span) in tables.spans.iter().zip(batch.spans()) {
            for (row, (slot, position)) in span.rows.clone().zip(span.slots().zip(first_span.positions())) {
                attention::rotate(&mut qkv[row], pages.shape, layer, position, &angles[row]);
                if layer.stores_kv {
                    pages.store(tables.table(span), slot, layer.layer, &qkv[row]);
                }
            }
        }
        Ok(())
    }

    fn attend(
        &mut self,
        batch: &Batch,
        layer: &AttentionLayer<Self>,
        qkv: &Rows,
        pages: &Pages,
        out: &mut Rows,
    ) -> Result<()> {
        let tables = &batch.groups[layer.group];
        out.clear();
        for span in &tables.spans {
            for (row, slot) in span.rows.clone().zip(span.slots()) {
                let visible = layer.mask.visible(slot, span.slots().end);
                out.push(pages.attend(&qkv[row], span.packed, tables.table(span), visible, layer));
            }
        }
        Ok(())
    }

    fn weigh_keys(
        &mut self,
        batch: &Batch,
        layer: &AttentionLayer<Self>,
        qkv: &Rows,
        pages: &Pages,
        out: &mut Vec<Vec<u64>>,
    ) -> Result<()> {
        let tables = &batch.groups[layer.group];
        out.resize(batch.probes.len(), Vec::new());
        for (probe, out) in batch.probes.iter().zip(out) {
            let span = &tables.spans[probe.span];
            let mut weights = vec![0; pages.shape.kv_heads * probe.slots()];
            for (row, slot) in span.rows.clone().zip(span.slots()).filter(|(row, _)| probe.rows.contains(row)) {
                pages.weigh(&qkv[row], slot, tables.table(span), probe, layer, &mut weights);
            }
            out.extend(weights);
        }
        Ok(())
    }
}
