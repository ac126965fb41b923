//! Products on cuBLASLt, without split-K.

use std::ffi::c_void;
use std::ptr;

use cudarc::cublaslt::result::{self, CublasError};
use cudarc::cublaslt::sys::{
    self, cublasComputeType_t as Compute, cublasLtMatmulDescAttributes_t as Setting,
    cublasLtMatmulPreferenceAttributes_t as Preference, cudaDataType as Type,
};

use super::memory::Memory;
use super::operands::{Operands, Part, Size};
use super::stream::Stream;
use crate::{Format, Result};

/// Too little for partial sums, and enough for the counters that some kernels keep.
pub const WORKSPACE_BYTES: usize = 1024;
const CANDIDATES: usize = 8;

/// One of the library's kernels, with its settings.
pub type Algorithm = sys::cublasLtMatmulAlgo_t;

/// A descriptor, and the function that destroys it.
struct Owned<T>(*mut T, unsafe fn(*mut T) -> Result<(), CublasError>);

// SAFETY: a descriptor is plain host memory with one owner.
unsafe impl<T> Send for Owned<T> {}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        // SAFETY: it is destroyed once, by its own function.
        let _ = unsafe { self.1(self.0) };
    }
}

/// A product as the library describes it. It counts in columns, so it computes `outᵀ = W xᵀ`.
pub struct Problem {
    part: Part,
    format: Format,
    operation: Owned<sys::cublasLtMatmulDescOpaque_t>,
    weights: Owned<sys::cublasLtMatrixLayoutOpaque_t>,
    x: Owned<sys::cublasLtMatrixLayoutOpaque_t>,
    out: Owned<sys::cublasLtMatrixLayoutOpaque_t>,
}

fn untyped<T>(value: &T) -> *const c_void {
    ptr::from_ref(value).cast()
}

impl Problem {
    pub fn new(part: Part, format: Format) -> Result<Self> {
        let size = part.size;
        const TRANSPOSED: u32 = 1;
        let element = match format {
            Format::F32 => Type::CUDA_R_32F,
            Format::F16 => Type::CUDA_R_16F,
            Format::Bf16 => Type::CUDA_R_16BF,
        };
        let layout = |element, rows: usize, columns: usize, stride: usize| {
            let raw = result::create_matrix_layout(element, rows as u64, columns as u64, stride as i64);
            raw.map(|raw| Owned(raw, result::destroy_matrix_layout))
        };
        let operation = result::create_matmul_desc(Compute::CUBLAS_COMPUTE_32F, Type::CUDA_R_32F)?;
        let operation = Owned(operation, result::destroy_matmul_desc);
        let transpose = Setting::CUBLASLT_MATMUL_DESC_TRANSA;
        // SAFETY: the attribute has 4 bytes.
        unsafe { result::set_matmul_desc_attribute(operation.0, transpose, untyped(&TRANSPOSED), 4) }?;
        Ok(Self {
            part,
            format,
            operation,
            weights: layout(element, part.width(), size.outputs, size.inner)?,
            x: layout(element, part.width(), size.rows, size.inner)?,
            out: layout(Type::CUDA_R_32F, size.outputs, size.rows, size.outputs)?,
        })
    }

    /// The algorithms that need no partial sums, fastest first by the library's estimate.
    pub fn candidates(&self, stream: &Stream) -> Result<Vec<Algorithm>> {
        stream.card.bind()?;
        let preference = Owned(result::create_matmul_pref()?, result::destroy_matmul_pref);
        let (mut found, mut count) = (Vec::with_capacity(CANDIDATES), 0);
        // SAFETY: the attributes have the stated sizes, and the library writes `count` results, at most `CANDIDATES`.
        unsafe {
            let set =
                |attribute, value, bytes| result::set_matmul_pref_attribute(preference.0, attribute, value, bytes);
            set(Preference::CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, untyped(&(WORKSPACE_BYTES as u64)), 8)?;
            set(Preference::CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, untyped(&0u32), 4)?;
            let status = sys::cublasLtMatmulAlgoGetHeuristic(
                stream.card.blas.0,
                self.operation.0,
                self.weights.0,
                self.x.0,
                self.out.0,
                self.out.0,
                preference.0,
                CANDIDATES as i32,
                found.as_mut_ptr(),
                &mut count,
            );
            if status != sys::cublasStatus_t::CUBLAS_STATUS_NOT_SUPPORTED {
                status.result()?;
                found.set_len(count as usize);
            }
        }
        Ok(found.iter().filter(|found| found.state.result().is_ok()).map(|found| found.algo).collect())
    }

    pub fn run(
        &self,
        stream: &Stream,
        algorithm: &Algorithm,
        workspace: &Memory,
        on: Operands,
        add: bool,
    ) -> Result<()> {
        let Size { rows, inner, outputs } = self.part.size;
        let pointer = |place, bytes| stream.address(place, bytes) as *mut c_void;
        let skipped = self.part.columns[0] * self.format.size();
        let out = pointer(on.out, 4 * rows * outputs);
        // SAFETY: `address` checks that each buffer holds what its layout describes.
        unsafe {
            result::matmul(
                stream.card.blas.0,
                self.operation.0,
                untyped(&1f32),
                untyped(&f32::from(add)),
                pointer(on.weights.start(), self.format.size() * outputs * inner).wrapping_byte_add(skipped),
                self.weights.0,
                pointer(on.x, self.format.size() * rows * inner).wrapping_byte_add(skipped),
                self.x.0,
                out,
                self.out.0,
                out,
                self.out.0,
                algorithm,
                pointer(workspace.start(), WORKSPACE_BYTES),
                WORKSPACE_BYTES,
                stream.raw()?.cast(),
            )
        }?;
        Ok(())
    }
}
