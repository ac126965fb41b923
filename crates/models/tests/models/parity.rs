//! Teacher-forced log-probabilities against transformers in f32. `--nocapture` shows the measured errors.

use std::env;
use std::path::Path;

use rekindle_kernels::cpu::{Cpu, Isa};
use rekindle_kernels::cuda::Cuda;
use rekindle_kernels::reference::Reference;
use rekindle_kernels::{Backend, Format, Limits, PackedKv, PackedPrefix};
use rekindle_models::{Checkpoint, Decoder};
use serde::Deserialize;

use crate::fixture::{self, FAMILIES};
use crate::sequence::Sequence;

const F32_LARGEST_ERROR: f64 = 1e-3;
const HALF_MEAN_ERROR: f64 = 0.03;
/// Not a multiple of a page, so that chunks start and end inside pages.
const CHUNK: usize = 100;
/// The last tokens go in one at a time.
const DECODED: usize = 4;

pub struct Case {
    pub checkpoint: Checkpoint,
    pub expected: Expected,
}

#[derive(Deserialize)]
pub struct Expected {
    pub tokens: Vec<u32>,
    /// Of each token after the first.
    logprobs: Vec<f64>,
}

impl Expected {
    /// The tokens that have a next one.
    pub fn inputs(&self) -> &[u32] {
        &self.tokens[..self.tokens.len() - 1]
    }

    /// `logits` has a row for each of the inputs.
    pub fn errors(&self, logits: &[f32]) -> Errors {
        assert!(self.logprobs.len() == self.inputs().len() && logits.len().is_multiple_of(self.logprobs.len()));
        let rows = logits.chunks(logits.len() / self.logprobs.len());
        let errors = Vec::from_iter(rows.zip(&self.tokens[1..]).zip(&self.logprobs).map(|((row, &next), expected)| {
            let total: f64 = row.iter().map(|&logit| f64::from(logit).exp()).sum();
            (f64::from(row[next as usize]) - total.ln() - expected).abs()
        }));
        let mean = errors.iter().sum::<f64>() / errors.len() as f64;
        Errors { mean, largest: errors.into_iter().fold(0.0, f64::max) }
    }
}

#[derive(Debug)]
pub struct Errors {
    pub mean: f64,
    largest: f64,
}

impl Errors {
    pub fn pass(&self, format: Format) -> bool {
        // The mean is NaN if any error is.
        self.mean <= HALF_MEAN_ERROR && (format != Format::F32 || self.largest <= F32_LARGEST_ERROR)
    }
}

impl Case {
    pub fn in_folder(folder: &Path) -> Self {
        let checkpoint = fixture::open_folder(folder).unwrap();
        Self { checkpoint, expected: fixture::read_json(&folder.join("expected.json")) }
    }

    fn tiny() -> [Self; 4] {
        FAMILIES.map(|family| Self::in_folder(&fixture::path(family)))
    }

    pub fn smollm2() -> Self {
        Self { checkpoint: fixture::smollm2(), expected: fixture::read_json(&fixture::path("smollm2-135m.json")) }
    }

    pub fn check<B: Backend>(&self, mut backend: B) {
        let (errors, format) = (self.errors(&mut backend, 0), backend.format());
        let name = self.checkpoint.name().rsplit('/').next().unwrap();
        println!("{name}, {format}, {}: mean {:.1e}, largest {:.1e}", backend.describe(), errors.mean, errors.largest);
        assert!(errors.pass(format), "{name} in {format} on {}: {errors:?}", backend.describe());
    }

