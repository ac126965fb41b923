//! Rotates queries and keys by their position, and stores keys and values.

use std::f64::consts::{FRAC_2_PI, FRAC_PI_2};
use std::ops::Range;

use half::{bf16, f16};

use super::batch::{LoadedBatch, PageRows};
use super::buffers::Floats;
use super::kernel::Kernel;
use super::pages::Pages;
use super::thread_pool::ThreadPool;
use crate::{AttentionLayer, AttentionShape, DeviceOps, Format, Norm, PositionScales};

/// A head's rows lie too far apart for the processor to foresee them.
const ROWS_AHEAD: usize = 3;

pub fn angles(pool: &mut ThreadPool, batch: &LoadedBatch, frequencies: &[f32], magnitudes: &[f32], out: &mut Floats) {
    out.reset(batch.positions.len(), 2 * frequencies.len());
    pool.run_rows(out.rows, 8, |row, _| {
        // SAFETY: each row is visited once.
        let (cosines, sines) = unsafe { out.claim(row, 0..out.width) }.split_at_mut(frequencies.len());
        for (pair, (cosine, sine)) in cosines.iter_mut().zip(sines).enumerate() {
            let turned = sin_cos(batch.positions[row] as f32 * frequencies[pair]);
            (*sine, *cosine) = (turned.0 * magnitudes[pair], turned.1 * magnitudes[pair]);
        }
    });
}

/// The system's sine differs from one C library to the next, and pages travel between machines. This one uses only
/// operations that IEEE 754 defines to the bit.
pub fn sin_cos(angle: f32) -> (f32, f32) {
    let quarters = (f64::from(angle) * FRAC_2_PI).round();
    let rest = f64::from(angle) - quarters * FRAC_PI_2;
    // Taylor's series, nested. Within an eighth of a turn, the terms that it leaves out are below 10⁻¹².
    let series =
        |divisors: [f64; 6]| divisors.iter().fold(1.0, |sum, divisor| 1.0 - sum * rest * rest * divisor.recip());
    let sine = (rest * series([156.0, 110.0, 72.0, 42.0, 20.0, 6.0])) as f32;
    let cosine = series([132.0, 90.0, 56.0, 30.0, 12.0, 2.0]) as f32;
    match quarters as i64 & 3 {
        0 => (sine, cosine),
        1 => (cosine, -sine),
        2 => (-sine, -cosine),
        _ => (-cosine, sine),
    }
}

/// How the heads of a page's rows are dealt out to tasks.
struct Parts {
    shape: AttentionShape,
    stores_kv: bool,
    /// Whether each query head is a part of its own. Otherwise it goes with its KV head.
    by_query_head: bool,
}

impl Parts {
    fn new(shape: AttentionShape, stores_kv: bool, pages: usize, threads: usize) -> Self {
        Self { shape, stores_kv, by_query_head: shape.kv_heads * pages < threads }
    }

    /// Those with a KV head. They come first, since they take longest.
    fn kv_parts(&self) -> usize {
        if self.stores_kv || !self.by_query_head { self.shape.kv_heads } else { 0 }
    }

    fn count(&self) -> usize {
        self.kv_parts() + if self.by_query_head { self.shape.query_heads } else { 0 }
    }

    /// The query heads that a part rotates, and the KV head that it stores.
    fn get(&self, part: usize) -> (Range<usize>, Option<usize>) {
        match part.checked_sub(self.kv_parts()) {
            Some(query_head) => (query_head..query_head + 1, None),
            None => {
                let group = if self.by_query_head { 0 } else { self.shape.query_heads / self.shape.kv_heads };
                (part * group..(part + 1) * group, self.stores_kv.then_some(part))
            }
        }
    }
}

/// What is done to each head of a layer.
pub struct Rotation<'a, B: DeviceOps> {
    pub kernel: &'a dyn Kernel,
    pub layer: &'a AttentionLayer<B>,
    pub angles: &'a Floats,
}

