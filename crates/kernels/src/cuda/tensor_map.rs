//! Describes a matrix to Hopper's copy engine.

use std::mem;

use cudarc::driver::sys;

use super::stream::Stream;
use crate::Result;

#[repr(transparent)]
pub struct TensorMap(sys::CUtensorMap);

impl TensorMap {
    /// For a kernel that was compiled without the copy engine.
    pub fn unused() -> Self {
        // SAFETY: the map is plain words.
        Self(unsafe { mem::zeroed() })
    }

    /// The elements have 16 bits. The engine will take boxes of `box_rows` rows and `panels` times 64 columns, and
    /// reads zeros outside the matrix.
    pub fn new(
        stream: &Stream,
        address: u64,
        [rows, columns]: [usize; 2],
        [box_rows, panels]: [usize; 2],
    ) -> Result<Self> {
        let mut map = Self::unused();
        stream.card.bind()?;
        // SAFETY: the lists have the lengths that three dimensions call for.
        unsafe {
            sys::cuTensorMapEncodeTiled(
                &mut map.0,
                sys::CUtensorMapDataType::CU_TENSOR_MAP_DATA_TYPE_UINT16,
                3,
                address as *mut _,
                [64, rows as u64, columns as u64 / 64].as_ptr(),
                [2 * columns as u64, 128].as_ptr(),
                [64, box_rows as u32, panels as u32].as_ptr(),
                [1; 3].as_ptr(),
                sys::CUtensorMapInterleave::CU_TENSOR_MAP_INTERLEAVE_NONE,
                sys::CUtensorMapSwizzle::CU_TENSOR_MAP_SWIZZLE_128B,
                sys::CUtensorMapL2promotion::CU_TENSOR_MAP_L2_PROMOTION_NONE,
                sys::CUtensorMapFloatOOBfill::CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
            )
        }
        .result()?;
        Ok(map)
    }
}
