//! The GPU's experts on the widths of real models, across the thresholds at which their kernels change.

mod inputs;

use inputs::{batch_buffer, batch_of, matrix, quantized_weights, random};
use rekindle_kernels::cuda::Cuda;
use rekindle_kernels::{
    Batch, Conversion, DeviceOps, Encoding, Expert, ExpertBiases, ExpertLayer, ExpertOps, ExpertShape, Format, Gating,
    LinearOps, Norm, Quant, RowOps, Scoring, Tensor,
};

const TOKENS: usize = 256;
const MAX_ROWS: usize = 2200;
const BF16: Encoding = Encoding::Float(Format::Bf16);

#[derive(Debug, Clone, Copy)]
struct Model {
    shape: ExpertShape,
    /// Of gate and up, and of down.
    encodings: [Encoding; 2],
    gating: Gating,
    biases: bool,
    has_gates: bool,
    scoring: Scoring<'static>,
    last_is_shared: bool,
}

const GEMMA: Model = Model {
    shape: ExpertShape { count: 24, top_k: 8, hidden_size: 2816, intermediate_size: 704 },
    encodings: [Encoding::Quantized(Quant::Q4_K), Encoding::Quantized(Quant::Q8_0)],
    gating: Gating::GeluTanh,
    ..GRANITE
};

const GPT_OSS: Model = Model {
    shape: ExpertShape { count: 8, top_k: 4, hidden_size: 2880, intermediate_size: 2880 },
    encodings: [Encoding::Quantized(Quant::MXFP4); 2],
    gating: Gating::ClampedSwiglu { alpha: 1.702, limit: 7.0 },
    biases: true,
    ..GRANITE
};

const GRANITE: Model = Model {
    shape: ExpertShape { count: 32, top_k: 8, hidden_size: 1024, intermediate_size: 512 },
    encodings: [BF16; 2],
    gating: Gating::Silu,
    biases: false,
    has_gates: true,
    scoring: Scoring::Softmax,
    last_is_shared: false,
};

const QWEN_3_5: Model = Model {
    shape: ExpertShape { count: 257, top_k: 9, hidden_size: 2048, intermediate_size: 512 },
    encodings: [Encoding::Quantized(Quant::Q4_K), Encoding::Quantized(Quant::Q6_K)],
    last_is_shared: true,
    ..GRANITE
};

const NEMOTRON: Model = Model {
    shape: ExpertShape { count: 16, top_k: 6, hidden_size: 2688, intermediate_size: 1856 },
    encodings: [Encoding::Quantized(Quant::Q5_0), Encoding::Quantized(Quant::Q8_0)],
    gating: Gating::Relu,
    has_gates: false,
    scoring: Scoring::Sigmoid { choice_bias: None, epsilon: 1e-20 },
    ..GRANITE
};

/// Random weights, of which each expert takes its own overlapping run of rows.
struct Weights {
    model: Model,
    bytes: [Vec<u8>; 2],
    biases: Vec<f32>,
}

impl Weights {
    fn new(model: Model) -> Self {
        let (ExpertShape { count, hidden_size, intermediate_size, .. }, [first, second]) =
            (model.shape, model.encodings);
        let rng = &mut fastrand::Rng::with_seed(1);
        let sizes = [(first, intermediate_size, hidden_size), (second, hidden_size, intermediate_size)];
        let bytes = sizes.map(|(encoding, rows, columns)| match encoding {
            Encoding::Quantized(quant) => quantized_weights(rng, quant, rows + 2 * count, columns, false),
            Encoding::Float(format) => {
                let values = random(rng, (rows + 2 * count) * columns, 3.0 / (columns as f32).sqrt());
                let mut bytes = vec![0; encoding.bytes(values.len())];
                Tensor::from_f32(&values, columns).convert(Conversion::Float(format), &mut bytes);
                bytes
            }
        });
        Self { model, bytes, biases: random(rng, hidden_size + intermediate_size + 2 * count, 0.5) }
    }

