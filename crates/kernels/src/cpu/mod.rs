//! The CPU back end.
//!
//! A kernel holds the inner loops for one instruction set and format, and states the layout that they read.
//! The drivers of products and attention do the blocking and the threads, and are the same for every kernel.

#![allow(unsafe_code)]

mod attention;
mod batch;
mod buffers;
mod encoder;
mod gelu;
mod groups;
mod host;
mod kernel;
mod layout;
mod matmul;
mod matrix;
mod measure;
mod memory;
mod pages;
mod pool;
mod prefetch;
mod product;
mod quant;
mod rotary;
mod rowwise;
mod sampler;
mod selector;
mod sheet;
mod simd;
mod store;
mod tile;
mod vector_ops;

use std::sync::Arc;

use attention::{Attention, Context};
use batch::LoadedBatch;
use buffers::{Floats, Operand};
pub use host::free_memory;
pub use kernel::Isa;
use kernel::Kernel;
use matrix::{GatedMatrix, Matrix, Packer};
use memory::Arena;
use pages::Pages;
use pool::Pool;
use rotary::Rotation;
pub use rotary::sin_cos;
use selector::Selector;
use sheet::SheetLayout;
use store::Store;

use crate::backend::ARITHMETIC_VERSION;
use crate::lanes::{Lanes, run_on_the_host};
use crate::sampling::{Pick, SampleBatch};
use crate::selection::{Blocks, Chain, Selection, Vocabulary};
use crate::{
    AttentionShape, Backend, Batch, Ceilings, Error, Format, HeadNorms, Limits, Mask, Norm, PackedKv, PageCopy,
    PagePort, Result, SheetMap, Tensor,
};

/// More threads than any machine has cores.
const MAX_THREADS: usize = 1024;

/// The host's processor.
pub struct Cpu {
    isa: Isa,
    kernel: Box<dyn Kernel>,
    pool: Pool,
    arena: Arena,
    attention: Attention,
    /// Whether any matrix is quantized, so that the integer instructions set the ceiling.
    quantized: bool,
    lanes: Lanes,
}

impl Cpu {
    /// With the fastest kernels that the processor can run. By default there is a thread for each physical core that
    /// the process may use.
    pub fn new(format: Format, threads: Option<usize>) -> Result<Self> {
        Self::with_isa(Isa::supported()[0], format, threads)
    }

    pub fn with_isa(isa: Isa, format: Format, threads: Option<usize>) -> Result<Self> {
        let kernel = isa.kernel(format).ok_or_else(|| {
            Error::Unavailable(format!(
                "this processor cannot run the {isa} kernels; its best are {}",
                Isa::supported()[0]
            ))
        })?;
        let isa = if isa == Isa::Avx512Bf16 && format != Format::Bf16 { Isa::Avx512 } else { isa };
        let threads = threads.unwrap_or_else(host::default_threads);
        if !(1..=MAX_THREADS).contains(&threads) {
            return Err(Error::Unsupported(format!("cannot run on {threads} threads; ask for 1 to {MAX_THREADS}")));
        }
        Ok(Self {
            isa,
            kernel,
            pool: Pool::new(threads)?,
            arena: Arena::default(),
            attention: Attention::default(),
            quantized: false,
            lanes: Lanes::default(),
        })
    }

    pub fn threads(&self) -> usize {
        self.pool.threads()
    }

    fn packer(&mut self) -> Packer<'_> {
        Packer {
            isa: self.isa,
            layout: self.kernel.layout(),
            quantized: &mut self.quantized,
            pool: &mut self.pool,
            arena: &mut self.arena,
        }
    }
}

impl Backend for Cpu {
    type Matrix = Matrix;
    type GatedMatrix = GatedMatrix;
    type Vector = Vec<f32>;
    type Floats = Floats;
    type Operand = Operand;
    type Pages = Pages;
    type Batch = LoadedBatch;
    type Selector = Selector;

    fn describe(&self) -> String {
        let plural = if self.threads() == 1 { "" } else { "s" };
        format!("{}, {} thread{plural}, {}", host::processor_name(), self.threads(), self.isa)
    }

    fn arithmetic(&self) -> String {
        format!("CPU kernels {ARITHMETIC_VERSION}, {}, {}, {}", std::env::consts::ARCH, self.isa, self.format())
    }

    fn format(&self) -> Format {
        self.kernel.layout().format
    }

    fn free_memory(&self) -> Result<usize> {
        Ok(host::free_memory())
    }

    fn measure_ceilings(&mut self) -> Result<Ceilings> {
        measure::ceilings(&*self.kernel, self.quantized.then_some(self.isa), &mut self.pool)
    }

    fn matrix(&mut self, parts: &[Tensor], bias: Option<&[f32]>) -> Result<Matrix> {
        Matrix::pack(self.packer(), parts, bias)
    }

    fn gated_matrix(&mut self, gate: Tensor, up: Tensor) -> Result<GatedMatrix> {
        GatedMatrix::pack(self.packer(), gate, up)
    }

    fn vector(&mut self, values: &[f32]) -> Result<Vec<f32>> {
        Ok(values.to_vec())
    }

    fn floats(&mut self, rows: usize, width: usize) -> Result<Floats> {
        Floats::new(rows, width)
    }

    fn operand(&mut self, rows: usize, width: usize) -> Result<Operand> {
        Operand::new(self.kernel.layout(), rows, width)
    }

    fn selector(&mut self, vocabulary: Vocabulary) -> Result<Selector> {
        Selector::new(vocabulary)
    }

