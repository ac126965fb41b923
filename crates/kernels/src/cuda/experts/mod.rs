//! Mixtures of experts: routing, a gated product, the product back, and each row's weighted sum. See routing.cu.
//!
//! Routes stay on the card and grids depend only on the row count, so a step with experts is replayed like any other.

mod live_rows;
mod matrices;
mod parameters;
mod product;

pub use live_rows::LiveRows;
use matrices::{ExpertMatrices, Projection};
use parameters::{Groups, Router};
use product::{GroupedProduct, Routes};

use super::buffers::{Rows, Vector, padded_rows};
use super::compile::{Target, Unit};
use super::defines::ExpertFeatures;
use super::memory::{Memory, Place};
use super::module::{Kernel, Module};
use super::stream::{Argument, ByValue, Grid, Stream};
use crate::{ExpertLayer, ExpertShape, Format, Result};

/// In a block of `route`, each for a row.
const ROUTING_WARPS: usize = 4;

/// One layer's experts.
pub struct Experts {
    shape: ExpertShape,
    route: Kernel,
    combine: Kernel,
    gate_up: GroupedProduct,
    down: GroupedProduct,
    scales: Vector,
    /// `None` if the scores are a softmax.
    choice_bias: Option<Vector>,
    epsilon: f32,
    renormalize: bool,
}

impl Experts {
    pub(super) fn new(stream: &Stream, target: Target, layer: ExpertLayer) -> Result<Self> {
        layer.assert_consistent();
        let ExpertLayer { shape, experts, gating, renormalize, last_is_shared, .. } = layer;
        let sigmoid = layer.sigmoid_scoring();
        let features =
            ExpertFeatures { ungated: experts[0].gate.is_none(), sigmoid_scores: sigmoid.is_some(), last_is_shared };
        let module = Module::load(stream.card, Unit::Routing(features), target)?;
        let product = |projection| {
            let matrices = ExpertMatrices::new(stream, target, experts, projection)?;
            GroupedProduct::new(stream, target, features, matrices, gating.into())
        };
        Ok(Self {
            shape,
            route: module.kernel("route")?,
            combine: module.kernel("combine")?,
            gate_up: product(if features.ungated { Projection::Up } else { Projection::GateUp })?,
            down: product(Projection::Down)?,
            scales: Vector::new(stream, &layer.scales())?,
            choice_bias: sigmoid.as_ref().map(|sigmoid| Vector::new(stream, &sigmoid.choice_bias)).transpose()?,
            epsilon: sigmoid.map_or(0.0, |sigmoid| sigmoid.epsilon),
            renormalize,
        })
    }
}

/// The routes of a step's rows, and the activations of their pairs.
pub struct ExpertScratch {
    shape: ExpertShape,
    /// The most rows, padding included.
    capacity: usize,
    weights: Memory,
    /// With two counters after them. See `Router` in routing.cu.
    group_sizes: Memory,
    group_pairs: Memory,
    gated: Rows,
    outputs: Rows,
    experts_read: Memory,
}

/// The buffers of one use of a layer.
pub struct Activations<'a> {
    pub x: &'a Rows,
    pub router_logits: &'a Rows,
    /// How many of their rows are not padding.
    pub live_rows: Place<'a>,
    pub accumulate: bool,
    pub out: &'a mut Rows,
}

impl ExpertScratch {
    pub(super) fn new(stream: &Stream, target: Target, rows: usize, shape: ExpertShape) -> Result<Self> {
        let capacity = padded_rows(rows);
        let words = |count: usize| stream.zeroed(size_of::<u32>() * count, "activations");
        let pairs = capacity * shape.top_k;
        // As `Output` in routing.cu.
        let output_format = if target.format == Format::Bf16 { Format::Bf16 } else { Format::F32 };
        Ok(Self {
            shape,
            capacity,
            weights: words(pairs)?,
            group_sizes: words(shape.count + 2)?,
            group_pairs: words(shape.count * capacity)?,
            gated: Rows::new(stream, pairs, shape.intermediate_size, target.format)?,
            outputs: Rows::new(stream, pairs, shape.hidden_size, output_format)?,
            experts_read: stream.zeroed(size_of::<u64>(), "activations")?,
        })
    }

    pub(super) fn apply(&mut self, stream: &Stream, experts: &Experts, on: Activations) -> Result<()> {
        let Activations { x, router_logits, live_rows, accumulate, out } = on;
        let (rows, shape) = (x.count, self.shape);
        assert!(experts.shape == shape && rows <= self.capacity, "{rows} rows do not fit the experts' scratch");
        assert_eq!((x.width, router_logits.width, router_logits.count), (shape.hidden_size, shape.count, rows));
        out.prepare(rows, shape.hidden_size);
        if rows == 0 {
            return Ok(());
        }
        let address = |memory: &Memory| stream.address(memory.start(), 0);
        let router = Router {
            logits: address(&router_logits.memory),
            scales: address(&experts.scales.memory),
            live_rows: stream.address(live_rows, size_of::<u32>()),
            weights: address(&self.weights),
            groups: Groups {
                sizes: address(&self.group_sizes),
                pairs: address(&self.group_pairs),
                capacity: self.capacity as u32,
            },
            stride: router_logits.stride as u32,
            count: shape.count as u32,
            top_k: shape.top_k as u32,
            renormalize: experts.renormalize.into(),
            choice_bias: experts.choice_bias.as_ref().map_or(0, |bias| address(&bias.memory)),
            epsilon: experts.epsilon,
        };
        let (routes, router, accumulate) = (Routes { router, rows }, ByValue(router), usize::from(accumulate));
        let combined: [&dyn Argument; _] =
            [&router, &self.outputs.memory, &out.width, &out.stride, &accumulate, &out.memory, &self.experts_read];
        // SAFETY: the scratch was made for this shape and at least these rows, and the others were checked above.
        unsafe {
            if !experts.gate_up.routes_itself(routes) {
                let grid = Grid::new([rows.div_ceil(ROUTING_WARPS), 1, 1], 32 * ROUTING_WARPS);
                stream.launch(&experts.route, grid, &[&router, &rows])?;
            }
            experts.gate_up.run(stream, routes, x, &self.gated, Some(&experts.down))?;
            experts.down.run(stream, routes, &self.gated, &self.outputs, None)?;
            stream.launch(&experts.combine, Grid::over(rows + 1, out.stride / 4), &combined)
        }
    }

    pub(super) fn experts_read(&self, stream: &Stream) -> Result<u64> {
        let mut count = [0; size_of::<u64>()];
        stream.download(self.experts_read.start(), &mut count)?;
        Ok(u64::from_le_bytes(count))
    }
}
