//! The bits that a sequence gets alone and in one span, which it must get in every other way too.

use rekindle_kernels::Backend;
use rekindle_kernels::state::{DenseState, RecurrentShape};

use super::cases::TOKENS;
use super::rig::{Part, Rig};

pub fn random_tokens(seed: u64, count: usize) -> Vec<u32> {
    let mut rng = fastrand::Rng::with_seed(seed);
    (0..count).map(|_| rng.u32(..TOKENS)).collect()
}

pub struct Truth {
    pub tokens: Vec<u32>,
    shape: RecurrentShape,
    outputs: Vec<Vec<f32>>,
    /// It shows the low bits that rounding the outputs hides.
    last_state: DenseState,
}

impl Truth {
    /// Uses the state with index 0.
    pub fn new<B: Backend>(rig: &mut Rig<B>, tokens: Vec<u32>) -> Self {
        rig.zero(0);
        let outputs = rig.span(0, &tokens, 0..tokens.len());
        assert!(outputs.iter().flatten().all(|value| value.is_finite()), "in {:?}", rig.layout.shape);
        Self { shape: rig.layout.shape, outputs, last_state: rig.dense(0, tokens.len()), tokens }
    }

    #[track_caller]
    pub fn assert_rows(&self, start: usize, rows: &[Vec<f32>], what: &str) {
        for (position, row) in (start..).zip(rows) {
            let [actual, expected] = [row, &self.outputs[position]].map(|row| bytemuck::cast_slice::<f32, u32>(row));
            assert!(
                actual == expected,
                "{what}: position {position} differs in a span from {start}, in {:?}",
                self.shape
            );
        }
    }

    #[track_caller]
    pub fn assert_last_state<B: Backend>(&self, rig: &mut Rig<B>, state: usize, what: &str) {
        let same = rig.dense(state, self.tokens.len()) == self.last_state;
        assert!(same, "{what}: the last state differs, in {:?}", self.shape);
    }

    /// Takes each state from its position to the end, all in one step.
    #[track_caller]
    pub fn assert_resumes<B: Backend>(&self, rig: &mut Rig<B>, states: &[(usize, usize)], what: &str) {
        let rest = |&(state, position): &(usize, usize)| Part::of(state, &self.tokens, position..self.tokens.len());
        let parts = Vec::from_iter(states.iter().map(rest));
        for (part, rows) in parts.iter().zip(rig.step(&parts)) {
            self.assert_rows(part.start, &rows, what);
            self.assert_last_state(rig, part.state, &format!("{what}, from {}", part.start));
        }
    }
}
