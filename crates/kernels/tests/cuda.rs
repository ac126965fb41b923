//! The CUDA back end. Run the tests that need a GPU with `cargo test --release -- --ignored`.

mod conformance;
mod cuda_attention;
mod inputs;

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use rekindle_kernels::cuda::{self, Cuda};
use rekindle_kernels::reference::{self, Reference};
use rekindle_kernels::{
    AttentionLayer, AttentionShape, Backend, Batch, Conversion, DeviceOps, Encoding, Error, Format, Gating, KvFormat,
    KvGroup, KvStorage, Limits, Mask, Norm, PAGE_TOKENS, PageId, Quant, Rotary, Slots, Tensor,
};

macro_rules! on_a_gpu {
    ($backend:expr => $($module:ident::$check:ident,)+) => {$(
        #[test]
        #[ignore = "needs an NVIDIA GPU"]
        fn $check() {
            conformance::$module::$check(&mut $backend.unwrap());
        }
    )+};
}

macro_rules! for_each_back_end {
    ($($kernels:ident: $backend:expr,)+) => {$(
        mod $kernels {
            use super::*;

            conformance::with_every_check!(on_a_gpu, $backend);

            #[test]
            #[ignore = "needs an NVIDIA GPU"]
            fn deep_groups_give_the_same_bits_in_any_steps() {
                cuda_attention::deep_groups_give_the_same_bits_in_any_steps(&mut $backend.unwrap());
            }

            #[test]
            #[ignore = "needs an NVIDIA GPU"]
            fn deep_shared_prefixes_give_the_bits_of_prefill() {
                cuda_attention::deep_shared_prefixes_give_the_bits_of_prefill(&mut $backend.unwrap());
            }

            #[test]
            #[ignore = "needs an NVIDIA GPU"]
            fn long_packed_prefixes_give_the_bits_of_prefill() {
                cuda_attention::long_packed_prefixes_give_the_bits_of_prefill(&mut $backend.unwrap());
            }

            #[test]
            #[ignore = "needs an NVIDIA GPU"]
            fn windows_follow_a_sequence_that_lags() {
                cuda_attention::windows_follow_a_sequence_that_lags(&mut $backend.unwrap());
            }

            #[test]
            #[ignore = "needs an NVIDIA GPU"]
            fn wide_heads_take_probes_and_packed_prefixes() {
                cuda_attention::wide_heads_take_probes_and_packed_prefixes(&mut $backend.unwrap());
            }

            #[test]
            #[ignore = "needs an NVIDIA GPU"]
            fn a_long_context_gives_the_same_bits_in_any_steps() {
                super::a_long_context_gives_the_same_bits_in_any_steps($backend.unwrap());
            }
        }
    )+};
}

for_each_back_end!(
    in_bf16: Cuda::new(0, Format::Bf16),
    in_f16: Cuda::new(0, Format::F16),
    in_f32: Cuda::new(0, Format::F32),
    ampere_bf16: Cuda::with_ampere_kernels(0, Format::Bf16),
    ampere_f16: Cuda::with_ampere_kernels(0, Format::F16),
);

fn with_q8_kv(gpu: Result<Cuda, Error>) -> Cuda {
    let mut gpu = gpu.unwrap();
    gpu.set_kv_format(KvFormat::Q8).unwrap();
    gpu
}