    fn expert(&self, index: usize) -> Expert<'_> {
        let ExpertShape { hidden_size: hidden, intermediate_size: intermediate, .. } = self.model.shape;
        let tensor = |which: usize, first: usize, rows: usize, columns: usize| {
            Tensor { encoding: self.model.encodings[which], rows: first + rows, columns, bytes: &self.bytes[which] }
                .slice(first..first + rows)
        };
        let bias = |first: usize, length: usize| &self.biases[first..first + length];
        Expert {
            gate: self.model.has_gates.then(|| tensor(0, 2 * index, intermediate, hidden)),
            up: tensor(0, 2 * index + 1, intermediate, hidden),
            down: tensor(1, index, hidden, intermediate),
            biases: self.model.biases.then(|| ExpertBiases {
                gate: bias(2 * index, intermediate),
                up: bias(2 * index + 1, intermediate),
                down: bias(index, hidden),
            }),
        }
    }

    fn load(&self, gpu: &mut Cuda) -> <Cuda as ExpertOps>::Experts {
        let Model { shape, gating, scoring, last_is_shared, .. } = self.model;
        let experts = Vec::from_iter((0..shape.count).map(|index| self.expert(index)));
        let layer =
            ExpertLayer { shape, experts: &experts, gating, scoring, renormalize: true, scales: None, last_is_shared };
        gpu.experts(layer).unwrap()
    }
}

/// A layer whose inputs and router logits are looked up by token. It runs on a batch's output rows.
struct Layer {
    gpu: Cuda,
    /// Of the inputs, and of the logits.
    tables: [<Cuda as LinearOps>::Matrix; 2],
    norm: Norm<Cuda>,
    experts: <Cuda as ExpertOps>::Experts,
    scratch: <Cuda as ExpertOps>::ExpertScratch,
    loaded: <Cuda as DeviceOps>::Batch,
    /// The inputs and the logits, each of all rows and then of the output rows, and the results.
    floats: [<Cuda as DeviceOps>::Floats; 5],
    normed: <Cuda as DeviceOps>::Operand,
}

impl Layer {
    fn new(mut gpu: Cuda, weights: &Weights, logit: impl Fn(usize, usize) -> f32) -> Self {
        let (shape @ ExpertShape { count, hidden_size: width, .. }, rng) =
            (weights.model.shape, &mut fastrand::Rng::with_seed(2));
        let logits = Vec::from_iter((0..TOKENS * count).map(|index| logit(index / count, index % count)));
        Self {
            tables: [matrix(&mut gpu, &random(rng, TOKENS * width, 1.0), width), matrix(&mut gpu, &logits, count)],
            norm: Norm { gain: gpu.vector(&vec![1.0; width]).unwrap(), epsilon: 1e-6 },
            experts: weights.load(&mut gpu),
            scratch: gpu.expert_scratch(MAX_ROWS, shape).unwrap(),
            loaded: batch_buffer(&mut gpu, MAX_ROWS),
            floats: [width, width, count, count, width].map(|width| gpu.floats(MAX_ROWS, width).unwrap()),
            normed: gpu.operand(MAX_ROWS, width).unwrap(),
            gpu,
        }
    }

    fn run(&mut self, batch: &Batch) -> Vec<f32> {
        let [all_inputs, inputs, all_logits, logits, results] = &mut self.floats;
        let operations = |gpu: &mut Cuda, batch: &_| {
            gpu.embed(batch, &self.tables[0], 1.0, all_inputs)?;
            gpu.embed(batch, &self.tables[1], 1.0, all_logits)?;
            gpu.gather(batch, all_inputs, inputs)?;
            gpu.gather(batch, all_logits, logits)?;
            gpu.rms_norm(inputs, &self.norm, &mut self.normed)?;
            gpu.apply_experts(&self.normed, logits, &self.experts, &mut self.scratch, false, results)
        };
        self.gpu.run(batch, &mut self.loaded, operations).unwrap();
        self.gpu.read(results, batch.outputs.len()).unwrap()
    }

    fn step(&mut self, tokens: &[u32]) -> Vec<f32> {
        self.run(&Batch { outputs: Vec::from_iter(0..tokens.len()), ..batch_of(tokens) })
    }
}

fn same_bits(a: &[f32], b: &[f32]) -> bool {
    a.len() == b.len() && a.iter().zip(b).all(|(a, b)| a.is_finite() && a.to_bits() == b.to_bits())
}

fn both_kernel_sets() -> [Cuda; 2] {
    [Cuda::new(0, Format::Bf16).unwrap(), Cuda::with_ampere_kernels(0, Format::Bf16).unwrap()]
}

