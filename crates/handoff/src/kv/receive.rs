//! From a file's KV to a prefix that requests can start from.

use bytes::Bytes;
use rayon::prelude::*;
use rekindle_engine::{Model, Prefix, SequenceKv};
use rekindle_kernels::state::DenseState;
use rekindle_kernels::{DenseKv, Format, PackedKv};

use super::groups::{Groups, state_header, unpacked_end};
use crate::file::kv::body::{Body, Head};
use crate::file::kv::floats::{decode, encode, require_finite};
use crate::file::kv::{Rotations, state, tokens, windows};
use crate::{Agent, ContextFile, Error, KvHeader, Result};

pub(crate) struct Received {
    pub prefix: Prefix,
    pub to_recompute: Vec<u32>,
    pub bytes: usize,
}

/// Decodes KV that is for this agent's weights. Nothing reaches the engine before all of it has proved sound.
pub(crate) fn receive(agent: &Agent, file: &ContextFile, header: &KvHeader) -> Result<Received> {
    let (model, container, recipe) = (agent.model(), &file.container, &file.header().recipe);
    let (groups, format, positions) = (Groups::of(model)?, model.placement.format, header.positions);
    if [header.layers, header.kv_heads, header.head_dim] != groups.full_shape()
        || header.windows != groups.window_headers(positions)
        || header.state != state_header(model, positions, header.state.as_ref().map_or(0, |state| state.pending))
    {
        return Err(Error::damaged("its KV has another shape than the weights that it names"));
    }
    model.check_fits("the context", header.tokens())?;
    let mut tokens = tokens(container, header, recipe)?;
    if tokens.iter().any(|&token| token as usize >= model.spec.vocab_size) {
        return Err(Error::damaged("it has tokens that its model does not know"));
    }
    let to_recompute = tokens.split_off(tokens.len() - header.recomputed);

    let full = groups.full.map(|_| decode_full_layers(model, header, &Body::read(container, header, recipe)?));
    let (packed, dense) = full.transpose()?.unzip();
    let windows = windows::read(container, header)?.into_iter().map(|kv| in_format(kv, format));
    let stored = header.format()?;
    let states = state::read(container, header)?.into_iter();
    let states = states.map(|state| DenseState { log: converted(state.log, stored, format), ..state }).collect();
    let kv = SequenceKv { tokens: positions, groups: dense.into_iter().chain(windows).collect(), states };
    for DenseKv { keys, values, .. } in &kv.groups {
        require_finite(format, [keys, values]).map_err(Error::damaged)?;
    }
    for DenseState { matrices, log, .. } in &kv.states {
        require_finite(Format::F32, [matrices, &[]]).and(require_finite(format, [log, &[]])).map_err(Error::damaged)?;
    }
    let prefix = match packed.flatten() {
        None => agent.engine.dense_prefix(container.checksum, tokens, kv),
        Some(packed) => {
            let packed = (positions - unpacked_end(model, positions), packed);
            agent.engine.packed_prefix(container.checksum, tokens, packed, (!model.resumes_anywhere()).then_some(kv))?
        }
    };
    Ok(Received { prefix, to_recompute, bytes: header.elements(header.entries) * format.size() + header.state_bytes() })
}

/// The part in which heads have dropped tokens, if any has, and the tokens after that.
fn decode_full_layers(model: &Model, header: &KvHeader, body: &Body) -> Result<(Option<PackedKv>, DenseKv)> {
    let (format, positions) = (model.placement.format, header.positions);
    let rotations = Rotations::new(&model.spec, positions);
    let heads = || (0..header.heads()).into_par_iter().map(|head| body.head(head, &rotations));
    if body.kept.is_all() {
        let (keys, values) = body.stored_as(format).unwrap_or_else(|| {
            let encoded = heads().map(|head| (encode(&head.keys, format), encode(&head.values, format)));
            let (keys, values): (Vec<_>, Vec<_>) = encoded.unzip();
            (keys.concat().into(), values.concat().into())
        });
        return Ok((None, DenseKv { format, tokens: positions, keys, values }));
    }

    let tokens = unpacked_end(model, positions);
    if (0..header.heads()).any(|head| body.kept.of(head).filter(|&at| at >= positions - tokens).count() < tokens) {
        return Err(Error::damaged("it lacks some keys of its last page"));
    }
    let (mut packed, mut last_keys, mut last_values) = (PackedKv::default(), Vec::new(), Vec::new());
    for Head { mut keys, mut values } in heads().collect::<Vec<_>>() {
        require_finite(format, [&encode(&keys, format), &encode(&values, format)]).map_err(Error::damaged)?;
        let end = keys.len() - tokens * header.head_dim;
        last_keys.extend(encode(&keys.split_off(end), format));
        last_values.extend(encode(&values.split_off(end), format));
        packed.lengths.push(end / header.head_dim);
        packed.keys.extend(keys);
        packed.values.extend(values);
    }
    Ok((Some(packed), DenseKv { format, tokens, keys: last_keys.into(), values: last_values.into() }))
}

fn in_format(kv: DenseKv, format: Format) -> DenseKv {
    let [keys, values] = [kv.keys, kv.values].map(|bytes| converted(bytes, kv.format, format));
    DenseKv { format, tokens: kv.tokens, keys, values }
}

fn converted(bytes: Bytes, from: Format, to: Format) -> Bytes {
    if from == to { bytes } else { encode(&Vec::from_iter(decode(&bytes, from)), to).into() }
}
