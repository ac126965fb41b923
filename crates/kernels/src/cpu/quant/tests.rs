//! The integer sums of every kernel that this processor has, against plain arithmetic.

use std::array::from_fn;

use super::block_layout::input_at;
use super::inputs::{InputBlock, Rounded};
use super::kernel::choose;
use super::tile::Tile;
use super::weights::Unpacked;
use crate::cpu::buffers::Operand;
use crate::cpu::isa::Isa;
use crate::cpu::memory::Region;
use crate::cpu::prefetch::Prefetch;
use crate::quant::{BLOCK, Quant, Scaling};
use crate::{Encoding, Format, Tensor};

const WIDTH: usize = 256;
const BLOCKS: usize = WIDTH / BLOCK;

fn codes(block: &InputBlock) -> [i64; BLOCK] {
    let mut codes = [0; BLOCK];
    for (index, &code) in bytemuck::cast_slice::<u32, i8>(&block.steps).iter().enumerate() {
        codes[input_at(index / 4, index % 4)] = code.into();
    }
    codes
}

/// A row whose scales and offsets are 1, or a small power of two, so that its weights are integers. Half of the rows
/// have only extreme codes.
fn integer_row(rng: &mut fastrand::Rng, quant: Quant) -> Vec<u8> {
    let extreme = rng.bool().then(|| rng.choice([0x00, 0xFF, 0x7F, 0x80]).unwrap());
    let mut row: Vec<u8> =
        (0..Encoding::Quantized(quant).bytes(WIDTH)).map(|_| extreme.unwrap_or_else(|| rng.u8(..))).collect();
    let places: &[usize] = match quant {
        Quant::MXFP4 => &[],
        Quant::Q2_K => &[80, 82],
        Quant::Q3_K => &[108],
        Quant::Q6_K => &[208],
        _ => &[0, 2][..1 + quant.scaling().offsets()],
    };
    for group in row.chunks_mut(quant.group_bytes()) {
        places.iter().for_each(|&at| group[at..at + 2].copy_from_slice(&half::f16::ONE.to_le_bytes()));
        if quant == Quant::MXFP4 {
            group[0] = rng.u8(128..132);
        }
    }
    row
}

/// Inputs that press against each limit: all alike, in equal or opposite pairs, alone, or random.
fn pressing_inputs(rng: &mut fastrand::Rng) -> [f32; BLOCK] {
    let (kind, sign, chosen) = (rng.u8(..5), if rng.bool() { 1.0 } else { -1.0 }, rng.usize(..4));
    from_fn(|i| match kind {
        0 => sign,
        1 => sign * f32::from(i % 4 == chosen),
        2 => sign * f32::from(i % 4 == chosen) * if i / 4 % 2 == 0 { 1.0 } else { -1.0 },
        3 => sign * f32::from(i == chosen),
        _ => 2.0 * rng.f32() - 1.0,
    })
}

#[test]
fn every_kernel_gives_the_exact_integer_sums() {
    let rng = &mut fastrand::Rng::with_seed(0);
    for (isa, quant) in Isa::supported().into_iter().flat_map(|isa| Quant::ALL.map(|quant| (isa, quant))) {
        let (kernel, floats) = (choose(isa, quant), crate::cpu::kernel::choose(isa, Format::F32).unwrap());
        let (layout, width) = (kernel.layout(), kernel.layout().panel_width());
        println!("{isa}, {quant}: {} lanes", layout.lanes);
        for case in 0..96 {
            let (rows, block) = (case % kernel.tile_rows() + 1, rng.usize(..BLOCKS));
            let stored: Vec<_> = (0..width).map(|_| integer_row(rng, quant)).collect();
            let mut panel = Region::new(layout.panel_bytes(BLOCKS), "weights").unwrap();
            stored.iter().enumerate().for_each(|(output, row)| kernel.put_output(&mut panel, output, row, BLOCKS));
            let mut unpacked = vec![0.0; BLOCKS * Unpacked::block_bytes(layout) / 4];
            kernel.unpack(&panel, &mut unpacked);

            // With one block that is not zero, and its scale taken out, every sum is an integer that f32 holds.
            let mut x = Operand::new(floats.layout(), rows, WIDTH).unwrap();
            let mut inputs = vec![bytemuck::Zeroable::zeroed(); rows * BLOCKS];
            x.reset(rows, WIDTH);
            for row in 0..rows {
                // SAFETY: nothing else uses the operand.
                floats.write_inputs(&pressing_inputs(rng), block * BLOCK, unsafe { x.claim(row) });
                kernel.round_inputs(&x, row, 0..BLOCKS, &mut inputs[row..], rows);
            }
            for input in &mut inputs[block * rows..][..rows] {
                if quant.scaling() == Scaling::NestedHalves {
                    input.starts = input.starts.map(|sum| (f32::from_bits(sum) / input.scale).round().to_bits());
                }
                (input.scale, input.sum) = (1.0, (input.sum / input.scale).round());
            }

            let expected = Vec::from_iter((0..rows * width).map(|index| {
                let (encoding, bytes) = (Encoding::Quantized(quant), &stored[index % width]);
                let weights = Tensor { encoding, rows: 1, columns: WIDTH, bytes }.values().skip(block * BLOCK);
                let codes = codes(&inputs[block * rows + index / width]);
                weights.zip(codes).map(|(weight, code)| weight as i64 * code).sum::<i64>() as f32
            }));
            kernel.arrange_inputs(&mut inputs, rows);
            for is_unpacked in [false, rows == kernel.tile_rows()] {
                let mut sums = vec![0.0; rows * width];
                kernel.multiply(&mut Tile {
                    rows,
                    inputs: &inputs,
                    weights: if is_unpacked { bytemuck::cast_slice(&unpacked) } else { &panel },
                    unpacked: is_unpacked,
                    sums: &mut sums,
                    sum_stride: width,
                    panels: 1,
                    panel_stride: 0,
                    interleaved: false,
                    prefetch: Prefetch::NONE,
                    reads_ahead: false,
                });
                assert_eq!(sums, expected, "{isa}, {quant}, {rows} rows, unpacked: {is_unpacked}");
            }
        }
    }
}

