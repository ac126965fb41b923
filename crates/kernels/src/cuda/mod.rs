//! The back end for NVIDIA GPUs from Ampere on. `docs/gpu.md` explains how it keeps results exact.
//!
//! The driver, NVRTC and cuBLASLt are loaded at run time, so building needs none of them.
#![allow(unsafe_code)]

mod attention;
mod batch;
mod blas;
mod buffers;
mod card;
mod compile;
mod encoder;
mod gate;
mod lanes;
mod measure;
mod memory;
mod module;
mod pages;
mod plans;
mod probe;
mod product;
mod quant;
mod read_at;
mod rowwise;
mod sampler;
mod schedule;
mod selector;
mod stream;
mod streamed;
mod tensor_map;

use std::sync::Arc;

pub use card::has_gpu;

use crate::backend::ARITHMETIC_VERSION;
use crate::run::{Gained, Lane, LaneChain};
use crate::sampling::{Pick, SampleBatch};
use crate::selection::{Blocks, Chain, Selection, Vocabulary};
use crate::{
    AttentionShape, Backend, Batch, Ceilings, Format, HeadNorms, Limits, Mask, Norm, PackedKv, PageCopy, PagePort,
    Result, SheetMap, Tensor,
};
use attention::{Attention, Layer};
use batch::{LoadedBatch, Route};
use buffers::{Floats, Matrix, Operand, Rows, Vector};
use card::Card;
use compile::{HEAD_DIMS, Target, Unit};
use encoder::EncoderKernels;
use lanes::Lanes;
use module::Module;
use pages::{Layout, Pages, Prefixes};
use product::{Gate, GatedMatrix, Products};
use quant::QuantizedLoader;
use read_at::Reader;
use rowwise::Rowwise;
use sampler::Sampler;
use selector::Selector;
use stream::Stream;

/// Raise it when this back end's host code changes the bits of results or the layout of pages. Changes to the kernels
/// show in the hash of their sources, and changes to the models in [`ARITHMETIC_VERSION`].
const HOST_CODE_VERSION: u32 = 2;

pub struct Cuda {
    stream: Stream,
    target: Target,
    module: Module,
    rowwise: Rowwise,
    products: Products,
    quantized: QuantizedLoader,
    sampler: Sampler,
    lanes: Lanes,
    reader: Reader,
    encoder: EncoderKernels,
    prefixes: Prefixes,
}

impl Cuda {
    /// Opens the GPU of this number, with the fastest kernels that it can run.
    pub fn new(ordinal: usize, format: Format) -> Result<Self> {
        let card = Card::get(ordinal)?;
        Self::on(card, format, card.architecture == 90)
    }

    /// Uses the kernels written for Ampere even on Hopper, so that one card can test both sets.
    pub fn with_ampere_kernels(ordinal: usize, format: Format) -> Result<Self> {
        Self::on(Card::get(ordinal)?, format, false)
    }

    fn on(card: &'static Card, format: Format, hopper: bool) -> Result<Self> {
        let (stream, target) = (Stream::new(card)?, Target { architecture: card.architecture, hopper, format });
        let module = Module::load(card, Unit::Rows, target)?;
        Ok(Self {
            rowwise: Rowwise::new(module)?,
            products: Products::new(&stream, module, format)?,
            quantized: QuantizedLoader::new(target),
            sampler: Sampler::new(&stream, Module::load(card, Unit::Sampling, target)?)?,
            lanes: Lanes::new(&stream, 1)?,
            reader: Reader::new(&stream, module)?,
            encoder: EncoderKernels::new(&stream, module)?,
            prefixes: Prefixes::default(),
            stream,
            target,
            module,
        })
    }

    fn layout(&self, shape: AttentionShape) -> Layout {
        Layout { shape, format: self.format() }
    }
}

impl Backend for Cuda {
    type Matrix = Matrix;
    type GatedMatrix = GatedMatrix;
    type Vector = Vector;
    type Floats = Floats;
    type Operand = Operand;
    type Pages = Pages;
    type Batch = LoadedBatch;
    type Selector = Selector;

    fn describe(&self) -> String {
        self.stream.card.name.clone()
    }

    fn arithmetic(&self) -> String {
        let mut sources = blake3::Hasher::new();
        for unit in HEAD_DIMS
            .map(|head_dim| Unit::Attention { head_dim })
            .into_iter()
            .chain([Unit::Rows, Unit::Sampling])
            .chain(Unit::quantized(false))
        {
            sources.update(unit.fingerprint(self.target).as_bytes());
        }
        let (Card { name, libraries, .. }, sources) = (self.stream.card, sources.finalize().to_hex());
        let version = format!("{ARITHMETIC_VERSION}.{HOST_CODE_VERSION}");
        format!("cuda {version}, {}, {name}, {libraries}, kernels {sources:.32}", self.format())
    }

