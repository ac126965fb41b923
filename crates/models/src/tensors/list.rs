//! A list of tensors that grows as a model's parts are named.

use crate::spec::AttentionSpec;
use crate::weights::Role;

/// A module's usual name in a safetensors checkpoint, and in a GGUF file.
#[derive(Clone, Copy)]
pub(super) struct Name<'a>(pub &'a str, pub &'a str);

#[derive(Debug, Clone)]
pub(crate) struct TensorSpec {
    /// Its usual name in a safetensors checkpoint. The loader asks for it by this name, whatever the file.
    pub name: String,
    pub(super) gguf_name: String,
    pub shape: Vec<usize>,
    pub role: Role,
    /// Its expert's index and the layer's number of experts. Most files stack all experts in one tensor.
    pub(super) expert: Option<(usize, usize)>,
    pub(super) rotated: Option<RotatedHeads>,
}

/// Says that a tensor's rows are the elements of rotated heads.
#[derive(Debug, Clone, Copy)]
pub(super) struct RotatedHeads {
    pub head_dim: usize,
    pub rotary_dim: usize,
    /// Whether each head's rows are followed by those of its output gate.
    pub with_gates: bool,
}

/// The names of a linear layer's tensors.
#[derive(Debug, Clone)]
pub(crate) struct Linear {
    pub weight: String,
    pub bias: Option<String>,
}

#[derive(Default)]
pub(crate) struct TensorList {
    pub tensors: Vec<TensorSpec>,
    /// Both names of the weights that the model has no use for, but that its files may hold.
    pub(super) unused: Vec<[String; 2]>,
    /// What the next tensors' two names start with.
    pub(super) prefixes: [String; 2],
    /// The expert that the next tensors belong to.
    pub(super) expert: Option<(usize, usize)>,
}

impl TensorList {
    /// The values of all tensors together.
    pub fn parameters(&self) -> usize {
        self.tensors.iter().map(|tensor| tensor.shape.iter().product::<usize>()).sum()
    }

    /// Adds a tensor by its whole name after the prefix, and returns the loader's name for it.
    pub(super) fn tensor(&mut self, name: Name, shape: &[usize], role: Role) -> String {
        let [name, gguf_name] = self.prefixed(name);
        let (shape, expert) = (shape.to_vec(), self.expert);
        self.tensors.push(TensorSpec { name: name.clone(), gguf_name, shape, role, expert, rotated: None });
        name
    }

    pub(super) fn weight(&mut self, module: Name, shape: &[usize], role: Role) -> String {
        self.parameter(module, "weight", shape, role)
    }

    pub(super) fn norm(&mut self, module: Name, width: usize) -> String {
        self.weight(module, &[width], Role::Vector)
    }

    pub(super) fn linear(&mut self, module: Name, [outputs, inputs]: [usize; 2], role: Role, biased: bool) -> Linear {
        let weight = self.weight(module, &[outputs, inputs], role);
        Linear { weight, bias: biased.then(|| self.parameter(module, "bias", &[outputs], Role::Vector)) }
    }

    /// Notes that the rows of the tensors which `add` adds are the elements of `attention`'s rotated heads.
    pub(super) fn rotated<T>(
        &mut self,
        attention: &AttentionSpec,
        with_gates: bool,
        add: impl FnOnce(&mut Self) -> T,
    ) -> T {
        let first = self.tensors.len();
        let names = add(self);
        let heads = RotatedHeads { head_dim: attention.head_dim, rotary_dim: attention.rope.rotary_dim, with_gates };
        self.tensors[first..].iter_mut().for_each(|tensor| tensor.rotated = Some(heads));
        names
    }

    pub(super) fn allow_unused(&mut self, module: Name) {
        self.unused.push(self.prefixed(module).map(|name| name + ".weight"));
    }

    fn parameter(&mut self, Name(module, gguf_module): Name, kind: &str, shape: &[usize], role: Role) -> String {
        self.tensor(Name(&format!("{module}.{kind}"), &format!("{gguf_module}.{kind}")), shape, role)
    }

    fn prefixed(&self, Name(name, gguf_name): Name) -> [String; 2] {
        [format!("{}{name}", self.prefixes[0]), format!("{}{gguf_name}", self.prefixes[1])]
    }
}
