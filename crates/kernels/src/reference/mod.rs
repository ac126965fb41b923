//! Every operation written as plainly as possible, with sums in f64. It is the oracle for the fast back ends.

mod attention;
mod checks;
mod encoder;
mod sample;
mod select;

pub use checks::{selector_edge_cases, upload};
pub use sample::sample_row;

use std::sync::Arc;

use crate::lanes::{Lanes, run_on_the_host};
use crate::sampling::{Pick, SampleBatch};
use crate::selection::{Blocks, Chain, Selection, Vocabulary};
use crate::{
    AttentionShape, Backend, Batch, Ceilings, Error, Format, HeadNorms, Limits, Mask, Norm, PAGE_TOKENS, PackedKv,
    PageCopy, PagePort, Result, SheetMap, Tensor,
};
use attention::Pages;
use select::Selector;

/// Rounds unquantized weights and KV to its format, and nothing else.
pub struct Reference {
    format: Format,
    lanes: Lanes,
}

impl Reference {
    pub fn new(format: Format) -> Self {
        Self { format, lanes: Lanes::default() }
    }
}

type Rows = Vec<Vec<f32>>;

pub struct Matrix {
    rows: Rows,
    bias: Vec<f32>,
}

impl Matrix {
    fn times(&self, x: &[f32]) -> impl Iterator<Item = f32> {
        self.rows.iter().zip(&self.bias).map(move |(row, bias)| dot(row, x) as f32 + bias)
    }
}

fn dot(a: &[f32], b: &[f32]) -> f64 {
    assert_eq!(a.len(), b.len());
    a.iter().zip(b).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum()
}

fn normalized(x: &[f32], norm: &Norm<Reference>) -> Vec<f32> {
    let scale = (dot(x, x) / x.len() as f64 + f64::from(norm.epsilon)).sqrt().recip() as f32;
    x.iter().zip(&norm.gain).map(|(x, gain)| x * scale * gain).collect()
}

fn no_layout() -> Error {
    Error::Unsupported("the reference's pages have no byte layout".to_owned())
}

impl Backend for Reference {
    type Matrix = Matrix;
    type GatedMatrix = (Matrix, Matrix);
    type Vector = Vec<f32>;
    type Floats = Rows;
    type Operand = Rows;
    type Pages = Pages;
    type Batch = Batch;
    type Selector = Selector;

    fn describe(&self) -> String {
        "the plain reference".to_owned()
    }

