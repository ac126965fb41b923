//! Finds each tensor of a list in a checkpoint's files, which may rename it, fuse it with others or reorder its rows.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use super::list::{TensorList, TensorSpec};
use crate::Result;
use crate::weights::{View, Weights};

/// A stored tensor that holds one or more of a layer's usual ones. Names are those after the layer's prefix, in
/// safetensors or in GGUF. A name under `mlp.experts` means that tensor of all experts, stacked.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Alias {
    stored: &'static str,
    parts: &'static [&'static str],
    interleaved: bool,
    transposed: bool,
}

impl Alias {
    /// `stored` holds the rows of `parts`, one part after another.
    pub const fn new(stored: &'static str, parts: &'static [&'static str]) -> Self {
        Self { stored, parts, interleaved: false, transposed: false }
    }

    /// The parts take turns row by row instead.
    pub const fn interleaved(self) -> Self {
        Self { interleaved: true, ..self }
    }

    /// Its matrices are stored as `[inputs, outputs]`.
    pub const fn transposed(self) -> Self {
        Self { transposed: true, ..self }
    }
}

/// What llama.cpp's converter fuses on request, and how transformers 5 holds experts in memory.
const COMMON_ALIASES: [Alias; 5] = [
    Alias::new("attn_qkv.weight", &["attn_q.weight", "attn_k.weight", "attn_v.weight"]),
    Alias::new("attn_qkv.bias", &["attn_q.bias", "attn_k.bias", "attn_v.bias"]),
    Alias::new("ffn_gate_up_exps.weight", &["ffn_gate_exps.weight", "ffn_up_exps.weight"]),
    Alias::new("mlp.experts.gate_up_proj", &["mlp.experts.gate_proj.weight", "mlp.experts.up_proj.weight"]),
    Alias::new("mlp.experts.down_proj", &["mlp.experts.down_proj.weight"]),
];

/// How one checkpoint names and orders its tensors.
pub(crate) struct Naming<'a> {
    pub is_gguf: bool,
    /// Whether the elements of a head that rotate together are stored as neighbours.
    pub interleaved_rope: bool,
    pub aliases: &'a [Alias],
}

impl Naming<'_> {
    /// Checks that `weights` hold all tensors of `list`, which can then be mapped by the list's names.
    /// Returns the stored tensors that the model has no place for.
    pub fn resolve(&self, list: &TensorList, weights: &mut Weights) -> Result<Vec<String>> {
        let row_counts =
            HashMap::from_iter(list.tensors.iter().map(|tensor| (self.stacked_name(tensor), tensor.shape[0])));
        let mut by_name = Vec::from_iter(&list.tensors);
        by_name.sort_by_key(|tensor| self.usual_name(tensor));

        let (mut views, mut first_experts) = (Vec::new(), HashMap::new());
        for tensor in by_name {
            let (view, stored_shape) = self.locate(tensor, &row_counts, weights);
            weights.check_view(&view, &stored_shape)?;
            if tensor.expert.is_some() {
                let encoding = weights.encoding(&view.stored)?;
                if *first_experts.entry(self.stacked_name(tensor)).or_insert(encoding) != encoding {
                    return Err(weights.mismatched(format!("the tensor {} is not in its peers' format", view.stored)));
                }
            }
            views.push((tensor.name.clone(), view));
        }

        let used = BTreeSet::from_iter(views.iter().map(|(_, view)| view.stored.as_str()));
        let may_be_unused = |name: &str| list.unused.iter().any(|names| name == names[usize::from(self.is_gguf)]);
        let stray = weights.stored_names().filter(|name| !used.contains(name) && !may_be_unused(name));
        let stray = stray.map(str::to_owned).collect();
        weights.set_views(views);
        Ok(stray)
    }

    fn usual_name<'t>(&self, tensor: &'t TensorSpec) -> &'t str {
        if self.is_gguf { &tensor.gguf_name } else { &tensor.name }
    }

    /// The usual name without an expert's index.
    fn stacked_name(&self, tensor: &TensorSpec) -> String {
        let name = self.usual_name(tensor);
        tensor.expert.map_or(name.to_owned(), |(index, _)| name.replace(&format!(".experts.{index}."), ".experts."))
    }

    /// The first place that the files have, with the shape that the stored tensor must have. The family's aliases come
    /// first, so if the tensor is missing, it is missed under the name that this family's checkpoints give it.
    fn locate(
        &self,
        tensor: &TensorSpec,
        row_counts: &HashMap<String, usize>,
        weights: &Weights,
    ) -> (View, Vec<usize>) {
        let whole = View {
            stored: self.usual_name(tensor).to_owned(),
            shape: tensor.shape.clone(),
            role: tensor.role,
            expert: None,
            transposed: false,
            first_row: 0,
            row_step: 1,
            head_order: self.head_order(tensor),
        };
        let stacked = |mut view: View, mut shape: Vec<usize>| {
            if let Some((index, count)) = tensor.expert {
                view.expert = Some(index);
                shape.insert(0, count);
            }
            (view, shape)
        };
        let stacked_name = self.stacked_name(tensor);
        let in_alias = |alias: &Alias| {
            let prefix_of = |part: &&str| stacked_name.strip_suffix(part).filter(|prefix| prefix.ends_with('.'));
            let (own, prefix) =
                alias.parts.iter().enumerate().find_map(|(index, part)| Some((index, prefix_of(part)?)))?;
            let rows = alias.parts.iter().map(|part| row_counts.get(&format!("{prefix}{part}")).copied());
            let rows: Vec<usize> = rows.collect::<Option<_>>()?;
            let (first_row, row_step) =
                if alias.interleaved { (own, rows.len()) } else { (rows[..own].iter().sum(), 1) };
            let mut shape = [&[rows.iter().sum()], &tensor.shape[1..]].concat();
            if alias.transposed {
                shape.reverse();
            }
            let stored = format!("{prefix}{}", alias.stored);
            Some(stacked(View { stored, transposed: alias.transposed, first_row, row_step, ..whole.clone() }, shape))
        };

        let usual = (whole.clone(), tensor.shape.clone());
        let usual = if self.is_gguf { stacked(usual.0, usual.1) } else { usual };
        let own = self.aliases.iter().filter_map(in_alias);
        let mut places = Vec::from_iter(own.chain([usual]).chain(COMMON_ALIASES.iter().filter_map(in_alias)));
        places.swap_remove(places.iter().position(|(view, _)| weights.contains(&view.stored)).unwrap_or(0))
    }

    /// A back end rotates element `i` of a head with element `i + head_dim / 2`. A score does not depend on the order
    /// of a head's elements, so those of queries and keys are moved until that pairs the right ones.
    fn head_order(&self, tensor: &TensorSpec) -> Option<Arc<[usize]>> {
        let (head_dim, rotary_dim) = tensor.rotated?;
        let (half, rotated_pairs) = (head_dim / 2, rotary_dim / 2);
        let stored_index = |index: usize| match (index / half, index % half) {
            (side, pair) if self.interleaved_rope => 2 * pair + side,
            (side, pair) if pair < rotated_pairs => side * rotated_pairs + pair,
            (side, pair) => rotated_pairs + side * (half - rotated_pairs) + pair,
        };
        let order: Arc<[usize]> = (0..head_dim).map(stored_index).collect();
        (!order.is_sorted()).then_some(order)
    }
}
