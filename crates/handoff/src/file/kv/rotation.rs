//! Applies and undoes the rotation that a key got for its position.

use rekindle_kernels::cpu::sin_cos;
use rekindle_models::ModelSpec;

/// Those of the layers in a model's first group. Most layers share one.
pub(crate) struct Rotations {
    distinct: Vec<Rotation>,
    /// For each layer and KV head, an index into those.
    heads: Vec<usize>,
}

impl Rotations {
    pub fn new(spec: &ModelSpec, positions: usize) -> Self {
        let (mut distinct, mut heads) = (Vec::<Rotation>::new(), Vec::new());
        for layer in spec.group_layers(0) {
            let frequencies = layer.frequencies();
            let index = distinct.iter().position(|known| known.frequencies == frequencies).unwrap_or_else(|| {
                distinct.push(Rotation::new(frequencies, positions));
                distinct.len() - 1
            });
            heads.extend(std::iter::repeat_n(index, layer.kv_heads));
        }
        Self { distinct, heads }
    }

    pub(super) fn of(&self, head: usize) -> &Rotation {
        &self.distinct[self.heads[head]]
    }
}

pub(super) struct Rotation {
    /// One for each pair of a head's dimensions. It is zero for those that are not rotated.
    frequencies: Vec<f32>,
    /// For each position and pair, the sine and cosine of its angle.
    turns: Vec<(f32, f32)>,
}

impl Rotation {
    fn new(frequencies: Vec<f32>, positions: usize) -> Self {
        let angles = (0..positions).flat_map(|position| frequencies.iter().map(move |f| position as f32 * f));
        Self { turns: angles.map(sin_cos).collect(), frequencies }
    }

    /// Rotates each of `keys` for its position.
    pub fn apply(&self, keys: &mut [f32], positions: &[usize]) {
        self.turn(keys, positions, 1.0);
    }

    pub fn undo(&self, keys: &mut [f32], positions: &[usize]) {
        self.turn(keys, positions, -1.0);
    }

    fn turn(&self, keys: &mut [f32], positions: &[usize], direction: f32) {
        let pairs = self.frequencies.len();
        for (key, position) in keys.chunks_exact_mut(2 * pairs).zip(positions) {
            let (firsts, seconds) = key.split_at_mut(pairs);
            for ((u, v), &(sine, cosine)) in firsts.iter_mut().zip(seconds).zip(&self.turns[position * pairs..]) {
                (*u, *v) = (*u * cosine - *v * sine * direction, *v * cosine + *u * sine * direction);
            }
        }
    }
}
