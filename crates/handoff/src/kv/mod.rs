//! The `kv` method: the sender's keys and values, less those that `select` drops, in as many bits as the recipe leaves.
//! Only full-attention layers lose anything. Window layers send their last window as it is, and recurrent layers
//! their state.

mod groups;
mod receive;
mod scores;
mod select;

use groups::{Groups, state_header};
pub(crate) use receive::{Received, receive};

use crate::file::kv::{Kept, Rotations, body, state, tokens_part, windows};
use crate::file::{KvHeader, dtype, files_part};
use crate::{ContextFile, Packer, Recipe, Result};

pub(crate) fn pack(packer: &mut Packer, recipe: Recipe) -> Result<ContextFile> {
    let (agent, tokens) = (packer.agent, packer.tokens()?);
    let (model, groups) = (agent.model(), Groups::of(agent.model())?);
    let recomputed = (tokens.len() as f64 * recipe.recompute.unwrap_or(0.0)) as usize;
    let positions = tokens.len() - recomputed;
    // Full layers can be cut afterwards, so that all recipes share one pass. A window or state must be taken at the cut.
    let kv = packer.kv(if model.resumes_anywhere() { tokens.len() } else { positions })?;
    let kept = match groups.full {
        Some(shape) => select::select(packer, &recipe, shape, &tokens, positions)?,
        None => Kept::all(0, positions),
    };
    let [layers, kv_heads, head_dim] = groups.full_shape();
    let header = KvHeader {
        model: model.name.clone(),
        fingerprint: agent.fingerprint()?,
        chat_template: model.replacement_template().map(str::to_owned),
        dtype: dtype(model.placement.format),
        cache_format: model.placement.kv,
        layers,
        kv_heads,
        head_dim,
        positions,
        entries: kept.entries(),
        recomputed,
        windows: groups.window_headers(positions),
        state: kv.states.first().and_then(|state| state_header(model, positions, state.pending)),
    };
    let (full, in_windows) = kv.groups.split_at(usize::from(groups.full.is_some()));
    let mut parts = windows::encode(&header, in_windows);
    parts.extend(state::encode(&header, &kv.states));
    if let [dense] = full {
        parts.extend(body::encode(dense, &kept, &header, &recipe, &Rotations::new(&model.spec, positions))?);
    }
    parts.extend(kept.part(&header));
    parts.extend((!recipe.no_text).then(|| tokens_part(&tokens)));
    parts.extend(packer.files.filter(|_| !recipe.no_text).map(files_part).transpose()?);
    ContextFile::new(recipe, packer.source, Some(header), parts)
}
