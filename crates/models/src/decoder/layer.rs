//! The layer that decoders and drafters are made of.

use rekindle_kernels::{Backend, Branch, Norm, Result};

use super::attention::Attention;
use super::ffn::FeedForward;
use super::loader::Loader;
use super::recurrent::Recurrent;
use super::scratch::{MixerScratch, Scratch};
use crate::spec::{LayerSpec, Mixer};
use crate::tensors::{LayerTensors, MixerTensors};

pub(crate) struct Layer<B: Backend> {
    mixer: Option<LoadedMixer<B>>,
    ffn: Option<FeedForward<B>>,
    /// How each of the two joins the residual stream, or `None` if its last product adds it as it is.
    mixer_branch: Option<Branch<B>>,
    ffn_branch: Option<Branch<B>>,
}

struct LoadedMixer<B: Backend> {
    norm: Norm<B>,
    kind: MixerKind<B>,
    output: B::Matrix,
}

enum MixerKind<B: Backend> {
    Attention(Attention<B>),
    Recurrent(Recurrent<B>),
}

/// What a step's mixers read and write besides its rows.
pub(crate) struct Caches<'a, B: Backend> {
    /// By KV group.
    pub pages: &'a mut [B::Pages],
    /// A model with recurrent layers needs them.
    pub states: Option<&'a mut B::StatePages>,
    /// What the batch's probes have found so far.
    pub key_weights: Vec<Vec<u64>>,
}

impl<'a, B: Backend> Caches<'a, B> {
    /// Those of layers that all have attention.
    pub fn new(pages: &'a mut [B::Pages]) -> Self {
        Self { pages, states: None, key_weights: Vec::new() }
    }
}

impl<B: Backend> Layer<B> {
    /// The layer at `index`. Its feed-forward branch leaves the residual stream multiplied by `output_scale`.
    pub fn load(
        loader: &mut Loader<B>,
        index: usize,
        tensors: &LayerTensors,
        output_scale: f32,
    ) -> crate::Result<Self> {
        let spec = &loader.spec.layers[index];
        let mixer =
            tensors.mixer.as_ref().map(|tensors| LoadedMixer::load(loader, index, spec, tensors)).transpose()?;
        let ffn = tensors.ffn.as_ref().map(|tensors| FeedForward::load(loader, spec, tensors)).transpose()?;

        let mut branch = |norm: &Option<String>, scale: f32, can_accumulate: bool| -> crate::Result<_> {
            if can_accumulate && norm.is_none() && spec.branch_scale == 1.0 && scale == 1.0 {
                return Ok(None);
            }
            loader.reserve_branch()?;
            Ok(Some(Branch { norm: loader.optional_norm(norm)?, weight: spec.branch_scale, scale }))
        };
        let can_accumulate = ffn.as_ref().is_none_or(FeedForward::can_accumulate);
        Ok(Self {
            mixer_branch: branch(&tensors.post_norms[0], 1.0, true)?,
            ffn_branch: branch(&tensors.post_norms[1], output_scale, can_accumulate)?,
            mixer,
            ffn,
        })
    }

    /// # Panics
    /// If the layer has none.
    pub fn attention(&mut self) -> &mut Attention<B> {
        match &mut self.mixer {
            Some(LoadedMixer { kind: MixerKind::Attention(attention), .. }) => attention,
            _ => panic!("the layer has no attention"),
        }
    }

    /// Takes all rows of `residual` through the layer.
    pub fn forward(
        &self,
        backend: &mut B,
        batch: &B::Batch,
        residual: &mut B::Floats,
        mixer_scratch: &mut MixerScratch<B>,
        scratch: &mut Scratch<B>,
        caches: &mut Caches<B>,
    ) -> Result<()> {
        let mixed = self.mix(backend, batch, residual, mixer_scratch, scratch, caches)?;
        self.finish(backend, mixed, residual, scratch)
    }

