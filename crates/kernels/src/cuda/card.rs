//! Finding a GPU and the libraries that drive it.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use cudarc::driver::sys::{CUdevice_attribute as Attribute, CUresult};
use cudarc::driver::{self, CudaContext, DriverError};

use super::libraries::{BlasHandle, blas_version, nvrtc_version};
use crate::{Error, Result};

/// Whether an NVIDIA driver is installed and sees a GPU.
pub fn has_gpu() -> bool {
    gpu_count().is_ok()
}

fn gpu_count() -> Result<usize> {
    let unavailable = |cause: &str| Error::Unavailable(format!("{cause}; use --device cpu to run without a GPU"));
    // SAFETY: loading NVIDIA's library runs nothing but its own initializers.
    if !unsafe { driver::sys::is_culib_present() } {
        return Err(unavailable("no NVIDIA GPU was found: the driver's library libcuda is not installed"));
    }
    match CudaContext::device_count() {
        Ok(0) => Err(unavailable("the NVIDIA driver sees no GPU")),
        Ok(count) => Ok(count as usize),
        Err(error) => Err(unavailable(&format!("the NVIDIA driver sees no GPU ({})", explain(error)))),
    }
}

pub fn explain(error: DriverError) -> String {
    error.error_string().map_or_else(|_| format!("{:?}", error.0), |text| text.to_string_lossy().into_owned())
}

impl From<DriverError> for Error {
    fn from(error: DriverError) -> Self {
        match error.0 {
            // The driver's own needs, such as a context, show this way.
            CUresult::CUDA_ERROR_OUT_OF_MEMORY => Self::Unavailable(
                "the GPU has too little free memory; stop other programs that use it, or use --device cpu".to_owned(),
            ),
            _ => Self::Device(explain(error)),
        }
    }
}

/// One GPU. It stays open until the process ends, since closing cuBLASLt waits for the whole device, and that would
/// break a graph that another back end is recording.
pub struct Card {
    context: Arc<CudaContext>,
    pub blas: BlasHandle,
    pub name: String,
    /// The compute capability times ten.
    pub architecture: u32,
    pub processors: usize,
    /// The most shared memory that a block may ask for at launch.
    pub shared_bytes: usize,
    /// The versions of NVRTC and cuBLASLt.
    pub libraries: String,
}

impl Card {
    pub fn get(ordinal: usize) -> Result<&'static Self> {
        static OPEN: Mutex<BTreeMap<usize, &Card>> = Mutex::new(BTreeMap::new());
        let mut open = OPEN.lock().expect("opening a card does not panic");
        if let Some(card) = open.get(&ordinal) {
            return Ok(card);
        }
        let card = Box::leak(Box::new(Self::open(ordinal)?));
        Ok(open.entry(ordinal).or_insert(card))
    }

    fn open(ordinal: usize) -> Result<Self> {
        let last = gpu_count()? - 1;
        if ordinal > last {
            return Err(Error::Unavailable(format!("there is no GPU cuda:{ordinal}; the last one is cuda:{last}")));
        }
        let (nvrtc, blas) = (nvrtc_version()?, blas_version()?);
        let (driver, needed) = (driver_major_version()?, nvrtc.0.max(blas as i32 / 10_000));
        if driver < needed {
            return Err(Error::Unavailable(format!(
                "the NVIDIA driver supports CUDA {driver}, but NVRTC or cuBLASLt is from CUDA {needed}; update the \
                 driver, or install the libraries of CUDA {driver}"
            )));
        }

        let context = CudaContext::new(ordinal)?;
        let (name, (major, minor)) = (context.name()?, context.compute_capability()?);
        if major < 8 {
            return Err(Error::Unavailable(format!(
                "{name} has compute capability {major}.{minor}, and 8.0 (Ampere) is the least; use --device cpu"
            )));
        }
        let attribute = |attribute| context.attribute(attribute).map(|value| value as usize);
        Ok(Self {
            blas: BlasHandle::new()?,
            name,
            architecture: (10 * major + minor) as u32,
            processors: attribute(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?,
            // The kernels' barriers take a little.
            shared_bytes: attribute(Attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)? - 1024,
            libraries: format!("NVRTC {}.{}, cuBLASLt {blas}", nvrtc.0, nvrtc.1),
            context,
        })
    }

    /// Makes this the card that the thread's next calls to the driver refer to.
    pub fn bind(&self) -> Result<()> {
        Ok(self.context.bind_to_thread()?)
    }

    pub fn free_memory(&self) -> Result<usize> {
        self.bind()?;
        Ok(driver::result::mem_get_info()?.0)
    }
}

fn driver_major_version() -> Result<i32> {
    let mut version = 0;
    // SAFETY: the pointer is to a live integer.
    unsafe { driver::sys::cuDriverGetVersion(&mut version) }.result()?;
    Ok(version / 1000)
}
