//! Chooses a row's experts, and weighs them.

use crate::ExpertLayer;
use crate::backend::SigmoidScoring;
use crate::cpu::kernel::Kernel;
use crate::cpu::memory::Scratch;
use crate::cpu::simd::MAX_LANES;

/// One row's way through one of its experts.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct Route {
    pub weight: f32,
    pub expert: u32,
    /// Its row among those that are sorted by expert.
    pub place: u32,
}

pub struct Router {
    sigmoid: Option<SigmoidScoring>,
    renormalize: bool,
    scales: Vec<f32>,
    pub last_is_shared: bool,
}

impl Router {
    pub fn new(layer: ExpertLayer) -> Self {
        let ExpertLayer { renormalize, last_is_shared, .. } = layer;
        Self { sigmoid: layer.sigmoid_scoring(), renormalize, scales: layer.scales(), last_is_shared }
    }

    /// Fills `routes`, the best first and a shared expert last.
    pub fn route(&self, kernel: &dyn Kernel, logits: &[f32], scratch: &mut Scratch, routes: &mut [Route]) {
        let shared = usize::from(self.last_is_shared);
        let (logits, shared_logit) = logits.split_at(logits.len() - shared);
        let (routed, shared_route) = routes.split_at_mut(routes.len() - shared);
        let [scores, keys] = scratch.split([logits.len().next_multiple_of(MAX_LANES), logits.len()]);
        scores[..logits.len()].copy_from_slice(logits);
        scores[logits.len()..].fill(f32::NEG_INFINITY);

        let (mut divisor, epsilon) = match &self.sigmoid {
            None => {
                choose(logits, routed);
                (kernel.exponentiate(scores), 0.0)
            }
            Some(SigmoidScoring { choice_bias, epsilon }) => {
                kernel.sigmoid(scores);
                for ((key, score), bias) in keys.iter_mut().zip(&*scores).zip(choice_bias) {
                    *key = score + bias;
                }
                choose(keys, routed);
                // A NaN need not be among the chosen, so it reaches the weights through the divisor.
                (if keys.iter().any(|key| key.is_nan()) { f32::NAN } else { 1.0 }, *epsilon)
            }
        };
        if self.renormalize && !divisor.is_nan() {
            divisor = routed.iter().map(|route| scores[route.expert as usize]).sum::<f32>() + epsilon;
        }
        routed.iter_mut().for_each(|route| route.weight = scores[route.expert as usize] / divisor);
        if let [route] = shared_route {
            let mut score = [shared_logit[0]];
            kernel.sigmoid(&mut score);
            *route = Route { weight: score[0], expert: logits.len() as u32, place: 0 };
        }
        routes.iter_mut().for_each(|route| route.weight *= self.scales[route.expert as usize]);
    }
}

/// Fills `routes` with the experts that have the highest `keys`, and leaves their keys as their weights.
fn choose(keys: &[f32], routes: &mut [Route]) {
    for (expert, &key) in keys.iter().enumerate() {
        // Only a higher key overtakes another, not a tie.
        let mut rank = expert.min(routes.len());
        while rank > 0 && key > routes[rank - 1].weight {
            rank -= 1;
            if rank + 1 < routes.len() {
                routes[rank + 1] = routes[rank];
            }
        }
        if let Some(route) = routes.get_mut(rank) {
            *route = Route { weight: key, expert: expert as u32, place: 0 };
        }
    }
}
