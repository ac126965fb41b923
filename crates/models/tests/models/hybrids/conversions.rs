//! The hybrids with their matrices quantized at load.

use rekindle_kernels::cpu::Cpu;
use rekindle_kernels::{Conversion, Format};

use crate::fixture;
use crate::parity::Case;

#[test]
fn hybrids_stay_close_to_transformers_in_q8_and_q4() {
    for (conversion, bound) in [(Conversion::Q8, 0.1), (Conversion::Q4, 0.7)] {
        let cases = fixture::list("families").into_iter().map(|folder| Case::in_folder(&folder));
        for case in cases.filter(|case| case.checkpoint.spec().recurrent_shape().is_some()) {
            let case = Case { checkpoint: case.checkpoint.converted(conversion), ..case };
            let errors = case.errors(&mut Cpu::new(Format::Bf16, Some(2)).unwrap(), 0);
            println!("{}, {conversion}: {errors:?}", case.checkpoint.name());
            assert!(errors.mean < bound, "{}, {conversion}: {errors:?}", case.checkpoint.name());
        }
    }
}

#[test]
fn q4_leaves_the_projections_to_each_head_in_8_bits() {
    // Each of these Mamba layers projects 32 inputs to the time steps of 8 heads.
    let (per_head, checkpoint) = (2 * 8 * 32, fixture::open("families/nemotron_h").converted(Conversion::Q4));
    let (spec, bytes) = (checkpoint.spec(), checkpoint.storage(Format::Bf16).product_bytes);
    let in_8_bits = spec.vocab_size * spec.hidden_size + per_head;
    assert_eq!(bytes, in_8_bits / 32 * 34 + (spec.product_parameters() - in_8_bits) / 32 * 18);
}
