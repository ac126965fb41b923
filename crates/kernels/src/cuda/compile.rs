//! Compiles the kernels with NVRTC, and keeps the machine code in the user's cache folder.

use std::ffi::CString;
use std::io::Write;
use std::path::Path;
use std::{fs, io};

use cudarc::nvrtc::{result, sys};

use super::defines::{self, ExpertFeatures, MAX_STAGES};
use super::libraries::nvrtc_version;
use super::quant::form::Form;
use crate::multi_step::MAX_SEQUENCE_ROWS;
use crate::sampling::{MAX_TOP_LOGPROBS, NOISE_RANGE};
use crate::selection::{MAX_CHAINS, MAX_RANK, TILE};
use crate::state::{MAX_UNCONFIRMED, Recurrence};
use crate::{Error, ExpertShape, Format, KvFormat, Quant, Result};

/// What machine code is made for.
#[derive(Debug, Clone, Copy)]
pub struct Target {
    /// The compute capability times ten.
    pub architecture: u32,
    /// Whether to use Hopper's own instructions. Every other card runs the kernels written for Ampere.
    pub hopper: bool,
    pub format: Format,
}

/// Kernels that are compiled together.
#[derive(Debug, Clone, Copy)]
pub enum Unit {
    Rows,
    Sampling,
    Selection,
    Attention {
        head_dim: usize,
        kv: KvFormat,
    },
    Quantized(Form),
    /// What all experts need, whatever the type of their weights.
    Routing(ExpertFeatures),
    /// The experts' products on tensor cores, for quantized weights or for floats.
    GroupedProduct(Option<Form>, ExpertFeatures),
    Recurrent {
        kind: Recurrence,
        key_dim: usize,
        taps: usize,
    },
}

macro_rules! sources {
    ($($file:literal),*) => {
        concat!($("#line 1 \"", $file, "\"\n", include_str!(concat!("kernels/", $file))),*)
    };
}

macro_rules! grouped_product_sources {
    ($weights:literal) => {
        sources!(
            "common.cu",
            "tensor_core.cu",
            "warp_group.cu",
            "wide_steps.cu",
            "streaming.cu",
            $weights,
            "routing.cu",
            "grouped_work.cu",
            "grouped_product.cu"
        )
    };
}

impl Unit {
    /// One for each block type, some of them alike.
    pub fn quantized(small_scales: bool) -> [Self; Quant::ALL.len()] {
        Quant::ALL.map(|quant| Self::Quantized(Form::of(quant, small_scales)))
    }

    /// One for each kind of recurrent layer, in the shapes of published models. Other shapes have the same sources.
    pub const RECURRENT: [Self; 4] = [
        Self::Recurrent { kind: Recurrence::DeltaNet, key_dim: 128, taps: 4 },
        Self::Recurrent { kind: Recurrence::Mamba2, key_dim: 128, taps: 4 },
        Self::Recurrent { kind: Recurrence::ShortConv, key_dim: 0, taps: 3 },
        Self::Recurrent { kind: Recurrence::TokenShift, key_dim: 0, taps: 2 },
    ];

