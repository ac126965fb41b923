//! The formats that tests of the CPU back end run in.

use std::env;

use rekindle_kernels::Format;

/// Those of `formats` that are to be tested. Where a run is slow, as under emulation, `REKINDLE_TEST_FORMAT` names one.
/// A test that lacks that format keeps its own, so that none passes without having run.
pub fn tested(formats: &[Format]) -> Vec<Format> {
    let Ok(name) = env::var("REKINDLE_TEST_FORMAT") else { return formats.to_vec() };
    let only = Format::ALL.into_iter().find(|format| format.to_string() == name);
    let only = only.expect("REKINDLE_TEST_FORMAT must be f32, f16 or bf16");
    if formats.contains(&only) { vec![only] } else { formats.to_vec() }
}
