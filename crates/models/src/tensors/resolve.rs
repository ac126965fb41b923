//! Finds each tensor of a list in a checkpoint's files, which may rename it, fuse it with others or reorder its rows.

use std::borrow::Cow;
use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use super::list::{RotatedHeads, TensorList, TensorSpec};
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

/// The tensors that the list has in parts, though every file holds them whole.
const ALWAYS_FUSED: [Alias; 3] = [
    Alias::new("in_proj.weight", &["in_proj_zxbc.weight", "in_proj_dt.weight"]),
    Alias::new("in_proj.bias", &["in_proj_zxbc.bias", "in_proj_dt.bias"]),
    Alias::new("ssm_in.weight", &["ssm_in_zxbc.weight", "ssm_in_dt.weight"]),
];

/// What llama.cpp's converter calls a shared expert and what it may fuse, and how transformers 5 holds experts in memory.
const COMMON_ALIASES: [Alias; 10] = [
    Alias::new("ffn_gate_shexp.weight", &["ffn_gate.weight"]),
    Alias::new("ffn_up_shexp.weight", &["ffn_up.weight"]),
    Alias::new("ffn_down_shexp.weight", &["ffn_down.weight"]),
    Alias::new("attn_qkv_gate.weight", &["attn_qkv.weight", "attn_gate.weight"]),
    Alias::new("ssm_beta_alpha.weight", &["ssm_beta.weight", "ssm_alpha.weight"]),
    Alias::new("attn_qkv.weight", &["attn_q.weight", "attn_k.weight", "attn_v.weight"]),
    Alias::new("attn_qkv.bias", &["attn_q.bias", "attn_k.bias", "attn_v.bias"]),
    Alias::new("ffn_gate_up_exps.weight", &["ffn_gate_exps.weight", "ffn_up_exps.weight"]),
    Alias::new("mlp.experts.gate_up_proj", &["mlp.experts.gate_proj.weight", "mlp.experts.up_proj.weight"]),
    Alias::new("mlp.experts.down_proj", &["mlp.experts.down_proj.weight"]),
];

/// How one checkpoint names and orders its tensors.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Naming {
    pub is_gguf: bool,
    /// Whether the elements of a head that rotate together are stored as neighbours.
    pub interleaved_rope: bool,
    /// Parts of the usual names, each with what this checkpoint has in its place. They are replaced in this order,
    /// and aliases refer to the names that result.
    pub renames: &'static [(&'static str, &'static str)],
    pub aliases: &'static [Alias],
}

impl Naming {
    /// Checks that `weights` hold all tensors of `list`, which can then be mapped by the list's names.
    /// Returns the stored tensors that the model has no place for.
    pub fn resolve(&self, list: &TensorList, weights: &mut Weights) -> Result<Vec<String>> {
        let row_counts =
            HashMap::from_iter(list.tensors.iter().map(|tensor| (self.stacked_name(tensor), tensor.shape[0])));
        let mut by_name = Vec::from_iter(&list.tensors);
        by_name.sort_by_cached_key(|tensor| self.usual_name(tensor));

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

    /// What the checkpoint calls the tensor of this usual `name`, unless an alias holds it.
    pub fn renamed<'t>(&self, name: &'t str) -> Cow<'t, str> {
        let rename = |name: Cow<'t, str>, &(usual, own): &(&str, &str)| {
            if name.contains(usual) { name.replacen(usual, own, 1).into() } else { name }
        };
        self.renames.iter().fold(name.into(), rename)
    }

    fn usual_name<'t>(&self, tensor: &'t TensorSpec) -> Cow<'t, str> {
        self.renamed(if self.is_gguf { &tensor.gguf_name } else { &tensor.name })
    }

    /// The usual name without an expert's index.
    fn stacked_name(&self, tensor: &TensorSpec) -> String {
        let name = self.usual_name(tensor);
        tensor.expert.map_or(name.to_string(), |(index, _)| name.replace(&format!(".experts.{index}."), ".experts."))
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
            stored: self.usual_name(tensor).into_owned(),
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
            let is_whole_modules = |prefix: &&str| prefix.is_empty() || prefix.ends_with('.');
            let prefix_of = |part: &&str| stacked_name.strip_suffix(part).filter(is_whole_modules);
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
        let own = self.aliases.iter().chain(&ALWAYS_FUSED).filter_map(in_alias);
        let mut places = Vec::from_iter(own.chain([usual]).chain(COMMON_ALIASES.iter().filter_map(in_alias)));
        places.swap_remove(places.iter().position(|(view, _)| weights.contains(&view.stored)).unwrap_or(0))
    }

    /// A back end rotates element `i` of a head with element `i + head_dim / 2`. A score does not depend on the order
    /// of a head's elements, so those of queries and keys are moved until that pairs the right ones.
    fn head_order(&self, tensor: &TensorSpec) -> Option<Arc<[usize]>> {
        let RotatedHeads { head_dim, rotary_dim, with_gates } = tensor.rotated?;
        let (half, rotated_pairs) = (head_dim / 2, rotary_dim / 2);
        let stored_index = |index: usize| match (index / half, index % half) {
            (side, pair) if self.interleaved_rope => 2 * pair + side,
            (side, pair) if pair < rotated_pairs => side * rotated_pairs + pair,
            (side, pair) => rotated_pairs + side * (half - rotated_pairs) + pair,
        };
        let gate_rows = head_dim..if with_gates { 2 * head_dim } else { head_dim };
        let order: Arc<[usize]> = (0..head_dim).map(stored_index).chain(gate_rows).collect();
        (!order.is_sorted()).then_some(order)
    }
}