    /// Every chunk's positions are `gap` further on than they should be after the chunk before it.
    pub fn errors<B: Backend>(&self, backend: &mut B, gap: usize) -> Errors {
        let (spec, inputs) = (self.checkpoint.spec(), self.expected.inputs());
        let limits = Limits { rows: CHUNK, outputs: CHUNK, context: inputs.len() };
        let mut decoder = Decoder::load(backend, &self.checkpoint, limits).unwrap();
        let mut sequence = Sequence::new(backend, spec, limits).unwrap();
        // A packed prefix without keys changes nothing but the positions.
        let shape = spec.kv_groups()[0].shape;
        let empty = PackedKv { lengths: vec![0; shape.layers * shape.kv_heads], ..PackedKv::default() };
        let empty = (gap > 0).then(|| backend.add_packed(&mut sequence.pages[0], &empty).unwrap());

        let (prompt, decoded) = inputs.split_at(inputs.len() - DECODED);
        let (mut logits, mut position) = (Vec::new(), 0);
        for (step, chunk) in prompt.chunks(CHUNK).chain(decoded.chunks(1)).enumerate() {
            let mut batch = sequence.batch(chunk, position, position + chunk.len());
            batch.groups[0].spans[0].packed = empty.map(|id| PackedPrefix { id, positions: step * gap });
            logits.extend(sequence.step(backend, &mut decoder, &batch).unwrap());
            position += chunk.len();
        }
        self.expected.errors(&logits)
    }

    pub fn check_on_every_cpu_path(&self, formats: &[Format]) {
        for isa in Isa::supported() {
            for &format in formats {
                self.check(Cpu::with_isa(isa, format, Some(2)).unwrap());
            }
        }
    }

    fn check_on_cuda(&self, formats: &[Format]) {
        for &format in formats {
            self.check(Cuda::new(0, format).unwrap());
            self.check(Cuda::with_ampere_kernels(0, format).unwrap());
        }
    }
}

#[test]
fn each_architecture_agrees_on_the_reference() {
    for case in Case::tiny() {
        Format::ALL.into_iter().for_each(|format| case.check(Reference::new(format)));
    }
}

#[test]
fn each_architecture_agrees_on_every_cpu_path() {
    Case::tiny().iter().for_each(|case| case.check_on_every_cpu_path(&Format::ALL));
}

#[test]
fn smollm2_agrees_on_every_cpu_path() {
    Case::smollm2().check_on_every_cpu_path(&[Format::F32, Format::Bf16]);
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn each_architecture_agrees_on_cuda() {
    Case::tiny().iter().for_each(|case| case.check_on_cuda(&Format::ALL));
}

/// Where nothing can be downloaded, `REKINDLE_TEST_MODEL` names a folder that `scripts/make_fixtures.py --cut` wrote.
#[test]
#[ignore = "needs an NVIDIA GPU"]
fn smollm2_agrees_on_cuda() {
    let case = env::var_os("REKINDLE_TEST_MODEL").map_or_else(Case::smollm2, |folder| Case::in_folder(folder.as_ref()));
    case.check_on_cuda(&[Format::F32, Format::Bf16]);
}

/// Shifting all positions alike would change nothing, since rotation encodes only distances.
#[test]
fn positions_off_by_one_fail_the_check() {
    for case in Case::tiny() {
        for format in [Format::F32, Format::Bf16] {
            let errors = case.errors(&mut Reference::new(format), 1);
            println!("{}, {format}, shifted: {errors:?}", case.checkpoint.name());
            assert!(!errors.pass(format) && errors.largest > 0.1, "{}: {errors:?}", case.checkpoint.name());
        }
    }
}

#[test]
fn the_fixtures_cover_every_switch_and_stored_format() {
    let described = FAMILIES.map(fixture::open).map(|checkpoint| {
        let (tied, first) = (checkpoint.spec().head.tied, checkpoint.spec().group_layers(0)[0]);
        let switches = [first.rope.scaling.is_some(), first.qkv_bias, first.output_bias, first.qk_norms, tied];
        (checkpoint.stored_format(), switches.map(u8::from))
    });
    let expected = [
        (Format::Bf16, [1, 1, 1, 0, 1]),
        (Format::F16, [0, 1, 0, 0, 1]),
        (Format::Bf16, [0, 0, 0, 1, 0]),
        (Format::F32, [0, 0, 0, 0, 0]),
    ];
    assert_eq!(described, expected);
}

#[test]
fn smollm2_has_its_published_number_of_parameters() {
    assert_eq!(fixture::smollm2().spec().parameters(), 134_515_008);
}
