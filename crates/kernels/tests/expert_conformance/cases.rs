//! The layers that the checks run on.

use rekindle_kernels::{Encoding, ExpertShape, Format, Gating, Quant};

use crate::inputs::GATINGS;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Routing {
    /// With many ties, some of them between zeros of both signs, and some logits of −∞.
    Random,
    /// The last expert gets every row, and the first gets none unless all are chosen.
    Skewed,
    /// All logits are equal.
    Tied,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Scores {
    Softmax,
    Sigmoid,
    SigmoidWithChoiceBias,
}

#[derive(Debug, Clone, Copy)]
pub struct Case {
    pub shape: ExpertShape,
    /// Of gate and up, and of down.
    pub encodings: [Encoding; 2],
    /// The most in a batch.
    pub rows: usize,
    pub routing: Routing,
    pub gating: Gating,
    pub renormalize: bool,
    pub biases: bool,
    pub scales: bool,
    pub has_gates: bool,
    pub scores: Scores,
    pub last_is_shared: bool,
}

impl Case {
    /// The options that `index` chooses change at different rates, so that a few cases meet most pairs of them.
    fn new(
        index: usize,
        [count, top_k, hidden_size, intermediate_size, rows]: [usize; 5],
        encodings: [Encoding; 2],
    ) -> Self {
        Self {
            shape: ExpertShape { count, top_k, hidden_size, intermediate_size },
            encodings,
            rows,
            routing: [Routing::Random, Routing::Skewed, Routing::Random, Routing::Random, Routing::Tied][index % 5],
            gating: GATINGS[index % 4],
            renormalize: index % 3 != 1,
            biases: index % 4 == 3 || index % 7 == 1,
            scales: index / 2 % 2 == 1,
            has_gates: true,
            scores: Scores::Softmax,
            last_is_shared: false,
        }
    }

    fn without_gates(self) -> Self {
        Self { has_gates: false, gating: Gating::Relu, biases: false, ..self }
    }
}

pub fn floats() -> Vec<Case> {
    let sizes = [
        [8, 2, 64, 128, 150],
        [3, 2, 72, 40, 700],
        [128, 8, 96, 64, 330],
        [32, 4, 200, 24, 70],
        [6, 3, 128, 64, 40],
        [1, 1, 8, 5, 9],
        [4, 4, 33, 70, 40],
        [5, 2, 1100, 300, 50],
        [1024, 16, 16, 8, 20],
        [37, 1, 50, 129, 100],
    ];
    let case = |(index, sizes)| Case::new(index, sizes, [Encoding::Float(Format::ALL[index % 3]); 2]);
    sizes.into_iter().enumerate().map(case).collect()
}

/// Each type in gate and up with itself in down, and with another.
pub fn quantized() -> Vec<Case> {
    let width = |quant: Quant, blocks: usize| (32 * blocks).next_multiple_of(quant.group());
    let cases = Quant::ALL.into_iter().enumerate().flat_map(|(index, quant)| {
        let other = Quant::ALL[(index + 3) % Quant::ALL.len()];
        let hidden = width(quant, 3);
        let same = Case::new(index, [3, 2, hidden, width(quant, 5), 260], [Encoding::Quantized(quant); 2]);
        let sizes = [9, 3, width(quant, 22), width(other, 2), 40];
        [same, Case::new(index + 2, sizes, [quant, other].map(Encoding::Quantized))]
    });
    cases.collect()
}

/// Floats beside quantized weights, as a file has them where a width is not whole blocks.
pub fn mixed() -> Vec<Case> {
    let (float, quantized) = (Encoding::Float(Format::F16), Encoding::Quantized(Quant::Q8_0));
    vec![Case::new(3, [6, 2, 96, 50, 90], [quantized, float]), Case::new(0, [6, 2, 50, 96, 90], [float, quantized])]
}

/// Sigmoid scores and a shared expert, on both sides of each count at which a GPU routes with other code.
pub fn routers() -> Vec<Case> {
    let layers = [
        ([32, 4, 64, 24, 150], Scores::SigmoidWithChoiceBias, false),
        ([128, 6, 40, 24, 70], Scores::SigmoidWithChoiceBias, false),
        ([257, 9, 40, 16, 400], Scores::Softmax, true),
        ([7, 3, 33, 20, 40], Scores::Sigmoid, false),
        ([129, 5, 16, 8, 40], Scores::Softmax, true),
        ([130, 16, 16, 8, 40], Scores::SigmoidWithChoiceBias, true),
        ([258, 3, 16, 8, 20], Scores::SigmoidWithChoiceBias, true),
        ([9, 2, 24, 40, 250], Scores::Softmax, true),
        ([2, 2, 8, 5, 9], Scores::Sigmoid, true),
        ([40, 4, 16, 8, 20], Scores::Sigmoid, false),
        ([256, 8, 16, 8, 50], Scores::Softmax, false),
        ([512, 22, 16, 8, 16], Scores::SigmoidWithChoiceBias, false),
        ([600, 32, 16, 8, 20], Scores::Softmax, true),
    ];
    let case = |(index, (sizes, scores, last_is_shared))| {
        let case = Case::new(index, sizes, [Encoding::Float(Format::ALL[index % 3]); 2]);
        Case { scores, last_is_shared, gating: GATINGS[index % GATINGS.len()], ..case }
    };
    layers.into_iter().enumerate().map(case).collect()
}

pub fn ungated_floats() -> Vec<Case> {
    let cases = floats().into_iter().filter(|case| case.shape.count < 100).map(Case::without_gates);
    cases.chain([routers()[1].without_gates()]).collect()
}

/// Each type once, and a quantized up whose rows do not fill their last tile.
pub fn ungated_quantized() -> Vec<Case> {
    // Takes turns at the two cases of a type.
    let of_each_type = quantized().into_iter().enumerate().filter(|(index, _)| matches!(index % 4, 0 | 3));
    of_each_type.map(|(_, case)| case).chain(mixed()).map(Case::without_gates).collect()
}