    fn format(&self) -> Format {
        self.target.format
    }

    fn free_memory(&self) -> Result<usize> {
        self.stream.card.free_memory()
    }

    fn measure_ceilings(&mut self) -> Result<Ceilings> {
        measure::ceilings(&self.stream, self.module, &mut self.products, self.target.format)
    }

    fn matrix(&mut self, parts: &[Tensor], bias: Option<&[f32]>) -> Result<Matrix> {
        if parts[0].encoding.quant().is_some() {
            return self.quantized.matrix(&self.stream, parts, bias);
        }
        Matrix::new(&self.stream, self.format(), &[parts], bias)
    }

    fn gated_matrix(&mut self, gate: Tensor, up: Tensor) -> Result<GatedMatrix> {
        let matrix = match gate.encoding.quant() {
            Some(_) => self.quantized.gated_matrix(&self.stream, gate, up)?,
            None => Matrix::new(&self.stream, self.format(), &[&[gate], &[up]], None)?,
        };
        self.products.gated_matrix(&self.stream, matrix)
    }

    fn vector(&mut self, values: &[f32]) -> Result<Vector> {
        Vector::new(&self.stream, values)
    }

    fn floats(&mut self, rows: usize, width: usize) -> Result<Floats> {
        Rows::new(&self.stream, rows, width, Format::F32).map(Floats)
    }

    fn operand(&mut self, rows: usize, width: usize) -> Result<Operand> {
        Rows::new(&self.stream, rows, width, self.format()).map(Operand)
    }

    fn selector(&mut self, vocabulary: Vocabulary) -> Result<Selector> {
        Selector::new(&self.stream, self.target, vocabulary)
    }

    fn batch(&mut self, limits: Limits, shape: AttentionShape) -> Result<LoadedBatch> {
        LoadedBatch::new(&self.stream, limits, Attention::new(&self.stream, self.target, shape, limits)?)
    }

    fn page_bytes(&self, shape: AttentionShape) -> usize {
        self.layout(shape).page_bytes()
    }

    fn pages(&mut self, shape: AttentionShape, count: usize) -> Result<Pages> {
        Pages::new(&self.stream, self.layout(shape), count)
    }

    fn port(&mut self, pages: &Pages) -> Result<Arc<dyn PagePort>> {
        Ok(Arc::new(pages.pool.clone()))
    }

    fn sheet_map(&self, shape: AttentionShape) -> Result<SheetMap> {
        Ok(self.layout(shape).sheet_map())
    }

    fn copy_pages(&mut self, pages: &mut Pages, copies: &[PageCopy]) -> Result<()> {
        pages.copy(&self.stream, copies)
    }

    fn add_packed(&mut self, pages: &mut Pages, kv: &PackedKv) -> Result<u32> {
        self.prefixes.add(&self.stream, pages, kv)
    }

    fn remove_packed(&mut self, pages: &mut Pages, id: u32) -> Result<()> {
        self.prefixes.remove(pages, id);
        Ok(())
    }

    fn run(
        &mut self,
        batch: &Batch,
        loaded: &mut LoadedBatch,
        operations: impl FnOnce(&mut Self, &LoadedBatch) -> Result<()>,
    ) -> Result<()> {
        loaded.load(&self.stream, batch, &self.prefixes)?;
        loaded.follow(&self.stream, batch, &self.lanes)?;
        let graph = match loaded.route() {
            Route::Replay(graph) => return self.stream.replay(graph),
            Route::Launch => operations(self, loaded).map(|()| None)?,
            Route::Record => {
                self.stream.begin_recording()?;
                let graph = operations(self, loaded).and(self.stream.end_recording())?;
                self.stream.replay(&graph)?;
                Some(graph)
            }
        };
        loaded.remember(graph);
        Ok(())
    }

    fn embed(&mut self, batch: &LoadedBatch, table: &Matrix, out: &mut Floats) -> Result<()> {
        self.rowwise.embed(&self.stream, batch, table, &mut out.0)
    }

    fn angles(&mut self, batch: &LoadedBatch, frequencies: &Vector, out: &mut Floats) -> Result<()> {
        self.rowwise.angles(&self.stream, batch, frequencies, &mut out.0)
    }

