//! NVRTC and cuBLASLt, which are loaded at run time: whether they are there, and their errors.

use cudarc::cublaslt::result::CublasError;
use cudarc::nvrtc::result::NvrtcError;
use cudarc::{cublaslt, nvrtc};

use crate::{Error, Result};

/// Says how to get a library that the driver does not bring. `package` is its name on PyPI.
fn missing(library: &str, package: &str) -> Error {
    Error::Unavailable(format!(
        "the GPU back end needs {library} from CUDA 12 or 13; install the CUDA toolkit, or run `pip install {package}` \
         and add its nvidia/cu13/lib folder to LD_LIBRARY_PATH"
    ))
}

impl From<NvrtcError> for Error {
    fn from(error: NvrtcError) -> Self {
        Self::Unavailable(format!("NVRTC failed with {:?}", error.0))
    }
}

pub fn nvrtc_version() -> Result<(i32, i32)> {
    let (mut major, mut minor) = (0, 0);
    // SAFETY: loading the library runs only its own initializers, and it is called only if it is present.
    unsafe {
        if nvrtc::sys::is_culib_present() {
            nvrtc::sys::nvrtcVersion(&mut major, &mut minor).result()?;
        }
    }
    if major < 12 { Err(missing("NVRTC", "nvidia-cuda-nvrtc")) } else { Ok((major, minor)) }
}

pub fn blas_version() -> Result<usize> {
    // SAFETY: loading the library runs only its own initializers, and it is called only if it is present.
    let version = unsafe { cublaslt::sys::is_culib_present().then(|| cublaslt::sys::cublasLtGetVersion()) };
    version.filter(|&version| version >= 120_000).ok_or_else(|| missing("cuBLASLt", "nvidia-cublas"))
}

impl From<CublasError> for Error {
    fn from(error: CublasError) -> Self {
        Self::Device(format!("cuBLASLt reported {:?}", error.0))
    }
}

pub struct BlasHandle(pub cublaslt::sys::cublasLtHandle_t);

// SAFETY: cuBLASLt lets threads share a handle.
unsafe impl Send for BlasHandle {}
// SAFETY: as above.
unsafe impl Sync for BlasHandle {}

impl BlasHandle {
    /// For the card that is bound to this thread.
    pub fn new() -> Result<Self> {
        Ok(Self(cublaslt::result::create_handle()?))
    }
}
