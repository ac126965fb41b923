//! Rotation, the page pool and attention, one key at a time.

use std::collections::HashMap;
use std::ops::Range;

use super::Reference;
use super::math::{dot, rms_norm, softmax};
use crate::{
    AttentionLayer, AttentionShape, Format, KvFormat, PAGE_TOKENS, PackedKv, PackedPrefix, PageCopy, PageId,
    PositionScales, Probe,
};

/// What one token leaves in one KV head.
#[derive(Clone, Default)]
struct Entry {
    key: Vec<f32>,
    value: Vec<f32>,
}

/// The entries of each KV head, layer by layer.
type Heads = Vec<Vec<Entry>>;

pub struct Pages {
    pub(super) shape: AttentionShape,
    format: Format,
    kv: KvFormat,
    pages: Vec<Heads>,
    packed: HashMap<u32, Heads>,
}

/// Normalizes the heads of one row, and rotates its queries and keys.
pub(super) fn rotate(
    qkv: &mut [f32],
    shape: AttentionShape,
    layer: &AttentionLayer<Reference>,
    position: usize,
    angles: &[f32],
) {
    assert_eq!(qkv.len(), layer.row_width(shape));
    let half = shape.head_dim / 2;
    let (cos, sin) = angles.split_at(half);
    for (index, head) in qkv.chunks_mut(shape.head_dim).enumerate() {
        let (is_query, is_value) = (index < shape.query_heads, index >= shape.query_heads + shape.kv_heads);
        let norm = if is_query {
            &layer.norms.query
        } else if is_value {
            &layer.norms.value
        } else {
            &layer.norms.key
        };
        if let Some(norm) = norm {
            head.copy_from_slice(&rms_norm(head, &norm.gain, norm.epsilon));
        }
        if is_value {
            continue;
        }
        for i in 0..half {
            let (u, v) = (head[i], head[i + half]);
            (head[i], head[i + half]) = (u * cos[i] - v * sin[i], v * cos[i] + u * sin[i]);
        }
        if let Some(PositionScales { step, factors }) = layer.query_scales.as_ref().filter(|_| is_query) {
            let factor = factors[(position / step).min(factors.len() - 1)];
            head.iter_mut().for_each(|x| *x *= factor);
        }
    }
}

impl Pages {
    pub(super) fn new(shape: AttentionShape, format: Format, kv: KvFormat, count: usize) -> Self {
        Self { shape, format, kv, pages: vec![Heads::new(); count], packed: HashMap::new() }
    }

    fn entry(&self, key: &[f32], value: &[f32]) -> Entry {
        let rounded = |values: &[f32]| {
            let mut values = values.to_vec();
            self.kv.round(self.format, &mut values);
            values
        };
        let entry = Entry { key: rounded(key), value: rounded(value) };
        if entry.value.iter().all(|x| x.is_finite()) {
            entry
        } else {
            Entry { key: vec![f32::NAN; key.len()], value: vec![0.0; value.len()] }
        }
    }

    pub(super) fn copy(&mut self, copy: &PageCopy) {
        self.pages[copy.to as usize] = self.pages[copy.from as usize].clone();
    }

    pub(super) fn add_packed(&mut self, kv: &PackedKv) -> u32 {
        let head_dim = self.shape.head_dim;
        let mut entries = kv.keys.chunks(head_dim).zip(kv.values.chunks(head_dim)).map(|(k, v)| self.entry(k, v));
        let heads = kv.lengths.iter().map(|&length| entries.by_ref().take(length).collect()).collect();
        let id = self.packed.keys().max().map_or(0, |id| id + 1);
        self.packed.insert(id, heads);
        id
    }

    pub(super) fn remove_packed(&mut self, id: u32) {
        self.packed.remove(&id);
    }

    pub(super) fn store(&mut self, table: &[PageId], slot: usize, layer: usize, qkv: &[f32]) {
        let AttentionShape { layers, kv_heads, head_dim, .. } = self.shape;
        let (keys, values) = qkv[self.shape.query_width()..].split_at(self.shape.kv_width());
        for (head, (key, value)) in keys.chunks(head_dim).zip(values.chunks(head_dim)).enumerate() {
            let entry = self.entry(key, value);
            let page = &mut self.pages[table[slot / PAGE_TOKENS] as usize];
            page.resize_with(layers * kv_heads, || vec![Entry::default(); PAGE_TOKENS]);
            page[layer * kv_heads + head][slot % PAGE_TOKENS] = entry;
        }
    }

    pub(super) fn attend(
        &self,
        qkv: &[f32],
        packed: Option<PackedPrefix>,
        table: &[PageId],
        visible: Range<usize>,
        layer: &AttentionLayer<Reference>,
    ) -> Vec<f32> {
        let AttentionShape { query_heads, kv_heads, head_dim, .. } = self.shape;
        let mut out = Vec::new();
        for (query_head, query) in qkv.chunks(head_dim).take(query_heads).enumerate() {
            let head = layer.layer * kv_heads + query_head / (query_heads / kv_heads);
            let prefix = packed.iter().flat_map(|prefix| &self.packed[&prefix.id][head]);
            let paged =
                visible.clone().map(|slot| &self.pages[table[slot / PAGE_TOKENS] as usize][head][slot % PAGE_TOKENS]);
            let entries: Vec<&Entry> = prefix.chain(paged).collect();

            let mut logits = scores(query, &entries, layer);
            logits.extend(layer.sinks.as_ref().map(|sinks| f64::from(sinks[query_head])));
            let weights = softmax(&logits);
            let mixed = |i: usize| entries.iter().zip(&weights).map(|(e, w)| w * f64::from(e.value[i])).sum::<f64>();
            out.extend((0..head_dim).map(|i| mixed(i) as f32));
        }
        out
    }

    /// Adds what the row at `slot` gives to the probe's keys to `totals`.
    pub(super) fn weigh(
        &self,
        qkv: &[f32],
        slot: usize,
        table: &[PageId],
        probe: &Probe,
        layer: &AttentionLayer<Reference>,
        totals: &mut [u64],
    ) {
        let AttentionShape { query_heads, kv_heads, head_dim, .. } = self.shape;
        let pages = probe.seen(table.len()).flat_map(|depth| depth * PAGE_TOKENS..(depth + 1) * PAGE_TOKENS);
        let seen: Vec<usize> = pages.filter(|&key| key <= slot).collect();
        for (query_head, query) in qkv.chunks(head_dim).take(query_heads).enumerate() {
            let head = query_head / (query_heads / kv_heads);
            let entry = |&key: &usize| {
                &self.pages[table[key / PAGE_TOKENS] as usize][layer.layer * kv_heads + head][key % PAGE_TOKENS]
            };
            let weights = softmax(&scores(query, &seen.iter().map(entry).collect::<Vec<_>>(), layer));
            for (key, weight) in
                seen.iter().zip(weights).filter(|(key, _)| probe.scored.contains(&(*key / PAGE_TOKENS)))
            {
                let index = head * probe.slots() + key - probe.scored.start * PAGE_TOKENS;
                totals[index] += (weight * f64::from(Probe::UNITS)) as u64;
            }
        }
    }
}

fn scores(query: &[f32], entries: &[&Entry], layer: &AttentionLayer<Reference>) -> Vec<f64> {
    entries.iter().map(|entry| dot(query, &entry.key) / f64::from(layer.score_divisor)).collect()
}