impl<B: DeviceOps<Vector = Vec<f32>>> Rotation<'_, B> {
    pub fn rotate_and_store(&self, pool: &mut ThreadPool, batch: &LoadedBatch, qkv: &mut Floats, pages: &mut Pages) {
        let (layer, shape, limit) = (self.layer, pages.shape, overflow_threshold(pages.kv_tile.layout.format));
        let width = layer.row_width(shape);
        assert!(qkv.width == width && self.angles.width == shape.head_dim, "the rows have another width");
        let by_page = &batch.groups[layer.group].by_page;
        let parts = Parts::new(shape, layer.stores_kv, by_page.len(), pool.threads());
        let _owned = layer.stores_kv.then(|| pages.store.slabs.own(by_page.iter().map(|rows| rows.page)));
        pool.run(parts.count() * by_page.len(), |task, scratch| {
            let (query_heads, kv_head) = parts.get(task / by_page.len());
            let PageRows { rows, page, first_token } = &by_page[task % by_page.len()];
            let [staging] = scratch.split([shape.head_dim]);
            // SAFETY: the page is owned, no page is listed twice, and each KV head is in one part.
            let mut kv_tile =
                kv_head.map(|head| unsafe { pages.store.claim_kv_tiles(*page, layer.layer, head..head + 1) });
            let kv_heads = |first: usize| kv_head.map_or(0..0, |head| first + head..first + head + 1);
            let heads = [query_heads, kv_heads(shape.query_heads), kv_heads(shape.query_heads + shape.kv_heads)];
            let columns = heads.map(|heads| heads.start * shape.head_dim..heads.end * shape.head_dim);
            for (token, row) in (*first_token..).zip(rows.clone()) {
                if row + ROWS_AHEAD < rows.end {
                    columns.iter().for_each(|columns| qkv.prefetch(row + ROWS_AHEAD, columns.clone()));
                }
                // SAFETY: each head is in one part, and each row is in one page.
                let [queries, key, value] = columns.clone().map(|columns| unsafe { qkv.claim(row, columns) });
                self.rotate_queries(queries, row, batch.positions[row]);
                let Some(kv_tile) = &mut kv_tile else { continue };
                self.normalize(key, &layer.norms.key);
                self.rotate(key, row);
                self.normalize(value, &layer.norms.value);
                if !value.iter().fold(true, |finite, x| finite & (x.abs() < limit)) {
                    value.fill(0.0);
                    key.fill(f32::NAN);
                }
                pages.kv_tile.store(kv_tile, token, key, value, staging);
            }
        });
    }

    fn rotate_queries(&self, queries: &mut [f32], row: usize, position: usize) {
        for query in queries.chunks_exact_mut(self.angles.width) {
            self.normalize(query, &self.layer.norms.query);
            self.rotate(query, row);
        }
        if let Some(PositionScales { step, factors }) = &self.layer.query_scales {
            let factor = factors[(position / step).min(factors.len() - 1)];
            queries.iter_mut().for_each(|x| *x *= factor);
        }
    }

    fn normalize(&self, head: &mut [f32], norm: &Option<Norm<B>>) {
        if let Some(norm) = norm {
            self.kernel.rms_norm(head, &norm.gain, norm.epsilon);
        }
    }

    fn rotate(&self, head: &mut [f32], row: usize) {
        let (cosines, sines) = self.angles.row(row).split_at(head.len() / 2);
        let (firsts, seconds) = head.split_at_mut(cosines.len());
        for ((first, second), (cosine, sine)) in firsts.iter_mut().zip(seconds).zip(cosines.iter().zip(sines)) {
            (*first, *second) = (*first * cosine - *second * sine, *second * cosine + *first * sine);
        }
    }
}

/// The least magnitude that rounds to infinity: half a unit above the largest value.
fn overflow_threshold(format: Format) -> f32 {
    let halfway =
        |largest: f32, digits: u32| f32::from_bits(largest.to_bits() | 1 << (f32::MANTISSA_DIGITS - digits - 1));
    match format {
        Format::F32 => f32::INFINITY,
        Format::F16 => halfway(f16::MAX.to_f32(), f16::MANTISSA_DIGITS),
        Format::Bf16 => halfway(bf16::MAX.to_f32(), bf16::MANTISSA_DIGITS),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sine_and_cosine_are_right_to_the_last_place_at_any_position() {
        let mut rng = fastrand::Rng::with_seed(1);
        for scale in [1e-3, 1.0, -7.0, 4096.0, 1e7] {
            for angle in (0..10_000).map(|_| rng.f32() * scale) {
                let (actual, expected) = (sin_cos(angle), f64::from(angle).sin_cos());
                let error = (f64::from(actual.0) - expected.0).abs().max((f64::from(actual.1) - expected.1).abs());
                assert!(error < 3.3e-8, "{angle}: {actual:?}, not {expected:?}");
            }
        }
    }

    #[test]
    fn with_threads_to_spare_each_head_is_a_task() {
        let shape = AttentionShape { layers: 1, query_heads: 32, kv_heads: 8, head_dim: 128 };
        let tasks = |stores_kv, streams, threads| streams * Parts::new(shape, stores_kv, streams, threads).count();
        assert_eq!([tasks(true, 1, 64), tasks(false, 1, 64), tasks(true, 2, 64), tasks(true, 8, 64)], [40, 32, 80, 64]);
        assert_eq!([tasks(true, 1, 2), tasks(false, 1, 2)], [8, 8]);
    }

    #[test]
    fn the_overflow_threshold_is_where_rounding_turns_infinite() {
        for format in Format::ALL {
            let threshold = overflow_threshold(format);
            assert!(format.round(threshold).is_infinite() && format.round(threshold.next_down()).is_finite());
        }
    }
}
