//! Applies and undoes the rotation that a key got for its position.

use rekindle_kernels::cpu::sin_cos;
use rekindle_models::ModelSpec;

pub(super) struct Rotation {
    /// For each position and pair of dimensions, the sine and cosine of its angle.
    turns: Vec<(f32, f32)>,
    pairs: usize,
}

impl Rotation {
    pub fn new(config: &ModelSpec, positions: usize) -> Self {
        let frequencies = config.group_layers(0)[0].frequencies();
        let angles = (0..positions).flat_map(|position| frequencies.iter().map(move |f| position as f32 * f));
        Self { turns: angles.map(sin_cos).collect(), pairs: frequencies.len() }
    }

    /// Rotates each of `keys` for its position.
    pub fn apply(&self, keys: &mut [f32], positions: &[usize]) {
        self.turn(keys, positions, 1.0);
    }

    pub fn undo(&self, keys: &mut [f32], positions: &[usize]) {
        self.turn(keys, positions, -1.0);
    }

    fn turn(&self, keys: &mut [f32], positions: &[usize], direction: f32) {
        for (key, position) in keys.chunks_exact_mut(2 * self.pairs).zip(positions) {
            let (firsts, seconds) = key.split_at_mut(self.pairs);
            for ((u, v), &(sine, cosine)) in firsts.iter_mut().zip(seconds).zip(&self.turns[position * self.pairs..]) {
                (*u, *v) = (*u * cosine - *v * sine * direction, *v * cosine + *u * sine * direction);
            }
        }
    }
}
