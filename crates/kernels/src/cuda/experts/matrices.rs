//! One matrix of every expert of a layer, laid out in tiles. `Product` in routing.cu describes them.

use crate::cuda::buffers::{Vector, padded_width, upload_rows};
use crate::cuda::compile::{Target, Unit};
use crate::cuda::defines::ExpertFeatures;
use crate::cuda::memory::Memory;
use crate::cuda::module::{Kernel, Module};
use crate::cuda::quant::form::{Form, TILE_ROWS};
use crate::cuda::quant::pack::pack;
use crate::cuda::quant::widened_format;
use crate::cuda::stream::{Grid, Stream};
use crate::{Expert, Quant, Result, Tensor};

/// In a tile.
pub const COUPLES: usize = TILE_ROWS / 2;

/// Which of an expert's products a matrix is for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Projection {
    GateUp,
    /// Of experts without gates.
    Up,
    Down,
}

impl Projection {
    /// The tensors that it is made of, each with its bias.
    fn parts<'a>(self, expert: &Expert<'a>) -> [(Tensor<'a>, Option<&'a [f32]>); 2] {
        let Expert { gate, up, down, biases } = *expert;
        match self {
            Self::GateUp => {
                let gate = gate.expect("all of a layer's experts have gates, or none");
                [(gate, biases.map(|biases| biases.gate)), (up, biases.map(|biases| biases.up))]
            }
            Self::Up => [(up, None); 2],
            Self::Down => [(down, biases.map(|biases| biases.down)); 2],
        }
    }

    /// The row of the first or second part that is on this `side` of a couple.
    fn row(self, couple: usize, side: usize) -> usize {
        match self {
            Self::GateUp => couple,
            Self::Up | Self::Down => 2 * couple + side,
        }
    }

    fn tiles(self, rows: usize) -> usize {
        rows.div_ceil(if self == Self::GateUp { COUPLES } else { TILE_ROWS })
    }
}

pub struct ExpertMatrices {
    pub projection: Projection,
    pub weights: Memory,
    /// Two for each couple.
    pub biases: Option<Vector>,
    /// `None` for floats.
    pub form: Option<Form>,
    /// Of one expert.
    pub tiles: usize,
    pub tile_bytes: usize,
    /// The padded length of a row.
    pub inner: usize,
}

impl ExpertMatrices {
    /// The `experts` agree in their shapes and encodings.
    pub fn new(stream: &Stream, target: Target, experts: &[Expert], projection: Projection) -> Result<Self> {
        let [(first, bias), _] = projection.parts(&experts[0]);
        let (tiles, inner) = (projection.tiles(first.rows), padded_width(first.columns));
        let loader = Loader { stream, target, experts, projection, tiles, inner };
        let (weights, form, tile_bytes) = match first.encoding.quant() {
            Some(quant) => {
                let (weights, form) = loader.quantized(quant, first.columns)?;
                (weights, Some(form), form.tile_bytes(inner))
            }
            None => (loader.floats()?, None, loader.float_tile_bytes()),
        };
        let biases = bias.map(|_| Vector::new(stream, &loader.biases())).transpose()?;
        Ok(Self { projection, weights, biases, form, tiles, tile_bytes, inner })
    }

    pub fn expert_bytes(&self) -> usize {
        self.tiles * self.tile_bytes
    }
}

struct Loader<'a> {
    stream: &'a Stream,
    target: Target,
    experts: &'a [Expert<'a>],
    projection: Projection,
    tiles: usize,
    inner: usize,
}

impl Loader<'_> {
    fn quantized(&self, quant: Quant, columns: usize) -> Result<(Memory, Form)> {
        let Self { stream, experts, projection, tiles, .. } = *self;
        let packed = pack(quant, widened_format(self.target)?, [experts.len() * tiles, columns], |index| {
            let (tile, side) = (index / TILE_ROWS, index % TILE_ROWS / COUPLES);
            let (tensor, _) = projection.parts(&experts[tile / tiles])[side];
            let row = projection.row(tile % tiles * COUPLES + index % COUPLES, side);
            (row < tensor.rows).then(|| tensor.slice(row..row + 1).bytes)
        });
        let memory = stream.uploaded(&packed.bytes, "weights")?;
        Ok((memory, packed.form))
    }

    fn float_tile_bytes(&self) -> usize {
        TILE_ROWS * self.inner * self.target.format.size()
    }

    /// Each expert is uploaded row by row, and the card lays it out, which is much faster than the host could.
    fn floats(&self) -> Result<Memory> {
        let Self { stream, target, experts, projection, tiles, inner } = *self;
        let kernel =
            Module::load(stream.card, Unit::Routing(ExpertFeatures::default()), target)?.kernel("lay_out_tiles")?;
        let kernel = Kernel { starts_early: false, ..kernel };
        let expert_bytes = tiles * self.float_tile_bytes();
        let memory = Memory::uninitialized(stream.card, experts.len() * expert_bytes, "weights")?;
        let staged = stream.zeroed(expert_bytes, "weights")?;
        let (parts, step, distance) =
            if projection == Projection::GateUp { (2, 1, COUPLES * tiles) } else { (1, 2, 1) };
        let grid = Grid::over(tiles, self.float_tile_bytes() / 16);
        for (index, expert) in experts.iter().enumerate() {
            for (side, (tensor, _)) in projection.parts(expert).into_iter().take(parts).enumerate() {
                upload_rows(stream, tensor, target.format, &staged, side * expert_bytes / 2)?;
            }
            let out = memory.at(index * expert_bytes);
            // SAFETY: both buffers hold the expert's tiles.
            unsafe { stream.launch(&kernel, grid, &[&staged, &inner, &step, &distance, &out]) }?;
        }
        // A product reads its weights without waiting for earlier kernels.
        stream.wait()?;
        Ok(memory)
    }

    fn biases(&self) -> Vec<f32> {
        let Self { experts, projection, tiles, .. } = *self;
        let of_expert = |expert| {
            let parts = projection.parts(expert);
            (0..tiles * TILE_ROWS).map(move |index| {
                let (couple, side) = (index / 2, index % 2);
                parts[side].1.and_then(|bias| bias.get(projection.row(couple, side))).copied().unwrap_or(0.0)
            })
        };
        experts.iter().flat_map(of_expert).collect()
    }
}