    /// Only stores the rows' keys and values.
    ///
    /// # Panics
    /// If the layer has no attention.
    pub fn store(
        &self,
        backend: &mut B,
        batch: &B::Batch,
        residual: &B::Floats,
        mixer_scratch: &mut MixerScratch<B>,
        Scratch { normed, .. }: &mut Scratch<B>,
        pages: &mut [B::Pages],
    ) -> Result<()> {
        let Some(LoadedMixer { norm, kind: MixerKind::Attention(attention), .. }) = &self.mixer else {
            panic!("the layer has no attention")
        };
        backend.rms_norm(residual, norm, normed)?;
        attention.store(backend, batch, normed, mixer_scratch, pages)
    }

    /// Enters the rows into the `caches`, and returns what the mixer passes to its output projection, if there is one.
    pub fn mix<'s>(
        &self,
        backend: &mut B,
        batch: &B::Batch,
        residual: &B::Floats,
        mixer_scratch: &'s mut MixerScratch<B>,
        Scratch { normed, .. }: &mut Scratch<B>,
        Caches { pages, states, key_weights }: &mut Caches<B>,
    ) -> Result<Option<&'s B::Operand>> {
        let Some(mixer) = &self.mixer else { return Ok(None) };
        backend.rms_norm(residual, &mixer.norm, normed)?;
        match &mixer.kind {
            MixerKind::Attention(attention) => {
                attention.store(backend, batch, normed, mixer_scratch, pages)?;
                attention.attend(backend, batch, normed, mixer_scratch, pages, key_weights).map(Some)
            }
            MixerKind::Recurrent(recurrent) => {
                let states = states.as_mut().expect("a model with recurrent layers is given state pages");
                recurrent.mix(backend, batch, normed, mixer_scratch, states).map(Some)
            }
        }
    }

    /// Adds what [`mix`](Self::mix) gave, and then the feed-forward network's part, to the residual stream.
    pub fn finish(
        &self,
        backend: &mut B,
        mixed: Option<&B::Operand>,
        residual: &mut B::Floats,
        scratch: &mut Scratch<B>,
    ) -> Result<()> {
        let Scratch { normed, branch: output, ffn: ffn_scratch } = scratch;
        if let Some((mixer, mixed)) = self.mixer.as_ref().zip(mixed) {
            match self.mixer_branch.as_ref().zip(output.as_mut()) {
                None => backend.project_add(mixed, &mixer.output, residual)?,
                Some((branch, output)) => {
                    backend.project(mixed, &mixer.output, output)?;
                    backend.add_branch(output, branch, residual)?;
                }
            }
        }
        let Some(ffn) = &self.ffn else { return Ok(()) };
        match self.ffn_branch.as_ref().zip(output.as_mut()) {
            None => ffn.add_to(backend, residual, normed, ffn_scratch),
            Some((branch, output)) => {
                ffn.apply(backend, residual, normed, ffn_scratch, output)?;
                backend.add_branch(output, branch, residual)
            }
        }
    }
}

impl<B: Backend> LoadedMixer<B> {
    fn load(
        loader: &mut Loader<B>,
        index: usize,
        spec: &LayerSpec,
        (norm, tensors): &(String, MixerTensors),
    ) -> crate::Result<Self> {
        let (kind, output) = match (&spec.mixer, tensors) {
            (Some(Mixer::Attention(spec)), MixerTensors::Attention(tensors)) => {
                (MixerKind::Attention(Attention::load(loader, index, spec, tensors)?), &tensors.output)
            }
            (Some(Mixer::Recurrent(spec)), MixerTensors::Recurrent(tensors)) => {
                (MixerKind::Recurrent(Recurrent::load(loader, index, spec, tensors)?), &tensors.output)
            }
            _ => unreachable!("the tensors were listed from the spec"),
        };
        Ok(Self { kind, output: loader.linear(output)?, norm: loader.norm(norm)? })
    }
}
