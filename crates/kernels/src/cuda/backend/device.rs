//! The device's memory, and how a step reaches it.

use crate::backend::ARITHMETIC_VERSION;
use crate::cuda::batch::{LoadedBatch, Route};
use crate::cuda::buffers::{Floats, Operand, Rows, Vector};
use crate::cuda::card::Card;
use crate::cuda::compile::Unit;
use crate::cuda::defines::{ExpertFeatures, HEAD_DIMS};
use crate::cuda::device::Cuda;
use crate::cuda::measure;
use crate::{Batch, Ceilings, DeviceOps, Format, KvFormat, KvGroup, Limits, Result};

/// Raise it when this back end's host code changes the bits of results or the layout of pages. Changes to the kernels
/// show in the hash of their sources, and changes to the models in `ARITHMETIC_VERSION`.
const HOST_CODE_VERSION: u32 = 3;

impl DeviceOps for Cuda {
    type Vector = Vector;
    type Floats = Floats;
    type Operand = Operand;
    type Batch = LoadedBatch;

    fn describe(&self) -> String {
        self.stream.card.name.clone()
    }

    fn arithmetic(&self) -> String {
        let (mut sources, features) = (blake3::Hasher::new(), ExpertFeatures::default());
        for unit in HEAD_DIMS
            .map(|head_dim| Unit::Attention { head_dim, kv: KvFormat::Full })
            .into_iter()
            .chain([Unit::Rows, Unit::Sampling, Unit::Routing(features), Unit::GroupedProduct(None, features)])
            .chain(Unit::quantized(false))
            .chain(Unit::RECURRENT)
        {
            sources.update(unit.fingerprint(self.target).as_bytes());
        }
        let (Card { name, libraries, .. }, sources) = (self.stream.card, sources.finalize().to_hex());
        let kv = self.kv.arithmetic_suffix();
        let version = format!("{ARITHMETIC_VERSION}.{HOST_CODE_VERSION}");
        format!("cuda {version}, {}, {name}, {libraries}, kernels {sources:.32}{kv}", self.format())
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

    fn vector(&mut self, values: &[f32]) -> Result<Vector> {
        Vector::new(&self.stream, values)
    }

    fn floats(&mut self, rows: usize, width: usize) -> Result<Floats> {
        Rows::new(&self.stream, rows, width, Format::F32).map(Floats)
    }

    fn operand(&mut self, rows: usize, width: usize) -> Result<Operand> {
        Rows::new(&self.stream, rows, width, self.format()).map(Operand)
    }

    fn batch(&mut self, limits: Limits, groups: &[KvGroup]) -> Result<LoadedBatch> {
        LoadedBatch::new(&self.stream, self.target, self.kv, limits, groups)
    }

    fn warm_up(&mut self, limits: Limits) -> Result<()> {
        self.products.warm_up(&self.stream, limits)
    }

    fn run(
        &mut self,
        batch: &Batch,
        loaded: &mut LoadedBatch,
        operations: impl FnOnce(&mut Self, &LoadedBatch) -> Result<()>,
    ) -> Result<()> {
        loaded.load(&self.stream, batch, &self.prefixes, &self.multi_step)?;
        self.live_rows.begin_step(&self.stream, batch)?;
        let outcome = self.launch_or_replay(loaded, operations);
        self.live_rows.end_step();
        outcome
    }

    fn wait(&mut self) -> Result<()> {
        self.stream.wait()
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

impl Cuda {
    fn launch_or_replay(
        &mut self,
        loaded: &mut LoadedBatch,
        operations: impl FnOnce(&mut Self, &LoadedBatch) -> Result<()>,
    ) -> Result<()> {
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
}
