//! The `kv` method: the sender's keys and values, less those that `select` drops, in as many bits as `quantize` leaves.

mod body;
mod kept;
mod quantize;
mod rotation;
mod scores;
mod select;

use rayon::prelude::*;
use rekindle_engine::Prefix;
use rekindle_kernels::{DenseKv, Encoding, Format, PackedKv, Tensor};
use safetensors::Dtype;

pub(crate) use self::body::TENSORS;
use self::body::{Body, Head};
use self::rotation::Rotation;
use crate::file::{KvHeader, Part, dtype};
use crate::{Agent, ContextFile, Error, Reading, Recipe, Result};

const TOKENS: &str = "tokens";

pub(crate) fn pack(reading: &mut Reading, recipe: Recipe) -> Result<ContextFile> {
    let (agent, tokens, dense) = (reading.agent, reading.tokens()?, reading.kv()?);
    let shape = agent.model().config.kv_groups()[0].shape;
    let recomputed = (tokens.len() as f64 * recipe.recompute.unwrap_or(0.0)) as usize;
    let kept = select::select(reading, &recipe, &tokens, tokens.len() - recomputed)?;
    let header = KvHeader {
        model: agent.model().name.clone(),
        fingerprint: agent.fingerprint()?,
        dtype: dtype(dense.format),
        layers: shape.layers,
        kv_heads: shape.kv_heads,
        head_dim: shape.head_dim,
        positions: kept.positions(),
        entries: kept.entries(),
        recomputed,
    };
    let rotation = Rotation::new(&agent.model().config, kept.positions());
    let mut parts = body::encode(&dense, &kept, &header, &recipe, &rotation)?;
    parts.extend(kept.part(&header));
    if !recipe.no_text {
        let bytes = tokens.iter().flat_map(|token| token.to_le_bytes()).collect();
        parts.push(Part { name: TOKENS, dtype: Dtype::U32, shape: vec![tokens.len()], bytes });
    }
    ContextFile::new(recipe, reading.source, Some(header), parts)
}

/// Whether the tensors are those that the header promises.
pub(crate) fn check(file: &ContextFile, header: &KvHeader) -> Result<()> {
    tokens(file, header)?;
    Body::read(file, header).map(drop)
}

pub(crate) struct Received {
    pub prefix: Prefix,
    pub to_recompute: Vec<u32>,
    pub bytes: usize,
}

/// Decodes KV that is for this agent's weights. Nothing reaches the engine before all of it has proved sound.
pub(crate) fn receive(agent: &Agent, file: &ContextFile, header: &KvHeader) -> Result<Received> {
    let (model, name) = (agent.model(), file.container.checksum);
    let (shape, format) = (model.config.kv_groups()[0].shape, model.placement.format);
    if (header.layers, header.kv_heads, header.head_dim) != (shape.layers, shape.kv_heads, shape.head_dim) {
        return Err(Error::damaged("its KV has another shape than the weights that it names"));
    }
    model.check_fits("the context", header.tokens())?;
    let mut tokens = tokens(file, header)?;
    if tokens.iter().any(|&token| token as usize >= model.config.vocab_size) {
        return Err(Error::damaged("it has tokens that its model does not know"));
    }
    let to_recompute = tokens.split_off(tokens.len() - header.recomputed);

    let body = Body::read(file, header)?;
    let rotation = Rotation::new(&model.config, header.positions);
    let heads = || (0..header.heads()).into_par_iter().map(|head| body.head(head, &rotation));
    let prefix = if body.kept.is_all() {
        let (keys, values) = body.stored_as(format).unwrap_or_else(|| {
            let encoded = heads().map(|head| (encode(&head.keys, format), encode(&head.values, format)));
            let (keys, values): (Vec<_>, Vec<_>) = encoded.unzip();
            (keys.concat().into(), values.concat().into())
        });
        require_finite(format, [&keys, &values]).map_err(Error::damaged)?;
        agent.engine.dense_prefix(
            name,
            tokens,
            rekindle_engine::SequenceKv {
                tokens: header.positions,
                groups: vec![DenseKv { format, tokens: header.positions, keys, values }],
            },
        )
    } else {
        let mut kv = PackedKv::default();
        for Head { keys, values } in heads().collect::<Vec<_>>() {
            require_finite(format, [&encode(&keys, format), &encode(&values, format)]).map_err(Error::damaged)?;
            kv.lengths.push(keys.len() / shape.head_dim);
            kv.keys.extend(keys);
            kv.values.extend(values);
        }
        agent.engine.packed_prefix(name, tokens, (header.positions, kv), None)?
    };
    Ok(Received { prefix, to_recompute, bytes: 2 * header.entries * shape.head_dim * format.size() })
}

/// The tokens that the KV stands for and those after it, or none in a file without its text.
fn tokens(file: &ContextFile, header: &KvHeader) -> Result<Vec<u32>> {
    if file.header().recipe.no_text {
        let needed = || Error::damaged("it leaves tokens to be recomputed, but does not have them");
        return (header.recomputed == 0).then(Vec::new).ok_or_else(needed);
    }
    let bytes = file.container.tensor(TOKENS, Dtype::U32, &[header.tokens()])?;
    Ok(bytes.as_chunks().0.iter().map(|&token| u32::from_le_bytes(token)).collect())
}

fn encode(values: &[f32], format: Format) -> Vec<u8> {
    match format {
        Format::F32 => values.iter().flat_map(|x| x.to_le_bytes()).collect(),
        Format::F16 => values.iter().flat_map(|&x| half::f16::from_f32(x).to_le_bytes()).collect(),
        Format::Bf16 => values.iter().flat_map(|&x| half::bf16::from_f32(x).to_le_bytes()).collect(),
    }
}

fn decode(bytes: &[u8], format: Format) -> impl Iterator<Item = f32> {
    Tensor { encoding: Encoding::Float(format), rows: 1, columns: bytes.len() / format.size(), bytes }.values()
}

/// A value that is not finite would outlast its request in a page, and spoil the next one that uses the page.
fn require_finite(format: Format, tensors: [&[u8]; 2]) -> Result<(), String> {
    // The exponent lies in an element's last two bytes, and is all ones in an infinity or a NaN.
    fn is_finite<const SIZE: usize>(bytes: &[u8], exponent: u16) -> bool {
        let high_bits = bytes.as_chunks::<SIZE>().0.iter().map(|x| u16::from_le_bytes([x[SIZE - 2], x[SIZE - 1]]));
        high_bits.fold(true, |finite, bits| finite & (bits & exponent != exponent))
    }
    let finite = tensors.iter().all(|bytes| match format {
        Format::F32 => is_finite::<4>(bytes, 0x7F80),
        Format::Bf16 => is_finite::<2>(bytes, 0x7F80),
        Format::F16 => is_finite::<2>(bytes, 0x7C00),
    });
    finite.then_some(()).ok_or_else(|| format!("its KV has numbers that are not finite in {format}"))
}
