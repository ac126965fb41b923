//! The operations that treat each row by itself.

use crate::reference::Reference;
use crate::reference::math::{Rows, gated, rms_norm, sigmoid};
use crate::{Batch, Branch, Gating, Norm, Result, RowOps};

impl RowOps for Reference {
    fn rms_norm(&mut self, x: &Rows, norm: &Norm<Self>, out: &mut Rows) -> Result<()> {
        *out = x.iter().map(|row| rms_norm(row, &norm.gain, norm.epsilon)).collect();
        Ok(())
    }

    fn rms_norm_in_place(&mut self, x: &mut Rows, norm: &Norm<Self>) -> Result<()> {
        self.rms_norm(&x.clone(), norm, x)
    }

    fn add_branch(&mut self, x: &Rows, branch: &Branch<Self>, stream: &mut Rows) -> Result<()> {
        assert_eq!(x.len(), stream.len());
        for (row, sums) in x.iter().zip(stream) {
            let terms = branch.norm.as_ref().map_or(row.clone(), |norm| rms_norm(row, &norm.gain, norm.epsilon));
            sums.iter_mut().zip(terms).for_each(|(sum, term)| *sum = (*sum + branch.weight * term) * branch.scale);
        }
        Ok(())
    }

    fn gate(&mut self, gates: &Rows, ups: &Rows, gating: Gating, out: &mut Rows) -> Result<()> {
        *out = gates.iter().zip(ups).map(|(gates, ups)| gated(gates, ups, gating)).collect();
        Ok(())
    }

    fn scale_by_sigmoid(&mut self, gates: &Rows, x: &mut Rows) -> Result<()> {
        assert_eq!(gates.len(), x.len());
        for (gates, row) in gates.iter().zip(x) {
            assert!(gates.len() == 1 || gates.len() == row.len());
            row.iter_mut().zip(gates.iter().cycle()).for_each(|(x, &gate)| *x *= sigmoid(gate));
        }
        Ok(())
    }

    fn soft_cap(&mut self, x: &mut Rows, cap: f32) -> Result<()> {
        x.iter_mut().flatten().for_each(|x| *x = cap * f64::from(*x / cap).tanh() as f32);
        Ok(())
    }

    fn gather(&mut self, batch: &Batch, x: &Rows, out: &mut Rows) -> Result<()> {
        *out = batch.outputs.iter().map(|&row| x[row].clone()).collect();
        Ok(())
    }

    fn gather_operand(&mut self, batch: &Batch, x: &Rows, out: &mut Rows) -> Result<()> {
        self.gather(batch, x, out)
    }
}
