//! The encoding that each tensor is given to a back end in.

use rekindle_kernels::{Conversion, Encoding, Quant};

use super::{Role, Weights};
use crate::Result;

/// The projections that are always multiplied as one matrix.
const STACKED: [&[&str]; 3] = [
    &["q_proj.weight", "k_proj.weight", "v_proj.weight"],
    &["in_proj_qkv.weight", "in_proj_z.weight"],
    &["in_proj_b.weight", "in_proj_a.weight"],
];

impl Weights {
    /// The encoding that [`map`](Self::map) gives.
    pub fn loaded_encoding(&self, name: &str) -> Result<Encoding> {
        Ok(self.conversion_of(name)?.map_or(self.encoding(name)?, Conversion::encoding))
    }

    /// `None` if the tensor goes to the back end as it is stored.
    pub fn conversion_of(&self, name: &str) -> Result<Option<Conversion>> {
        // A dense MLP can multiply its gate and up matrices apart.
        self.conversion_to_match(name, self.view(name)?.role == Role::Expert)
    }

    /// The same, where `fuses_gate_and_up` says whether this tensor's gate and up matrices must be of one type.
    pub fn conversion_to_match(&self, name: &str, fuses_gate_and_up: bool) -> Result<Option<Conversion>> {
        let mut stacked = Vec::new();
        for modules in STACKED {
            stacked.extend(self.partner_types(name, modules)?);
        }
        let gated = self.partner_types(name, &["gate_proj.weight", "up_proj.weight"])?;
        // A back end could not multiply such a matrix together with its partners. In 8 bits it can.
        let is_ill_matched = stacked.windows(2).any(|pair| pair[0].is_some() != pair[1].is_some())
            || (fuses_gate_and_up && gated.first() != gated.last());
        let conversion = if is_ill_matched { Some(Conversion::Q8) } else { self.asked_conversion(name)? };
        let stored = self.encoding(name)?;
        Ok(conversion.filter(|conversion| conversion.encoding() != stored))
    }

    fn asked_conversion(&self, name: &str) -> Result<Option<Conversion>> {
        let (view, is_quantized) = (self.view(name)?, self.encoding(name)?.quant().is_some());
        let has_blocks = matches!(view.shape[..], [_, columns] if columns.is_multiple_of(Quant::Q8_0.group()));
        Ok(match (self.conversion, view.role) {
            // A back end rounds floats itself.
            (Some(Conversion::Float(_)), _) => self.conversion.filter(|_| is_quantized),
            // It is tiny, and a rounding error there sends a token to another expert.
            (_, Role::Router) => None,
            // At 4 bits, the first two would cost more accuracy than all the layers. The third is tiny, and sets how
            // fast a whole head forgets.
            (Some(Conversion::Q4), Role::Embedding | Role::Head | Role::PerHead) => {
                (has_blocks && !is_quantized).then_some(Conversion::Q8)
            }
            (conversion, _) => conversion.filter(|_| has_blocks),
        })
    }

    /// If `name` ends in one of `modules`, the types that its layer's tensors of those names would have.
    fn partner_types(&self, name: &str, modules: &[&str]) -> Result<Vec<Option<Quant>>> {
        let Some(parent) = modules.iter().find_map(|module| name.strip_suffix(module)) else { return Ok(Vec::new()) };
        let quant = |name: String| {
            Ok(self.asked_conversion(&name)?.map_or(self.encoding(&name)?, Conversion::encoding).quant())
        };
        let partners = modules.iter().map(|module| format!("{parent}{module}"));
        partners.filter(|name| self.views.contains_key(name)).map(quant).collect()
    }
}