#[test]
fn inputs_round_to_the_nearest_step_alike_for_every_kernel() {
    let rng = &mut fastrand::Rng::with_seed(1);
    for (isa, quant) in
        Isa::supported().into_iter().flat_map(|isa| [Quant::Q8_0, Quant::Q4_K].map(|quant| (isa, quant)))
    {
        let (kernel, floats) = (choose(isa, quant), crate::cpu::kernel::choose(isa, Format::F32).unwrap());
        let mut x = Operand::new(floats.layout(), 1, BLOCK).unwrap();
        x.reset(1, BLOCK);
        for _ in 0..1000 {
            let size = 10f32.powi(rng.i32(-20..20));
            let (values, mut found) = (pressing_inputs(rng).map(|x| x * size), [bytemuck::Zeroable::zeroed()]);
            // SAFETY: nothing else uses the operand.
            floats.write_inputs(&values, 0, unsafe { x.claim(0) });
            kernel.round_inputs(&x, 0, 0..1, &mut found, 1);
            let plain = Rounded::plainly(&values, quant == Quant::Q8_0).for_kernel(quant, false);
            assert_eq!(InputBlock { starts: plain.starts, ..found[0] }, plain, "{isa}, {quant}");
            assert!(plain.scale <= size / if quant == Quant::Q8_0 { 31.0 } else { 126.9 });
            for (value, code) in values.into_iter().zip(codes(&plain)) {
                assert!((value / plain.scale - code as f32).abs() <= 0.501, "{value} became {code}");
            }
        }
    }
}

#[test]
fn blocks_that_are_rounded_together_do_not_affect_each_other() {
    let rng = &mut fastrand::Rng::with_seed(2);
    for (isa, quant) in
        Isa::supported().into_iter().flat_map(|isa| [Quant::Q8_0, Quant::Q4_K].map(|quant| (isa, quant)))
    {
        let (kernel, floats) = (choose(isa, quant), crate::cpu::kernel::choose(isa, Format::F32).unwrap());
        let mut x = Operand::new(floats.layout(), 1, WIDTH).unwrap();
        x.reset(1, WIDTH);
        for _ in 0..200 {
            let sizes: [f32; BLOCKS] = from_fn(|_| rng.choice([0.0, 1e-32, 0.01, 1.0, 300.0, f32::NAN]).unwrap());
            let values = sizes.map(|size| pressing_inputs(rng).map(|x| x * size));
            // SAFETY: nothing else uses the operand.
            floats.write_inputs(values.as_flattened(), 0, unsafe { x.claim(0) });
            let (blocks, mut found) = (rng.usize(..3)..rng.usize(3..=BLOCKS), [bytemuck::Zeroable::zeroed(); BLOCKS]);
            kernel.round_inputs(&x, 0, blocks.clone(), &mut found, 1);
            for (block, found) in blocks.zip(found) {
                let plain = Rounded::plainly(&values[block], quant == Quant::Q8_0).for_kernel(quant, false);
                let both_nan = found.scale.is_nan() && plain.scale.is_nan();
                assert!(both_nan || InputBlock { starts: plain.starts, ..found } == plain, "{isa}, {quant}");
            }
        }
    }
}