    fn batch(&mut self, _: Limits, _: AttentionShape) -> Result<LoadedBatch> {
        Ok(LoadedBatch::default())
    }

    fn page_bytes(&self, shape: AttentionShape) -> usize {
        Store::page_bytes(SheetLayout::new(self.kernel.layout(), shape.head_dim), shape)
    }

    fn pages(&mut self, shape: AttentionShape, count: usize) -> Result<Pages> {
        Pages::new(SheetLayout::new(self.kernel.layout(), shape.head_dim), shape, count)
    }

    fn port(&mut self, pages: &Pages) -> Result<Arc<dyn PagePort>> {
        Ok(pages.store.clone())
    }

    fn sheet_map(&self, shape: AttentionShape) -> Result<SheetMap> {
        Ok(SheetLayout::new(self.kernel.layout(), shape.head_dim).map())
    }

    fn copy_pages(&mut self, pages: &mut Pages, copies: &[PageCopy]) -> Result<()> {
        pages.copy(&mut self.pool, copies);
        Ok(())
    }

    fn add_packed(&mut self, pages: &mut Pages, kv: &PackedKv) -> Result<u32> {
        pages.add_packed(&mut self.pool, kv)
    }

    fn remove_packed(&mut self, pages: &mut Pages, id: u32) -> Result<()> {
        pages.remove_packed(id);
        Ok(())
    }

    fn run(
        &mut self,
        batch: &Batch,
        loaded: &mut LoadedBatch,
        operations: impl FnOnce(&mut Self, &LoadedBatch) -> Result<()>,
    ) -> Result<()> {
        loaded.load(&self.lanes.follow(batch));
        operations(self, loaded)
    }

    fn embed(&mut self, batch: &LoadedBatch, table: &Matrix, out: &mut Floats) -> Result<()> {
        rowwise::embed(&mut self.pool, &batch.batch.tokens, table, out);
        Ok(())
    }

    fn angles(&mut self, batch: &LoadedBatch, frequencies: &Vec<f32>, out: &mut Floats) -> Result<()> {
        rotary::angles(&mut self.pool, batch, frequencies, out);
        Ok(())
    }

    fn rms_norm(&mut self, x: &Floats, norm: &Norm<Self>, out: &mut Operand) -> Result<()> {
        let kernel = &*self.kernel;
        rowwise::normalize(kernel, &mut self.pool, x, out, |row| kernel.rms_norm(row, &norm.gain, norm.epsilon));
        Ok(())
    }

    fn project(&mut self, x: &Operand, weights: &Matrix, out: &mut Floats) -> Result<()> {
        matmul::project(&*self.kernel, &mut self.pool, x, weights, out, false);
        Ok(())
    }

    fn project_add(&mut self, x: &Operand, weights: &Matrix, out: &mut Floats) -> Result<()> {
        matmul::project(&*self.kernel, &mut self.pool, x, weights, out, true);
        Ok(())
    }

    fn project_gated(&mut self, x: &Operand, weights: &GatedMatrix, out: &mut Operand) -> Result<()> {
        matmul::project_gated(&*self.kernel, &mut self.pool, x, weights, Kernel::gate, out);
        Ok(())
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
        Rotation { kernel: &*self.kernel, norms, angles }.rotate_and_store(&mut self.pool, batch, qkv, pages, layer);
        Ok(())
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
        self.attention.run(&*self.kernel, &mut self.pool, &Context::new(batch, pages, layer, mask), qkv, out)
    }

    fn weigh_keys(
        &mut self,
        batch: &LoadedBatch,
        qkv: &Floats,
        pages: &Pages,
        layer: usize,
        out: &mut Vec<Vec<u64>>,
    ) -> Result<()> {
        out.resize(batch.batch.probes.len(), Vec::new());
        for (probe, out) in batch.batch.probes.iter().zip(out) {
            let context = Context::new(batch, pages, layer, Mask::CAUSAL);
            attention::weigh(&*self.kernel, &mut self.pool, &context, probe, qkv, out);
        }
        Ok(())
    }

    fn gather(&mut self, batch: &LoadedBatch, x: &Floats, out: &mut Floats) -> Result<()> {
        rowwise::gather(&batch.batch.outputs, x, out);
        Ok(())
    }

    fn gather_operand(&mut self, batch: &LoadedBatch, x: &Operand, out: &mut Operand) -> Result<()> {
        rowwise::gather_operand(&batch.batch.outputs, x, out);
        Ok(())
    }

    fn sample(&mut self, logits: &Floats, requests: &SampleBatch, picks: &mut Vec<Pick>) -> Result<()> {
        sampler::sample(&*self.kernel, &mut self.pool, logits, requests, picks);
        Ok(())
    }

    fn select(
        &mut self,
        selector: &mut Selector,
        logits: &Floats,
        blocks: &Blocks,
        chains: &[Chain],
    ) -> Result<Vec<Selection>> {
        Ok(selector.select(&*self.kernel, &mut self.pool, logits, blocks, chains))
    }

    run_on_the_host!();

    fn read(&mut self, x: &Floats, rows: usize) -> Result<Vec<f32>> {
        Ok((0..rows).flat_map(|row| x.row(row)).copied().collect())
    }

    fn read_at(&mut self, x: &Floats, places: &[[u32; 2]]) -> Result<Vec<f32>> {
        Ok(places.iter().map(|&[row, column]| x.row(row as usize)[column as usize]).collect())
    }
}