    fn rms_norm(&mut self, x: &Floats, norm: &Norm<Self>, out: &mut Operand) -> Result<()> {
        self.rowwise.rms_norm(&self.stream, &x.0, &norm.gain, norm.epsilon, &mut out.0)
    }

    fn project(&mut self, x: &Operand, weights: &Matrix, out: &mut Floats) -> Result<()> {
        self.products.project(&self.stream, &x.0, weights, &mut out.0, false)
    }

    fn project_add(&mut self, x: &Operand, weights: &Matrix, out: &mut Floats) -> Result<()> {
        self.products.project(&self.stream, &x.0, weights, &mut out.0, true)
    }

    fn project_gated(&mut self, x: &Operand, weights: &GatedMatrix, out: &mut Operand) -> Result<()> {
        self.products.project_gated(&self.stream, &x.0, weights, Gate::Silu, &mut out.0)
    }

    fn rotate_and_store(
        &mut self,
        batch: &LoadedBatch,
        qkv: &mut Floats,
        norms: Option<&HeadNorms<Self>>,
        angles: &Floats,
        pages: &mut Pages,
        layer: usize,
    ) -> Result<()> {
        Layer::new(&self.stream, batch, &pages.pool, layer, &qkv.0).rotate_and_store(norms, &angles.0)
    }

    fn attend(
        &mut self,
        batch: &LoadedBatch,
        qkv: &Floats,
        pages: &Pages,
        layer: usize,
        mask: Mask,
        out: &mut Operand,
    ) -> Result<()> {
        Layer::new(&self.stream, batch, &pages.pool, layer, &qkv.0).attend(mask, &mut out.0)
    }

    fn weigh_keys(
        &mut self,
        batch: &LoadedBatch,
        qkv: &Floats,
        pages: &Pages,
        layer: usize,
        out: &mut Vec<Vec<u64>>,
    ) -> Result<()> {
        out.resize(batch.questions.len(), Vec::new());
        let layer = Layer::new(&self.stream, batch, &pages.pool, layer, &qkv.0);
        batch.questions.iter().zip(out).try_for_each(|(&question, out)| layer.weigh_keys(question, out))
    }

    fn gather(&mut self, batch: &LoadedBatch, x: &Floats, out: &mut Floats) -> Result<()> {
        self.rowwise.gather(&self.stream, batch, &x.0, &mut out.0)
    }

    fn gather_operand(&mut self, batch: &LoadedBatch, x: &Operand, out: &mut Operand) -> Result<()> {
        self.rowwise.gather(&self.stream, batch, &x.0, &mut out.0)
    }

    fn wait(&mut self) -> Result<()> {
        self.stream.wait()
    }

    fn sample(&mut self, logits: &Floats, requests: &SampleBatch, picks: &mut Vec<Pick>) -> Result<()> {
        self.sampler.sample(&self.stream, &logits.0, requests, &self.lanes, picks)
    }

    fn select(
        &mut self,
        selector: &mut Selector,
        logits: &Floats,
        blocks: &Blocks,
        chains: &[Chain],
    ) -> Result<Vec<Selection>> {
        selector.select(&self.stream, &logits.0, blocks, chains)
    }

    fn start_run(&mut self, lanes: &[Lane], requests: &SampleBatch) -> Result<()> {
        self.sampler.start_run(&self.stream, lanes, requests)?;
        self.lanes.start(&self.stream, lanes)
    }

    fn queue_drafts(
        &mut self,
        selector: &mut Selector,
        logits: &Floats,
        blocks: &Blocks,
        chains: &[LaneChain],
    ) -> Result<()> {
        selector.queue_drafts(&self.stream, &logits.0, blocks, chains, &self.lanes)
    }

    fn queue_picks(&mut self, logits: &Floats) -> Result<()> {
        self.sampler.queue_picks(&self.stream, &logits.0, &mut self.lanes)
    }

    fn finish_run(&mut self) -> Result<Vec<Vec<Gained>>> {
        self.sampler.finish_run(&self.stream, &mut self.lanes)
    }

    fn read(&mut self, x: &Floats, rows: usize) -> Result<Vec<f32>> {
        let mut padded = vec![0f32; rows * x.0.stride];
        self.stream.download(x.0.row(0), bytemuck::cast_slice_mut(&mut padded))?;
        Ok(padded.chunks(x.0.stride).flat_map(|row| &row[..x.0.width]).copied().collect())
    }

    fn read_at(&mut self, x: &Floats, places: &[[u32; 2]]) -> Result<Vec<f32>> {
        self.reader.read_at(&self.stream, &x.0, places)
    }
}
