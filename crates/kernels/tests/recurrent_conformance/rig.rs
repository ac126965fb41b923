//! One recurrent layer on a back end, with the buffers and pages that a step needs.

use std::ops::Range;
use std::sync::Arc;

use rekindle_kernels::state::{DenseState, Snapshot, StateLayout, StateSpan};
use rekindle_kernels::{
    AttentionShape, Backend, Batch, KvGroup, Limits, PAGE_TOKENS, PageCopy, PageId, PageIo, RecurrentInputs, Slabs,
    Slots,
};

use super::cases::{Case, INPUT_SCALE, LAYER, Values};
use crate::inputs::matrix;

pub const LIMITS: Limits = Limits { rows: 1024, outputs: 32, context: 1024 };
/// The states that there are pages for.
pub const STATES: usize = 24;
const KV: AttentionShape = AttentionShape { layers: 1, query_heads: 1, kv_heads: 1, head_dim: 64 };

/// A sequence's part of a step. States are named by their index.
#[derive(Debug, Clone)]
pub struct Part {
    pub state: usize,
    pub start: usize,
    pub tokens: Vec<u32>,
    pub confirmed: usize,
    /// The position and state of each.
    pub snapshots: Vec<(usize, usize)>,
}

impl Part {
    /// Confirms these `positions` of a sequence of `tokens`.
    pub fn of(state: usize, tokens: &[u32], positions: Range<usize>) -> Self {
        let (start, confirmed) = (positions.start, positions.end);
        Self { state, start, tokens: tokens[positions].to_vec(), confirmed, snapshots: Vec::new() }
    }
}

/// A state's pages fall as its index rises. That of the other layer is never written.
fn pages(state: usize) -> Vec<PageId> {
    [2 * (STATES - state) - 1, 2 * (STATES - state) - 2].map(|page| page as PageId).into()
}

pub fn batch(parts: &[Part]) -> Batch {
    let (mut batch, table_pages) = (Batch::default(), LIMITS.context / PAGE_TOKENS);
    for (index, part) in parts.iter().enumerate() {
        let table = Vec::from_iter((index * table_pages..(index + 1) * table_pages).map(|page| page as PageId));
        batch.push(&part.tokens, [Slots::new(part.start, &table)]);
        let snapshots = part.snapshots.iter().map(|&(position, state)| Snapshot { position, pages: pages(state) });
        let (pages, confirmed, snapshots) = (pages(part.state), part.confirmed, snapshots.collect());
        batch.states.push(StateSpan { pages, confirmed, snapshots });
    }
    // A GPU then replays short steps as graphs, with other pages, positions and snapshots than they were recorded with.
    batch.recurs = batch.tokens.len() <= 64;
    batch
}

pub struct Rig<'a, B: Backend> {
    pub backend: &'a mut B,
    pub values: Values,
    pub layout: StateLayout,
    layer: B::RecurrentLayer,
    /// The table and buffer of the input rows, and then those of any separate per-head columns.
    inputs: Vec<(B::Matrix, B::Floats)>,
    pages: B::StatePages,
    /// The reference has none.
    io: Option<Arc<dyn PageIo>>,
    scratch: B::RecurrentScratch,
    loaded: B::Batch,
    operand: B::Operand,
    /// Multiplying by it turns the operand into rows that can be read.
    identity: B::Matrix,
    out: B::Floats,
    _kv_pages: B::Pages,
}

impl<'a, B: Backend> Rig<'a, B> {
    pub fn new(backend: &'a mut B, case: Case) -> Self {
        let (values, shape, layout) = (Values::new(case), case.shape, backend.state_layout(case.shape));
        let (width, input_width) = (shape.value_width(), shape.input_width());
        let split = if case.separate { shape.columns().per_head().start } else { input_width };
        let inputs = [0..split, split..input_width].into_iter().filter(|columns| !columns.is_empty()).map(|columns| {
            let width = columns.len();
            (matrix(backend, &values.table(columns), width), backend.floats(LIMITS.rows, width).unwrap())
        });
        let inputs = inputs.collect();
        // The pool's pages are larger than this layer's, and leave the end of each slab unused.
        let (page_bytes, kv_bytes) = (layout.page_bytes() + 4096, backend.page_bytes(KV));
        let slabs = Slabs { count: STATES, bytes: (2 * page_bytes).next_multiple_of(kv_bytes) };
        let kv_pages = backend.shared_pages(&[KV], slabs).unwrap().remove(0);
        let pages = backend.state_pages(&kv_pages, page_bytes).unwrap();
        let identity = Vec::from_iter((0..width * width).map(|at| f32::from(at / width == at % width)));
        Self {
            layer: backend.recurrent_layer(values.weights()).unwrap(),
            io: backend.state_io(&pages).ok(),
            scratch: backend.recurrent_scratch(LIMITS.rows, LIMITS.outputs, shape).unwrap(),
            loaded: batch_buffer(backend),
            operand: backend.operand(LIMITS.rows, width).unwrap(),
            identity: matrix(backend, &identity, width),
            out: backend.floats(LIMITS.rows, width).unwrap(),
            _kv_pages: kv_pages,
            backend,
            values,
            layout,
            inputs,
            pages,
        }
    }

