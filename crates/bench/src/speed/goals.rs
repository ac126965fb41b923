//! What the project aims for in each workload.

use rekindle_engine::{Device, Model};

use super::Workload;
use crate::method::Goal;

/// Judges Rekindle's speed as a multiple of that of the peer with this name, at this share of the ceiling.
pub(super) fn speedup(peer: &str, workload: Workload, model: &Model, ratio: f64, share: f64) -> Option<Goal> {
    let target = match (model.placement.device == Device::Cpu, peer) {
        (true, "llama.cpp" | "llamacpp") => Some(over_llama_cpp(model)?[column(workload, model)?]),
        (true, "ik_llama.cpp") => {
            over_llama_cpp(model).and(column(workload, model))?;
            let quantized_prefill = model.storage.name != "bf16" && matches!(workload, Workload::Prefill { .. });
            // Being near the ceiling excuses no loss to this peer.
            return Some(Goal::at_least(if quantized_prefill { 1.25 } else { 0.95 }, ratio));
        }
        (false, "PyTorch") => match workload {
            Workload::Prefill { tokens: 4096 } => Some(1.25),
            Workload::Prefill { tokens: 16384 } => Some(1.0),
            Workload::Decode { streams: 1, depth: 0, .. } => Some(2.0),
            _ => None,
        },
        _ => None,
    };
    Some(Goal::speedup(target?, ratio, share))
}

/// By [`column`].
fn over_llama_cpp(model: &Model) -> Option<[f64; 5]> {
    match &*model.storage.name {
        "bf16" => Some([1.4, 2.3, 1.15, 2.0, 1.3]),
        "Q8_0" | "q8" => Some([3.0, 3.0, 1.3, 2.0, 2.0]),
        "Q4_K_M" => Some([2.0, 2.5, 1.3, 2.0, 1.5]),
        _ => None,
    }
}

/// The place of a workload among those that have goals on a CPU.
fn column(workload: Workload, model: &Model) -> Option<usize> {
    match workload {
        Workload::Prefill { tokens: 512 } => Some(0),
        Workload::Prefill { tokens: 4096 } => Some(1),
        Workload::Decode { streams: 1, depth: 0, .. } => Some(2),
        // In a larger model, reading the weights leaves less to gain.
        Workload::Decode { streams: 1, depth: 4096, .. } if model.config.parameters() < 500_000_000 => Some(3),
        Workload::Serve { streams: 8, .. } => Some(4),
        _ => None,
    }
}

/// The share of the ceiling.
pub(super) fn share(workload: Workload, model: &Model) -> Option<f64> {
    match (model.placement.device == Device::Cpu, workload) {
        (true, Workload::Decode { streams: 1, depth: 0, .. }) => Some(0.85),
        (false, Workload::Decode { streams: 1, depth: 0, .. }) if model.storage.name == "bf16" => Some(0.7),
        (false, Workload::Decode { streams: 64, depth: 1024, .. }) if model.storage.name == "bf16" => Some(0.6),
        _ => None,
    }
}
