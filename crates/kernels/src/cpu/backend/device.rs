//! The device's memory, and how a step reaches it.

use crate::backend::ARITHMETIC_VERSION;
use crate::cpu::batch::LoadedBatch;
use crate::cpu::buffers::{Floats, Operand};
use crate::cpu::{Cpu, host, measure, quant};
use crate::{Batch, Ceilings, DeviceOps, Format, KvGroup, Limits, Quant, Result};

impl DeviceOps for Cpu {
    type Vector = Vec<f32>;
    type Floats = Floats;
    type Operand = Operand;
    type Batch = LoadedBatch;

    fn describe(&self) -> String {
        let plural = if self.threads() == 1 { "" } else { "s" };
        let extension = quant::choose(self.isa, Quant::Q8_0).extension();
        let extension = extension.map_or(String::new(), |extension| format!(" with {extension}"));
        format!("{}, {} thread{plural}, {}{extension}", host::processor_name(), self.threads(), self.isa)
    }

    fn arithmetic(&self) -> String {
        let (architecture, kv) = (std::env::consts::ARCH, self.kv.arithmetic_suffix());
        format!("CPU kernels {ARITHMETIC_VERSION}, {architecture}, {}, {}{kv}", self.isa, self.format())
    }

    fn format(&self) -> Format {
        self.kernel.layout().format
    }

    fn free_memory(&self) -> Result<usize> {
        Ok(host::free_memory())
    }

    fn measure_ceilings(&mut self) -> Result<Ceilings> {
        measure::ceilings(&*self.kernel, self.streaming, self.quantized.then_some(self.isa), &mut self.pool)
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

    fn batch(&mut self, _: Limits, groups: &[KvGroup]) -> Result<LoadedBatch> {
        Ok(LoadedBatch::new(groups))
    }

    fn run(
        &mut self,
        batch: &Batch,
        loaded: &mut LoadedBatch,
        operations: impl FnOnce(&mut Self, &LoadedBatch) -> Result<()>,
    ) -> Result<()> {
        loaded.load(&self.multi_step.follow(batch));
        operations(self, loaded)
    }

    fn read(&mut self, x: &Floats, rows: usize) -> Result<Vec<f32>> {
        Ok((0..rows).flat_map(|row| x.row(row)).copied().collect())
    }

    fn read_at(&mut self, x: &Floats, places: &[[u32; 2]]) -> Result<Vec<f32>> {
        Ok(places.iter().map(|&[row, column]| x.row(row as usize)[column as usize]).collect())
    }
}
