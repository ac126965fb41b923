//! The device's memory, and how a step reaches it.

use crate::reference::Reference;
use crate::reference::math::Rows;
use crate::{Batch, Ceilings, DeviceOps, Error, Format, KvGroup, Limits, Result};

impl DeviceOps for Reference {
    type Vector = Vec<f32>;
    type Floats = Rows;
    type Operand = Rows;
    type Batch = Batch;

    fn describe(&self) -> String {
        "the plain reference".to_owned()
    }

    fn arithmetic(&self) -> String {
        format!("reference, {}{}", self.format, self.kv.arithmetic_suffix())
    }

    fn format(&self) -> Format {
        self.format
    }

    fn free_memory(&self) -> Result<usize> {
        Ok(usize::MAX)
    }

    fn measure_ceilings(&mut self) -> Result<Ceilings> {
        Err(Error::Unsupported("the reference is not a device and has no ceilings".to_owned()))
    }

    fn vector(&mut self, values: &[f32]) -> Result<Vec<f32>> {
        Ok(values.to_vec())
    }

    fn floats(&mut self, _rows: usize, _width: usize) -> Result<Rows> {
        Ok(Rows::new())
    }

    fn operand(&mut self, _rows: usize, _width: usize) -> Result<Rows> {
        Ok(Rows::new())
    }

    fn batch(&mut self, _limits: Limits, _groups: &[KvGroup]) -> Result<Batch> {
        Ok(Batch::default())
    }

    fn run(
        &mut self,
        batch: &Batch,
        loaded: &mut Batch,
        operations: impl FnOnce(&mut Self, &Batch) -> Result<()>,
    ) -> Result<()> {
        loaded.clone_from(&self.multi_step.follow(batch));
        operations(self, loaded)
    }

    fn read(&mut self, x: &Rows, rows: usize) -> Result<Vec<f32>> {
        Ok(x[..rows].concat())
    }

    fn read_at(&mut self, x: &Rows, places: &[[u32; 2]]) -> Result<Vec<f32>> {
        Ok(places.iter().map(|&[row, column]| x[row as usize][column as usize]).collect())
    }
}
