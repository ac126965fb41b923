//! A recurrent state carries the passage from step to step, however the passage is cut into steps.

use rekindle_kernels::cpu::{Cpu, Isa};
use rekindle_kernels::cuda::Cuda;
use rekindle_kernels::reference::Reference;
use rekindle_kernels::state::MAX_UNCONFIRMED;
use rekindle_kernels::{Backend, Format, Limits, RecurrentOps};
use rekindle_models::Decoder;

use crate::families;
use crate::parity::Case;
use crate::sequence::Sequence;

fn hybrids() -> Vec<Case> {
    let is_hybrid = |case: &Case| case.checkpoint.spec().recurrent_shape().is_some();
    let cases = Vec::from_iter(families::checkpoints_and_gguf_files().filter(is_hybrid));
    assert!(cases.len() > 20);
    cases
}

/// Reads a case's passage, and keeps the logits of its tokens.
struct Reader<'a, B: Backend> {
    backend: &'a mut B,
    decoder: &'a mut Decoder<B>,
    sequence: Sequence<B>,
    inputs: &'a [u32],
    position: usize,
    logits: Vec<f32>,
}

impl<B: Backend> Reader<'_, B> {
    fn left(&self) -> usize {
        self.inputs.len() - self.position
    }

    /// One step over the next `confirmed` tokens, and a draft of `accepted` right tokens and `rejected` wrong ones.
    fn step(&mut self, confirmed: usize, accepted: usize, rejected: usize) {
        let right = &self.inputs[self.position..][..self.left().min(confirmed + accepted)];
        let wrong = (0..rejected as u32).map(|offset| (self.position as u32 + offset) % 397);
        let tokens = Vec::from_iter(right.iter().copied().chain(wrong));
        let batch = self.sequence.batch(&tokens, self.position, self.position + confirmed.min(right.len()));
        let logits = self.sequence.step(self.backend, self.decoder, &batch).unwrap();
        self.logits.extend(&logits[..logits.len() / tokens.len() * right.len()]);
        self.position += right.len();
    }
}

/// For each of `ways`, the logits from a fresh sequence on which it is called until the passage ends.
fn read<B: Backend, const N: usize>(case: &Case, backend: &mut B, ways: [fn(&mut Reader<B>); N]) -> [Vec<f32>; N] {
    let inputs = case.expected.inputs();
    let limits = Limits { rows: inputs.len(), outputs: inputs.len(), context: inputs.len() + MAX_UNCONFIRMED };
    let mut decoder = Decoder::load(backend, &case.checkpoint, limits).unwrap();
    ways.map(|advance| {
        let sequence = Sequence::new(backend, case.checkpoint.spec(), limits).unwrap();
        let mut reader = Reader { backend, decoder: &mut decoder, sequence, inputs, position: 0, logits: Vec::new() };
        while reader.left() > 0 {
            advance(&mut reader);
        }
        reader.logits
    })
}

/// The families' tests compare a prefill with transformers, so equal bits carry that over to the other ways.
fn assert_steps_agree<B: Backend>(backend: impl Fn(Format) -> B) {
    for case in hybrids() {
        for format in [Format::F32, Format::Bf16] {
            if format == Format::F32 && families::is_quantized(&case) {
                continue;
            }
            let mut backend = backend(format);
            let ways: [fn(&mut Reader<B>); 4] = [
                |reader| reader.step(reader.left(), 0, 0),
                |reader| reader.step(1, 0, 0),
                // The first chunks are shorter than a convolution.
                |reader| reader.step(1 + reader.position % 41, 0, 0),
                |reader| reader.step(1, reader.position % 7, reader.position % 10),
            ];
            let [whole, others @ ..] = read(&case, &mut backend, ways);
            let label = format!("{} in {format} on {}", case.checkpoint.name(), backend.describe());
            assert!(whole.iter().all(|logit| logit.is_finite()), "{label}");
            for (way, logits) in ["token by token", "in chunks", "with drafts"].into_iter().zip(others) {
                let differs = whole.iter().zip(&logits).position(|(one, other)| one.to_bits() != other.to_bits());
                let token = differs.map(|index| index / case.checkpoint.spec().vocab_size);
                assert_eq!((token, logits.len()), (None, whole.len()), "{label}, {way}");
            }
        }
    }
}

#[test]
fn token_by_token_agrees_with_transformers_on_the_reference() {
    for case in hybrids().into_iter().filter(|case| !case.checkpoint.name().ends_with(".gguf")) {
        let [logits] = read(&case, &mut Reference::new(Format::F32), [|reader| reader.step(1, 0, 0)]);
        let errors = case.expected.errors(&logits);
        assert!(errors.pass(Format::F32), "{}: {errors:?}", case.checkpoint.name());
    }
}

#[test]
fn prefill_decode_and_drafts_give_the_same_bits_on_every_cpu_path() {
    for isa in Isa::supported() {
        assert_steps_agree(|format| Cpu::with_isa(isa, format, Some(1)).unwrap());
    }
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn prefill_decode_and_drafts_give_the_same_bits_on_cuda() {
    assert_steps_agree(|format| Cuda::new(0, format).unwrap());
}

#[test]
fn a_lost_state_fails_the_check() {
    let forgetful = |reader: &mut Reader<Cpu>| {
        reader.step(300, 0, 0);
        let io = reader.backend.state_io(reader.sequence.states.as_ref().unwrap()).unwrap();
        let (page, mut bytes) = (*reader.sequence.state_pages.last().unwrap(), vec![0; io.page_bytes()]);
        io.read(page, 0, &mut bytes).unwrap();
        // The page keeps its base position, with which it starts.
        bytes[size_of::<u32>()..].fill(0);
        io.write(page, &bytes).unwrap();
    };
    for case in hybrids().into_iter().map(families::widened) {
        let [logits] = read(&case, &mut Cpu::new(Format::F32, Some(1)).unwrap(), [forgetful]);
        let errors = case.expected.errors(&logits);
        assert!(!errors.pass(Format::F32), "{}: {errors:?}", case.checkpoint.name());
    }
}
