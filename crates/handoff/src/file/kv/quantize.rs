//! Affine quantization of a matrix whose rows are tokens, in groups that each have an offset and a step in f16.

use half::f16;

/// Which way a group runs.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Along {
    /// Down one channel, over consecutive tokens.
    Tokens,
    /// Across one token, over consecutive channels.
    Channels,
}

#[derive(Debug, Clone, Copy)]
pub(super) struct Scheme {
    pub bits: u8,
    pub along: Along,
    pub width: usize,
}

#[derive(Default)]
pub(super) struct Quantized {
    /// In the matrix's order, from the lowest bits of each byte on, and padded to whole bytes.
    pub codes: Vec<u8>,
    /// Each group's offset and step, as little-endian f16.
    pub ranges: Vec<u8>,
}

impl Scheme {
    fn group_length(self) -> usize {
        if self.bits == 2 { 32 } else { 64 }
    }

    pub fn code_bytes(self, rows: usize) -> usize {
        (rows * self.width * usize::from(self.bits)).div_ceil(8)
    }

    pub fn groups(self, rows: usize) -> usize {
        match self.along {
            Along::Tokens => rows.div_ceil(self.group_length()) * self.width,
            Along::Channels => rows * self.width.div_ceil(self.group_length()),
        }
    }

    /// The group of each element, in the matrix's order.
    fn membership(self, rows: usize) -> impl Iterator<Item = usize> {
        let (length, width) = (self.group_length(), self.width);
        let shift = length.ilog2();
        (0..rows).flat_map(move |row| {
            let (first, shift) = match self.along {
                Along::Tokens => (row / length * width, 0),
                Along::Channels => (row * width.div_ceil(length), shift),
            };
            (0..width).map(move |column| first + (column >> shift))
        })
    }

    pub fn quantize(self, matrix: &[f32]) -> Quantized {
        let (rows, top) = (matrix.len() / self.width, f32::from(u8::MAX >> (8 - self.bits)));
        let mut bounds = vec![(f32::INFINITY, f32::NEG_INFINITY); self.groups(rows)];
        for (group, &x) in self.membership(rows).zip(matrix) {
            bounds[group] = (bounds[group].0.min(x), bounds[group].1.max(x));
        }
        let range = |&(low, high): &(f32, f32)| [low, (high - low) / top].map(|x| f16::from_f32(x).to_le_bytes());
        let ranges: Vec<u8> = bounds.iter().flat_map(range).flatten().collect();

        let (rounded, mut codes) = (widen(&ranges), vec![0; self.code_bytes(rows) + 1]);
        for (index, (group, &x)) in self.membership(rows).zip(matrix).enumerate() {
            let (offset, step) = rounded[group];
            // A step of zero gives NaN or an infinity, and either is cast to a code that then counts for nothing.
            let code = (((x - offset) / step + 0.5) as u16).min(top as u16);
            let bit = index * usize::from(self.bits);
            let [low, high] = (code << (bit % 8)).to_le_bytes();
            codes[bit / 8] |= low;
            codes[bit / 8 + 1] |= high;
        }
        codes.pop();
        Quantized { codes, ranges }
    }

    /// Appends the matrix of so many `rows` to `out`.
    pub fn restore(self, rows: usize, codes: &[u8], ranges: &[u8], out: &mut Vec<f32>) {
        let (ranges, mask) = (widen(ranges), u16::from(u8::MAX >> (8 - self.bits)));
        out.reserve(rows * self.width);
        self.membership(rows).enumerate().for_each(|(index, group)| {
            let bit = index * usize::from(self.bits);
            let window = u16::from_le_bytes([codes[bit / 8], codes.get(bit / 8 + 1).copied().unwrap_or(0)]);
            let (offset, step) = ranges[group];
            out.push(f32::from(window >> (bit % 8) & mask) * step + offset);
        });
    }
}

fn widen(ranges: &[u8]) -> Vec<(f32, f32)> {
    let number = |bytes| f16::from_le_bytes(bytes).to_f32();
    ranges.as_chunks().0.iter().map(|&[a, b, c, d]| (number([a, b]), number([c, d]))).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn codes_are_packed_from_the_lowest_bit() {
        let scheme = Scheme { bits: 3, along: Along::Channels, width: 4 };
        let Quantized { codes, ranges } = scheme.quantize(&[1.0, 8.0, 6.0, 3.0]);
        assert_eq!(codes, [0b0111_1000, 0b0101]);
        assert_eq!(widen(&ranges), [(1.0, 1.0)]);
    }

    #[test]
    fn every_element_comes_back_within_half_a_step_of_its_own_group() {
        let mut rng = fastrand::Rng::with_seed(1);
        for (bits, along) in [2, 3, 4, 8].into_iter().flat_map(|bits| [(bits, Along::Tokens), (bits, Along::Channels)])
        {
            for (rows, width) in [(0, 64), (1, 2), (65, 24), (130, 80), (7, 128)] {
                // Each group lies in a band of its own that is one wide, so an element in a wrong group shows.
                let length = if bits == 2 { 32 } else { 64 };
                let band = |row: usize, column: usize| match along {
                    Along::Tokens => (row / length * 3 + column) % 5,
                    Along::Channels => (row + column / length * 3) % 5,
                };
                let matrix: Vec<f32> =
                    (0..rows * width).map(|i| band(i / width, i % width) as f32 + rng.f32()).collect();
                let scheme = Scheme { bits, along, width };
                let (quantized, mut restored) = (scheme.quantize(&matrix), Vec::new());
                scheme.restore(rows, &quantized.codes, &quantized.ranges, &mut restored);

                assert_eq!(restored.len(), matrix.len());
                let allowed = 0.5 / f32::from((1u16 << bits) - 1) + 0.003;
                assert!(matrix.iter().zip(&restored).all(|(a, b)| (a - b).abs() <= allowed), "{scheme:?}, {rows} rows");
            }
        }
    }
}