/// Prefill and decoding widen blocks in different ways.
#[test]
#[ignore = "needs an NVIDIA GPU"]
fn q8_kv_gives_the_same_bits_in_any_steps() {
    let ampere = Cuda::with_ampere_kernels(0, Format::Bf16);
    for mut gpu in [Cuda::new(0, Format::Bf16), Cuda::new(0, Format::F16), ampere].map(with_q8_kv) {
        cuda_attention::deep_groups_give_the_same_bits_in_any_steps(&mut gpu);
        cuda_attention::deep_shared_prefixes_give_the_bits_of_prefill(&mut gpu);
    }
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn q8_kv_serves_wide_heads_with_probes_and_packed_prefixes() {
    for mut gpu in [Cuda::new(0, Format::Bf16), Cuda::with_ampere_kernels(0, Format::Bf16)].map(with_q8_kv) {
        cuda_attention::wide_heads_take_probes_and_packed_prefixes(&mut gpu);
    }
}

#[derive(Clone, Copy)]
struct Sizes {
    width: usize,
    hidden: usize,
    vocabulary: usize,
    shape: AttentionShape,
    limits: Limits,
    conversion: Conversion,
}

const LLAMA_3B: Sizes = Sizes {
    width: 3072,
    hidden: 8192,
    vocabulary: 128_256,
    shape: AttentionShape { layers: 1, query_heads: 24, kv_heads: 8, head_dim: 128 },
    limits: Limits { rows: 4224, outputs: 4224, context: 4224 },
    conversion: Conversion::Float(Format::Bf16),
};

const SMALL: Sizes = Sizes {
    width: 192,
    hidden: 320,
    vocabulary: 500,
    shape: AttentionShape { layers: 1, query_heads: 6, kv_heads: 2, head_dim: 128 },
    limits: Limits { rows: 2048, outputs: 2048, context: 12_288 },
    conversion: Conversion::Float(Format::Bf16),
};

/// One decoder layer with a tied head, on random weights, and one sequence of random tokens.
struct Model<B: Backend> {
    backend: B,
    sizes: Sizes,
    tokens: Vec<u32>,
    /// The embedding, and the matrices that lead to attention, from it and from the MLP.
    matrices: [B::Matrix; 4],
    gate_up: B::GatedMatrix,
    norm: Norm<B>,
    rotary: Rotary<B>,
    /// The residual stream, the angles, the queries with their keys and values, and the logits.
    floats: [B::Floats; 4],
    operands: [B::Operand; 3],
    pages: B::Pages,
    loaded: B::Batch,
}

impl<B: Backend> Model<B> {
    fn new(mut backend: B, sizes: Sizes) -> Self {
        let Sizes { width, hidden, vocabulary, shape, limits, conversion } = sizes;
        let rng = &mut fastrand::Rng::with_seed(1);
        let count = (vocabulary.max(shape.qkv_width()) + 1) * width;
        let scale = 3.0 / (width as f32).sqrt();
        let encoding = conversion.encoding();
        let mut noise = vec![0; encoding.bytes(count)];
        for row in noise.chunks_mut(encoding.bytes(width)) {
            let values: Vec<f32> = (0..width).map(|_| (2.0 * rng.f32() - 1.0) * scale).collect();
            Tensor::from_f32(&values, width).convert(conversion, row);
        }
        let tensor = |skip: usize, rows: usize, columns: usize| {
            let start = encoding.bytes(skip * encoding.quant().map_or(1, Quant::group));
            Tensor { encoding, rows, columns, bytes: &noise[start..][..encoding.bytes(rows * columns)] }
        };
        let matrices = [
            (0, vocabulary, width),
            (1, shape.qkv_width(), width),
            (2, width, shape.query_width()),
            (3, width, hidden),
        ];
        let half = shape.head_dim / 2;
        let frequencies: Vec<f32> = (0..half).map(|i| 1e4f32.powf(-(i as f32) / half as f32)).collect();
        Self {
            tokens: (0..limits.context).map(|_| rng.u32(..vocabulary as u32)).collect(),
            matrices: matrices
                .map(|(skip, rows, columns)| backend.matrix(&[tensor(skip, rows, columns)], None).unwrap()),
            gate_up: backend.gated_matrix(tensor(4, hidden, width), tensor(5, hidden, width)).unwrap(),
            norm: Norm { gain: backend.vector(&vec![1.0; width]).unwrap(), epsilon: 1e-5 },
            rotary: Rotary::plain(&mut backend, &frequencies).unwrap(),
            floats: [width, shape.head_dim, shape.qkv_width(), vocabulary]
                .map(|w| backend.floats(limits.rows, w).unwrap()),
            operands: [width, shape.query_width(), hidden].map(|w| backend.operand(limits.rows, w).unwrap()),
            pages: backend.pages(shape, limits.context / PAGE_TOKENS).unwrap(),
            loaded: backend.batch(limits, &[KvGroup::full(shape)]).unwrap(),
            backend,
            sizes,
        }
    }

    /// Runs these slots of the sequence, and returns the logits of the first `wanted`.
    fn step(&mut self, slots: Range<usize>, wanted: usize) -> Vec<f32> {
        let mut batch = Batch::default();
        let table = Vec::from_iter(0..slots.end as PageId);
        batch.outputs = batch.push(&self.tokens[slots.clone()], [Slots::new(slots.start, &table)]).collect();
        let [embedding, to_qkv, output, down] = &self.matrices;
        let ([x, angles, qkv, logits], [normed, attended, gated]) = (&mut self.floats, &mut self.operands);
        let layer = AttentionLayer::plain(0, self.sizes.shape.head_dim, Mask::CAUSAL);
        let operations = |backend: &mut B, batch: &B::Batch| {
            backend.embed(batch, embedding, 1.0, x)?;
            backend.angles(batch, &self.rotary, angles)?;
            backend.rms_norm(x, &self.norm, normed)?;
            backend.project(normed, to_qkv, qkv)?;
            backend.rotate_and_store(batch, &layer, qkv, angles, &mut self.pages)?;
            backend.attend(batch, &layer, qkv, &self.pages, attended)?;
            backend.project_add(attended, output, x)?;
            backend.rms_norm(x, &self.norm, normed)?;
            backend.project_gated(normed, &self.gate_up, Gating::Silu, gated)?;
            backend.project_add(gated, down, x)?;
            backend.rms_norm(x, &self.norm, normed)?;
            backend.project(normed, embedding, logits)
        };
        self.backend.run(&batch, &mut self.loaded, operations).unwrap();
        self.backend.read(logits, wanted).unwrap()
    }

    /// Runs `slots` again, and compares their first logits with those that the slots from `first` on gave before.
    #[track_caller]
    fn assert_repeats(&mut self, slots: Range<usize>, first: usize, before: &[f32]) {
        let logits = self.step(slots.clone(), slots.len().min(40));
        let expected = &before[(slots.start - first) * self.sizes.vocabulary..][..logits.len()];
        let same = logits.iter().zip(expected).all(|(a, b)| a.is_finite() && a.to_bits() == b.to_bits());
        assert!(same, "the slots {slots:?} give other bits in a step of their own");
    }
}

fn a_long_context_gives_the_same_bits_in_any_steps(gpu: Cuda) {
    let mut model = Model::new(gpu, SMALL);
    for first in (0..SMALL.limits.context).step_by(2048) {
        let logits = model.step(first..first + 2048, 2048);
        // Steps of one row are launched, then recorded, then replayed.
        for (start, rows) in [(0, 1), (1, 1), (255, 1), (256, 1), (1023, 2), (1500, 7), (250, 30), (900, 300)] {
            model.assert_repeats(first + start..first + start + rows, first, &logits);
        }
    }
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn rows_have_the_same_bits_from_1_to_4096_on_the_shapes_of_llama_3b() {
    for gpu in [Cuda::new(0, Format::Bf16), Cuda::new(0, Format::F16), Cuda::with_ampere_kernels(0, Format::Bf16)] {
        let mut model = Model::new(gpu.unwrap(), LLAMA_3B);
        let logits = model.step(0..4224, 4224);
        // These reach every row count to which a step is padded.
        for rows in (1..=9).chain((16..256).step_by(8)).chain((256..=4096).step_by(128)) {
            model.assert_repeats(4224 - rows..4224, 0, &logits);
        }
    }
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn quantized_rows_have_the_same_bits_whether_or_not_the_matrices_are_expanded() {
    // This head is still too large to be expanded.
    let sizes = Sizes { vocabulary: 20_000, conversion: Conversion::Q8, ..LLAMA_3B };
    for gpu in [Cuda::new(0, Format::Bf16), Cuda::with_ampere_kernels(0, Format::Bf16)] {
        let mut model = Model::new(gpu.unwrap(), sizes);
        let logits = model.step(0..1024, 1024);
        // Steps of one row are launched, then recorded, then replayed.
        for rows in [1, 1, 1, 2, 4, 5, 8, 16, 24, 32, 40, 64, 96, 128, 160, 160, 160, 256, 384] {
            model.assert_repeats(1024 - rows..1024, 0, &logits);
        }
    }
}

/// A long and narrow matrix is multiplied in halves, here of unequal length.
#[test]
#[ignore = "needs an NVIDIA GPU"]
fn halved_quantized_matrices_match_the_reference_with_the_same_bits_for_any_rows() {
    const ROWS: usize = 300;
    fn product<B: Backend>(backend: &mut B, rows: usize) -> Vec<f32> {
        let (rng, inputs, outputs) = (&mut fastrand::Rng::with_seed(1), 6240, 200);
        let bytes = inputs::quantized_weights(rng, Quant::Q5_0, outputs, inputs, false);
        let weights =
            Tensor { encoding: Encoding::Quantized(Quant::Q5_0), rows: outputs, columns: inputs, bytes: &bytes };
        let matrix = backend.matrix(&[weights], Some(&inputs::random(rng, outputs, 1.0))).unwrap();
        let signs = Vec::from_iter((0..rows * inputs).map(|_| if rng.bool() { 1.0 } else { -1.0 }));
        let norm = Norm { gain: backend.vector(&vec![1.0; inputs]).unwrap(), epsilon: 0.0 };
        let (mut x, mut out) = (backend.operand(rows, inputs).unwrap(), backend.floats(rows, outputs).unwrap());
        let signs = reference::upload(backend, &signs, inputs).unwrap();
        backend.rms_norm(&signs, &norm, &mut x).unwrap();
        backend.project(&x, &matrix, &mut out).unwrap();
        backend.project_add(&x, &matrix, &mut out).unwrap();
        backend.read(&out, rows).unwrap()
    }
    let expected = product(&mut Reference::new(Format::Bf16), 4);
    for gpu in [Cuda::new(0, Format::Bf16), Cuda::with_ampere_kernels(0, Format::Bf16)] {
        let gpu = &mut gpu.unwrap();
        let many = product(gpu, ROWS);
        conformance::assert_close("a halved product", Format::Bf16, &many[..expected.len()], &expected);
        for rows in [1, 9, 32, 200] {
            let few = product(gpu, rows);
            assert!(conformance::bits(&few) == conformance::bits(&many[..few.len()]), "{rows} rows give other bits");
        }
    }
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn other_threads_use_page_io_while_graphs_are_recorded() {
    let mut model = Model::new(Cuda::new(0, Format::Bf16).unwrap(), SMALL);
    let logits = model.step(0..1024, 1024);
    let (io, done) = (model.backend.page_io(&model.pages).unwrap(), AtomicBool::new(false));
    let move_pages = |page: PageId| {
        for round in (0..100_000).take_while(|&round| round < 10 || !done.load(Ordering::Relaxed)) {
            let [mut out, mut back] = [(); 2].map(|()| io.allocate(io.page_bytes()).unwrap());
            out.fill(round as u8);
            io.write(page, &out).unwrap();
            io.read(page, PAGE_TOKENS, &mut back).unwrap();
            assert!(**out == **back, "a page changed on its way");
        }
    };
    thread::scope(|scope| {
        for page in [100, 101] {
            scope.spawn(move || move_pages(page));
        }
        for rows in (1..=256).step_by(3) {
            model.assert_repeats(700..700 + rows, 0, &logits);
        }
        done.store(true, Ordering::Relaxed);
    });
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn impossible_requests_are_errors_and_leave_the_card_usable() {
    let mut gpu = Cuda::new(0, Format::Bf16).unwrap();
    assert!(matches!(gpu.pages(SMALL.shape, 1 << 30), Err(Error::OutOfMemory { .. })));
    let too_wide = AttentionShape { head_dim: 514, ..SMALL.shape };
    assert!(matches!(gpu.batch(SMALL.limits, &[KvGroup::full(too_wide)]), Err(Error::Unsupported(_))));
    assert!(Model::new(gpu, SMALL).step(0..3, 3).iter().all(|logit| logit.is_finite()));
}

#[test]
fn a_gpu_that_is_not_there_is_refused() {
    let Err(Error::Unavailable(message)) = Cuda::new(1000, Format::Bf16) else { panic!("it was not refused") };
    let advice = if cuda::has_gpu() { "the last one is cuda:" } else { "use --device cpu" };
    assert!(message.contains(advice), "{message}");
}