    /// Runs the layer and then `more`, which must be the same at every call.
    pub fn queue(&mut self, batch: &Batch, more: impl FnOnce(&mut B, &B::Batch) -> rekindle_kernels::Result<()>) {
        let operations = |backend: &mut B, batch: &B::Batch| {
            for (table, rows) in &mut self.inputs {
                backend.embed(batch, table, INPUT_SCALE, rows)?;
            }
            let inputs = RecurrentInputs { rows: &self.inputs[0].1, per_head: self.inputs.get(1).map(|own| &own.1) };
            backend.recur(batch, &self.layer, inputs, &mut self.pages, &mut self.scratch, &mut self.operand)?;
            backend.project(&self.operand, &self.identity, &mut self.out)?;
            more(backend, batch)
        };
        self.backend.run(batch, &mut self.loaded, operations).unwrap();
    }

    /// The output rows of each span of the last step, which had these `parts`.
    pub fn read(&mut self, parts: &[Part]) -> Vec<Vec<Vec<f32>>> {
        let values = self.backend.read(&self.out, parts.iter().map(|part| part.tokens.len()).sum()).unwrap();
        let mut rows = values.chunks(self.layout.shape.value_width()).map(<[f32]>::to_vec);
        parts.iter().map(|part| rows.by_ref().take(part.tokens.len()).collect()).collect()
    }

    pub fn step(&mut self, parts: &[Part]) -> Vec<Vec<Vec<f32>>> {
        self.queue(&batch(parts), |_, _| Ok(()));
        self.read(parts)
    }

    /// A step that confirms these `positions` of one sequence.
    pub fn span(&mut self, state: usize, tokens: &[u32], positions: Range<usize>) -> Vec<Vec<f32>> {
        self.step(&[Part::of(state, tokens, positions)]).remove(0)
    }

    /// Each copy is from a state to another.
    pub fn copy(&mut self, copies: &[(usize, usize)]) {
        let copy = |&(from, to)| PageCopy { from: pages(from)[LAYER], to: pages(to)[LAYER], tokens: 0 };
        self.backend.copy_states(&mut self.pages, &Vec::from_iter(copies.iter().map(copy))).unwrap();
    }

    fn io(&mut self) -> &dyn PageIo {
        self.backend.wait().unwrap();
        self.io.as_deref().expect("the back end has no page I/O")
    }

    /// The way in and out of a page that lies in the same slab as `state`, and that no step uses.
    pub fn neighbour(&self, state: usize) -> (Arc<dyn PageIo>, PageId) {
        (self.io.clone().expect("the back end has no page I/O"), pages(state)[1 - LAYER])
    }

    fn page(&mut self, page: PageId) -> Vec<u8> {
        let mut bytes = vec![0xFF; self.io().page_bytes()];
        self.io().read(page, 0, &mut bytes).unwrap();
        bytes
    }

    pub fn bytes(&mut self, state: usize) -> Vec<u8> {
        self.page(pages(state)[LAYER])
    }

    /// Fills the rest of the page with zeros.
    pub fn set_bytes(&mut self, state: usize, mut bytes: Vec<u8>) {
        bytes.resize(self.io().page_bytes(), 0);
        self.io().write(pages(state)[LAYER], &bytes).unwrap();
    }

    pub fn zero(&mut self, state: usize) {
        self.io().zero(pages(state)[LAYER]).unwrap();
    }

    pub fn dense(&mut self, state: usize, position: usize) -> DenseState {
        DenseState::from_page(self.layout, &self.bytes(state), position)
    }

    pub fn set_dense(&mut self, state: usize, position: usize, dense: &DenseState) {
        self.set_bytes(state, dense.to_page(self.layout, position));
    }

    /// Checks that no step wrote to the other layer's pages, or past this layer's part of its own.
    pub fn assert_in_bounds(&mut self) {
        for state in 0..STATES {
            let (other, own) = (self.page(pages(state)[1 - LAYER]), self.bytes(state));
            let mut outside = other.iter().chain(&own[self.layout.page_bytes()..]);
            assert!(outside.all(|&byte| byte == 0), "a step wrote beside state {state}");
        }
    }
}

pub fn batch_buffer<B: Backend>(backend: &mut B) -> B::Batch {
    backend.batch(LIMITS, &[KvGroup::full(KV)]).unwrap()
}