    fn source(self, format: Format) -> &'static str {
        match (self, format) {
            (Self::Sampling, _) => sources!(
                "common.cu",
                "noise.cu",
                "multi_step.cu",
                "ranking.cu",
                "sample_request.cu",
                "draw.cu",
                "sample.cu"
            ),
            (Self::Selection, _) => sources!("common.cu", "noise.cu", "select.cu", "multi_step.cu", "follow_chains.cu"),
            (Self::Rows, Format::F32) => {
                sources!("common.cu", "rows.cu", "read_at.cu", "encoder.cu", "measure.cu", "product_f32.cu")
            }
            (Self::Quantized(_), _) => sources!(
                "common.cu",
                "tensor_core.cu",
                "warp_group.cu",
                "streaming.cu",
                "quantized.cu",
                "quantized_rows.cu",
                "quantized_product.cu"
            ),
            (Self::Routing(_), _) => sources!("common.cu", "routing.cu", "experts.cu"),
            (Self::GroupedProduct(Some(_), _), _) => grouped_product_sources!("quantized.cu"),
            (Self::GroupedProduct(None, _), _) => grouped_product_sources!("float_tiles.cu"),
            (Self::Recurrent { key_dim: 0, .. }, _) => sources!("common.cu", "recurrent_state.cu", "short_conv.cu"),
            (Self::Recurrent { .. }, _) => sources!(
                "common.cu",
                "tensor_core.cu",
                "streaming.cu",
                "recurrent_state.cu",
                "recurrent_log.cu",
                "recurrent_chunk.cu",
                "recurrent_prepare.cu",
                "recurrent_scan.cu",
                "recurrent_norm.cu"
            ),
            (Self::Rows, _) => sources!(
                "common.cu",
                "rows.cu",
                "read_at.cu",
                "encoder.cu",
                "measure.cu",
                "tensor_core.cu",
                "warp_group.cu",
                "streaming.cu",
                "product.cu",
                "gate_hopper.cu"
            ),
            (Self::Attention { .. }, Format::F32) => {
                sources!(
                    "common.cu",
                    "kv.cu",
                    "kv_q8.cu",
                    "rotate.cu",
                    "attention_f32.cu",
                    "probe.cu",
                    "multi_step.cu",
                    "follow_batch.cu"
                )
            }
            (Self::Attention { .. }, _) => {
                sources!(
                    "common.cu",
                    "kv.cu",
                    "kv_q8.cu",
                    "rotate.cu",
                    "tensor_core.cu",
                    "warp_group.cu",
                    "attention_tiles.cu",
                    "attention_feed.cu",
                    "attention_steps.cu",
                    "attention.cu",
                    "attention_merge.cu",
                    "attention_wide.cu",
                    "attention_brief.cu",
                    "attention_hopper.cu",
                    "probe.cu",
                    "multi_step.cu",
                    "follow_batch.cu"
                )
            }
        }
    }

    fn options(self, target: Target) -> Vec<String> {
        let format = format!("-DFORMAT_{}", target.format.to_string().to_uppercase());
        let faults = format!("-DNOT_FINITE={}u -DNOTHING_ALLOWED={}u", defines::NOT_FINITE, defines::NOTHING_ALLOWED);
        let loaders = format!("-DLOADERS={}", defines::loaders(target.hopper));
        let experts = |ExpertFeatures { ungated, sigmoid_scores, last_is_shared }| {
            format!(
                "-DMAX_EXPERTS={} -DMAX_TOP_K={} -DUNGATED={ungated} -DSIGMOID_SCORES={sigmoid_scores} \
                 -DSHARED_EXPERTS={}u",
                ExpertShape::MAX_COUNT,
                ExpertShape::MAX_TOP_K,
                u32::from(last_is_shared)
            )
        };
        let own = match self {
            Self::Rows => format!("{format} {loaders}"),
            Self::Quantized(form) => format!(
                "{format} {loaders} {} -DEXPANDING_WARPS={} -DMAX_BLOCK_TILES={}",
                form.defines(target.format),
                defines::EXPANDING_WARPS,
                defines::max_block_tiles(target.hopper)
            ),
            Self::Routing(features) => format!("{format} {}", experts(features)),
            Self::GroupedProduct(form, features) => format!(
                "{format} {} -DGROUPED_TILES={} -DLOADERS={} -DSELF_ROUTED_ROWS={} -DROW_GRANULE={} \
                 -DMAX_STAGE_PANELS={} -DMAX_SLICE_ROWS={}{}",
                experts(features),
                defines::GROUPED_TILES,
                defines::GROUPED_LOADERS,
                defines::SELF_ROUTED_ROWS,
                defines::ROW_GRANULE,
                defines::MAX_STAGE_PANELS,
                defines::max_slice_rows(target.hopper),
                form.map_or(String::new(), |form| format!(" {}", form.defines(target.format)))
            ),
            Self::Recurrent { kind, key_dim, taps } => format!(
                "{format} -DLOADERS=32 -DKIND={kind:?} -DKEY_DIM={key_dim} -DTAPS={taps} -DLOG_ROWS={} -DMAX_REPLAYED={} \
                 -DPARTS={} -DPREPARED_HEADS={} -DMAX_SCAN_TILES={}",
                taps - 1 + kind.spare_log_rows() + if key_dim > 0 { defines::MAX_REPLAYED } else { MAX_UNCONFIRMED },
                defines::MAX_REPLAYED,
                defines::bf16_parts(target.format),
                defines::PREPARED_HEADS,
                defines::MAX_SCAN_TILES
            ),
            Self::Sampling => format!(
                "-DFORMAT_F32 -DMAX_TOP_LOGPROBS={MAX_TOP_LOGPROBS} -DNOISE_RANGE={NOISE_RANGE:?}f {faults} \
                 -DMAX_SEQUENCE_ROWS={MAX_SEQUENCE_ROWS} -DMAX_PARTS={} -DMAX_SHORTLIST={} -DTHREADS={}u",
                defines::MAX_PARTS,
                defines::MAX_SHORTLIST,
                defines::SAMPLER_THREADS
            ),
            Self::Selection => format!(
                "-DFORMAT_BF16 -DMAX_RANK={MAX_RANK} -DMAX_CHAINS={MAX_CHAINS} -DTILE={TILE} -DTHREADS={} {faults}",
                defines::SELECTOR_THREADS
            ),
            Self::Attention { head_dim, kv } => format!(
                "{format} -DHEAD_DIM={head_dim}u -DKV_Q8={} -DROTATING_WARPS={} -DEARLY_SEGMENT={} -DPARTITION={} \
                 -DMAX_PARTITIONED_HEAD_DIM={} -DBRIEF_TILES={}",
                u8::from(kv == KvFormat::Q8),
                defines::ROTATING_WARPS,
                defines::EARLY_SEGMENT,
                defines::PARTITION,
                defines::MAX_PARTITIONED_HEAD_DIM,
                defines::BRIEF_TILES
            ),
        };
        let Target { architecture, hopper, .. } = target;
        let (suffix, hopper) = (if hopper { "a" } else { "" }, u8::from(hopper));
        // Without `-default-device`, older versions of NVRTC take a generic lambda for a host function.
        format!(
            "-arch=sm_{architecture}{suffix} -std=c++17 -default-device -fmad=false -DHOPPER={hopper} \
             -DMAX_STAGES={MAX_STAGES} {own}"
        )
        .split(' ')
        .map(str::to_owned)
        .collect()
    }

    /// Stands for all that is given to the compiler.
    pub fn fingerprint(self, target: Target) -> blake3::Hash {
        blake3::hash(format!("{:?}\n{}", self.options(target), self.source(target.format)).as_bytes())
    }

    /// The machine code, from the cache if it is there.
    pub fn machine_code(self, target: Target) -> Result<Vec<u8>> {
        let (major, minor) = nvrtc_version()?;
        let name = format!("{:.32}-{major}.{minor}", self.fingerprint(target).to_hex());
        let Some(folder) = dirs::cache_dir() else { return self.compile(target) };
        cached(&folder.join("rekindle/kernels"), &name, || self.compile(target))
    }

    fn compile(self, target: Target) -> Result<Vec<u8>> {
        let (major, minor) = nvrtc_version()?;
        tracing::debug!("compiling {self:?} for {target:?}");
        let source = CString::new(self.source(target.format)).expect("sources are text");
        let program = result::create_program(&source, None)?;
        // SAFETY: the program lives until the end of the block, and the buffer has the size that NVRTC asks for.
        unsafe {
            let code = result::compile_program(program, &self.options(target)).and_then(|()| {
                let mut bytes = 0;
                sys::nvrtcGetCUBINSize(program, &mut bytes).result()?;
                let mut code = vec![0u8; bytes];
                sys::nvrtcGetCUBIN(program, code.as_mut_ptr().cast()).result().map(|()| code)
            });
            let log = result::get_program_log(program).unwrap_or_default();
            result::destroy_program(program)?;
            code.map_err(|_| {
                Error::Unavailable(format!(
                    "NVRTC {major}.{minor} cannot compile the kernels for sm_{}; install a current CUDA toolkit: {}",
                    target.architecture,
                    String::from_utf8_lossy(bytemuck::cast_slice(&log)).trim_end_matches(['\0', '\n'])
                ))
            })
        }
    }
}

