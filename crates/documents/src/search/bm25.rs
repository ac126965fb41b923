//! Okapi BM25, with its usual constants.

const SATURATION: f32 = 1.2;
const LENGTH_WEIGHT: f32 = 0.75;

/// The weight of a term that `having` of all the `texts` have.
pub fn idf(texts: usize, having: usize) -> f32 {
    ((texts as f32 - having as f32 + 0.5) / (having as f32 + 0.5)).ln_1p()
}

/// What a term of weight `idf` adds to a text that has it `count` times. Lengths are in terms.
pub fn score(idf: f32, count: f32, length: f32, mean_length: f32) -> f32 {
    let damping = SATURATION * (1.0 - LENGTH_WEIGHT + LENGTH_WEIGHT * length / mean_length);
    idf * count * (SATURATION + 1.0) / (count + damping)
}