    fn arithmetic(&self) -> String {
        format!("reference, {}", self.format)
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

    fn matrix(&mut self, parts: &[Tensor], bias: Option<&[f32]>) -> Result<Matrix> {
        let format = if parts[0].encoding.quant().is_some() { Format::F32 } else { self.format };
        let values: Vec<f32> = parts.iter().flat_map(Tensor::values).map(|x| format.round(x)).collect();
        let rows: Rows = values.chunks(parts[0].columns).map(<[f32]>::to_vec).collect();
        Ok(Matrix { bias: bias.map_or(vec![0.0; rows.len()], <[f32]>::to_vec), rows })
    }

    fn gated_matrix(&mut self, gate: Tensor, up: Tensor) -> Result<(Matrix, Matrix)> {
        Ok((self.matrix(&[gate], None)?, self.matrix(&[up], None)?))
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

    fn selector(&mut self, vocabulary: Vocabulary) -> Result<Selector> {
        Ok(Selector::new(vocabulary))
    }

    fn batch(&mut self, _limits: Limits, _shape: AttentionShape) -> Result<Batch> {
        Ok(Batch::default())
    }

    fn page_bytes(&self, shape: AttentionShape) -> usize {
        PAGE_TOKENS * shape.token_bytes(self.format)
    }

    fn pages(&mut self, shape: AttentionShape, count: usize) -> Result<Pages> {
        Ok(Pages::new(shape, self.format, count))
    }

    fn port(&mut self, _pages: &Pages) -> Result<Arc<dyn PagePort>> {
        Err(no_layout())
    }

    fn sheet_map(&self, _shape: AttentionShape) -> Result<SheetMap> {
        Err(no_layout())
    }

    fn copy_pages(&mut self, pages: &mut Pages, copies: &[PageCopy]) -> Result<()> {
        copies.iter().for_each(|copy| pages.copy(copy));
        Ok(())
    }

    fn add_packed(&mut self, pages: &mut Pages, kv: &PackedKv) -> Result<u32> {
        Ok(pages.add_packed(kv))
    }

    fn remove_packed(&mut self, pages: &mut Pages, id: u32) -> Result<()> {
        pages.remove_packed(id);
        Ok(())
    }

    fn run(
        &mut self,
        batch: &Batch,
        loaded: &mut Batch,
        operations: impl FnOnce(&mut Self, &Batch) -> Result<()>,
    ) -> Result<()> {
        loaded.clone_from(&self.lanes.follow(batch));
        operations(self, loaded)
    }

    fn embed(&mut self, batch: &Batch, table: &Matrix, out: &mut Rows) -> Result<()> {
        *out = batch.tokens.iter().map(|&token| table.rows[token as usize].clone()).collect();
        Ok(())
    }

    fn angles(&mut self, batch: &Batch, frequencies: &Vec<f32>, out: &mut Rows) -> Result<()> {
        let row = |position: usize| {
            let angles = frequencies.iter().map(|frequency| position as f32 * frequency);
            angles.clone().map(f32::cos).chain(angles.map(f32::sin)).collect()
        };
        *out = batch.spans.iter().flat_map(|span| span.positions()).map(row).collect();
        Ok(())
    }

    fn rms_norm(&mut self, x: &Rows, norm: &Norm<Self>, out: &mut Rows) -> Result<()> {
        *out = x.iter().map(|row| normalized(row, norm)).collect();
        Ok(())
    }

    fn project(&mut self, x: &Rows, weights: &Matrix, out: &mut Rows) -> Result<()> {
        *out = x.iter().map(|row| weights.times(row).collect()).collect();
        Ok(())
    }

    fn project_add(&mut self, x: &Rows, weights: &Matrix, out: &mut Rows) -> Result<()> {
        for (row, sums) in x.iter().zip(out) {
            sums.iter_mut().zip(weights.times(row)).for_each(|(sum, product)| *sum += product);
        }
        Ok(())
    }

    fn project_gated(&mut self, x: &Rows, (gate, up): &(Matrix, Matrix), out: &mut Rows) -> Result<()> {
        let gated =
            |row: &Vec<f32>| gate.times(row).zip(up.times(row)).map(|(g, u)| g / (1.0 + (-g).exp()) * u).collect();
        *out = x.iter().map(gated).collect();
        Ok(())
    }

    fn rotate_and_store(
        &mut self,
        batch: &Batch,
        qkv: &mut Rows,
        norms: Option<&HeadNorms<Self>>,
        angles: &Rows,
        pages: &mut Pages,
        layer: usize,
    ) -> Result<()> {
        for span in &batch.spans {
            for (row, slot) in span.rows.clone().zip(span.slots()) {
                attention::rotate(&mut qkv[row], pages.shape, norms, &angles[row]);
                pages.store(batch.table(span), slot, layer, &qkv[row]);
            }
        }
        Ok(())
    }

    fn attend(
        &mut self,
        batch: &Batch,
        qkv: &Rows,
        pages: &Pages,
        layer: usize,
        mask: Mask,
        out: &mut Rows,
    ) -> Result<()> {
        out.clear();
        for span in &batch.spans {
            for (row, slot) in span.rows.clone().zip(span.slots()) {
                let visible = mask.visible(slot, span.slots().end);
                out.push(pages.attend(&qkv[row], span.packed, batch.table(span), visible, layer));
            }
        }
        Ok(())
    }

    fn weigh_keys(
        &mut self,
        batch: &Batch,
        qkv: &Rows,
        pages: &Pages,
        layer: usize,
        out: &mut Vec<Vec<u64>>,
    ) -> Result<()> {
        out.resize(batch.probes.len(), Vec::new());
        for (probe, out) in batch.probes.iter().zip(out) {
            let span = &batch.spans[probe.span];
            let mut weights = vec![0; pages.shape.kv_heads * probe.slots()];
            for (row, slot) in span.rows.clone().zip(span.slots()).filter(|(row, _)| probe.rows.contains(row)) {
                pages.weigh(&qkv[row], slot, batch.table(span), probe, layer, &mut weights);
            }
            out.extend(weights);
        }
        Ok(())
    }

    fn gather(&mut self, batch: &Batch, x: &Rows, out: &mut Rows) -> Result<()> {
        *out = batch.outputs.iter().map(|&row| x[row].clone()).collect();
        Ok(())
    }

    fn gather_operand(&mut self, batch: &Batch, x: &Rows, out: &mut Rows) -> Result<()> {
        self.gather(batch, x, out)
    }

    fn sample(&mut self, logits: &Rows, requests: &SampleBatch, picks: &mut Vec<Pick>) -> Result<()> {
        *picks = requests.rows.iter().zip(logits).map(|(row, logits)| sample_row(logits, row, requests)).collect();
        Ok(())
    }

    fn select(
        &mut self,
        selector: &mut Selector,
        logits: &Rows,
        blocks: &Blocks,
        chains: &[Chain],
    ) -> Result<Vec<Selection>> {
        let blocks_and_chains = logits.chunks(blocks.rows).zip(chains);
        Ok(blocks_and_chains
            .flat_map(|(block, chain)| selector.chain(chain, &block[blocks.positions.clone()]))
            .collect())
    }

    run_on_the_host!();

    fn read(&mut self, x: &Rows, rows: usize) -> Result<Vec<f32>> {
        Ok(x[..rows].concat())
    }

    fn read_at(&mut self, x: &Rows, places: &[[u32; 2]]) -> Result<Vec<f32>> {
        Ok(places.iter().map(|&[row, column]| x[row as usize][column as usize]).collect())
    }
}