/// A file starts with the hash of the rest, because the driver trusts the code that it is given.
fn cached(folder: &Path, name: &str, make: impl FnOnce() -> Result<Vec<u8>>) -> Result<Vec<u8>> {
    let stored = fs::read(folder.join(name)).unwrap_or_default();
    if let Some((hash, code)) = stored.split_first_chunk()
        && blake3::hash(code).as_bytes() == hash
    {
        return Ok(code.to_vec());
    }
    let code = make()?;
    let store = || -> io::Result<()> {
        fs::create_dir_all(folder)?;
        let mut file = tempfile::NamedTempFile::new_in(folder)?;
        file.write_all(&[blake3::hash(&code).as_bytes(), &code[..]].concat())?;
        file.persist(folder.join(name))?;
        Ok(())
    };
    if let Err(error) = store() {
        tracing::warn!("cannot keep the compiled kernels in {}: {error}", folder.display());
    }
    Ok(code)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn assert_everything_compiles(architecture: u32) {
        let attention = defines::HEAD_DIMS.map(|head_dim| Unit::Attention { head_dim, kv: KvFormat::Full });
        let plain = ExpertFeatures::default();
        let with_all = ExpertFeatures { ungated: true, sigmoid_scores: true, last_is_shared: true };
        let by_format = Format::ALL.into_iter().flat_map(|f| {
            attention
                .into_iter()
                .chain([Unit::Rows, Unit::Routing(plain), Unit::Routing(with_all)])
                .map(move |u| (u, f))
        });
        let quantized = [Format::Bf16, Format::F16].into_iter().enumerate().flat_map(|(first, format)| {
            Unit::quantized(format == Format::Bf16).into_iter().skip(first).step_by(2).map(move |unit| (unit, format))
        });
        // The forms differ only in how they widen, which the dense products cover.
        let grouped = [(None, with_all, Format::F16), (Some(Form::of(Quant::MXFP4, true)), plain, Format::Bf16)]
            .map(|(form, features, format)| (Unit::GroupedProduct(form, features), format));
        let others = [(Unit::Sampling, Format::F32), (Unit::Selection, Format::Bf16)];
        let q8_kv = [(64, Format::F16), (128, Format::Bf16), (256, Format::Bf16), (512, Format::F32)]
            .map(|(head_dim, format)| (Unit::Attention { head_dim, kv: KvFormat::Q8 }, format));
        assert_all_compile(architecture, by_format.chain(others).chain(quantized).chain(grouped).chain(q8_kv));
    }

    fn assert_all_compile(architecture: u32, units: impl Iterator<Item = (Unit, Format)>) {
        for (unit, format) in units {
            let code = unit.compile(Target { architecture, hopper: architecture == 90, format });
            let code = code.unwrap_or_else(|error| panic!("{unit:?} in {format}: {error}"));
            assert!(code.starts_with(b"\x7fELF"), "{unit:?} in {format} gave no machine code");
        }
    }

    #[test]
    fn every_kernel_compiles_for_ampere() {
        assert_everything_compiles(80);
    }

    #[test]
    fn every_kernel_compiles_for_hopper() {
        assert_everything_compiles(90);
    }

    #[test]
    fn recurrent_kernels_compile_for_ampere_and_hopper() {
        let widest = Unit::Recurrent { kind: Recurrence::DeltaNet, key_dim: 256, taps: 8 };
        for (architecture, first_format) in [(80, 1), (90, 0)] {
            let formats = Format::ALL.into_iter().cycle().skip(first_format);
            assert_all_compile(architecture, Unit::RECURRENT.into_iter().chain([widest]).zip(formats));
        }
    }

    #[test]
    fn code_is_compiled_again_only_if_its_file_is_damaged() {
        let folder = tempfile::tempdir().unwrap();
        let get = |code: &[u8]| cached(folder.path(), "unit", || Ok(code.to_vec())).unwrap();
        assert_eq!(get(b"first"), b"first");
        assert_eq!(get(b"second"), b"first");
        let file = folder.path().join("unit");
        fs::write(&file, fs::read(&file).unwrap().split_last().unwrap().1).unwrap();
        assert_eq!(get(b"third"), b"third");
    }
}