fn assert_any_rows_give_the_same_bits(model: Model) {
    let (weights, width) = (Weights::new(model), model.shape.hidden_size);
    // Lower experts are more popular, so one step has groups of many sizes.
    let logit = |token, expert| {
        4.0 * fastrand::Rng::with_seed((token << 16 | expert) as u64).f32()
            - 3.0 * expert as f32 / model.shape.count as f32
    };
    let mut layers = both_kernel_sets().map(|gpu| Layer::new(gpu, &weights, logit));
    let alone = Vec::from_iter((0..TOKENS as u32).map(|token| layers[0].step(&[token])));
    assert!(alone.iter().all(|row| row.iter().any(|&x| x != 0.0)));
    let rng = &mut fastrand::Rng::with_seed(3);
    for (layer, kernels) in layers.iter_mut().zip(["the card's own", "the Ampere"]) {
        for rows in (1..=18).chain((23..300).step_by(8)).chain([383, 384, 385, 600, 1000, MAX_ROWS]) {
            // With one token, each chosen expert gets exactly this many rows.
            for distinct in [1, TOKENS as u32] {
                let tokens = Vec::from_iter((0..rows).map(|_| rng.u32(..distinct)));
                let results = layer.step(&tokens);
                let differs = |(row, &token): (&[f32], &u32)| !same_bits(row, &alone[token as usize]);
                let wrong = results.chunks(width).zip(&tokens).position(differs);
                assert_eq!(wrong, None, "among {rows} rows of {distinct} tokens, with {kernels} kernels");
            }
        }
    }
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn any_rows_give_the_same_bits_on_the_widths_of_gemma_4() {
    assert_any_rows_give_the_same_bits(GEMMA);
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn any_rows_give_the_same_bits_on_the_widths_of_gpt_oss() {
    assert_any_rows_give_the_same_bits(GPT_OSS);
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn any_rows_give_the_same_bits_on_the_widths_of_granite() {
    assert_any_rows_give_the_same_bits(GRANITE);
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn any_rows_give_the_same_bits_on_the_widths_of_qwen_3_5() {
    assert_any_rows_give_the_same_bits(QWEN_3_5);
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn any_rows_give_the_same_bits_on_the_widths_of_nemotron() {
    assert_any_rows_give_the_same_bits(NEMOTRON);
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn a_lone_expert_gives_the_bits_of_a_dense_mlp() {
    for model in [GEMMA, GRANITE, Model { biases: false, ..GPT_OSS }, Model { scoring: Scoring::Softmax, ..NEMOTRON }] {
        let weights = Weights::new(Model { shape: ExpertShape { count: 1, top_k: 1, ..model.shape }, ..model });
        let mut layer = Layer::new(Cuda::new(0, Format::Bf16).unwrap(), &weights, |_, _| 0.0);
        let routed = layer.step(&Vec::from_iter(0..TOKENS as u32));

        let (Layer { gpu, normed, floats: [.., results], .. }, Expert { gate, up, down, .. }) =
            (&mut layer, weights.expert(0));
        let (gate_up, down) = (gpu.gated_matrix(gate.unwrap_or(up), up).unwrap(), gpu.matrix(&[down], None).unwrap());
        let mut gated = gpu.operand(TOKENS, up.rows).unwrap();
        gpu.project_gated(normed, &gate_up, model.gating, &mut gated).unwrap();
        gpu.project(&gated, &down, results).unwrap();
        let dense = Vec::from_iter(gpu.read(results, TOKENS).unwrap().into_iter().map(|x| Format::Bf16.round(x)));
        assert!(same_bits(&routed, &dense), "{model:?}");
    }
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn padding_rows_read_no_expert() {
    let shape = ExpertShape { count: 64, top_k: 1, hidden_size: 64, intermediate_size: 64 };
    let weights = Weights::new(Model { shape, ..GRANITE });
    for gpu in both_kernel_sets() {
        let (mut layer, mut expected) = (Layer::new(gpu, &weights, |token, expert| f32::from(token == expert)), 0);
        // Padding repeats the first row, whose expert no output row has. Each size is launched, recorded and replayed.
        for outputs in [5, 7, 6, 8, 5, 17, 23, 20, 24, 18, 0, 3] {
            let tokens = Vec::from_iter(0..63);
            layer.run(&Batch { outputs: Vec::from_iter(1..=outputs), recurs: true, ..batch_of(&tokens) });
            expected += outputs as u64;
            assert_eq!(layer.gpu.experts_read(&layer.scratch).unwrap(), expected, "after {outputs} output rows");
        }
    }
}
