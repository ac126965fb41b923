//! Describes a matrix to Hopper's copy engine, which takes *boxes* out of it and reads zeros outside it.

use std::mem;

use cudarc::driver::sys::{self, CUtensorMapDataType as Type, CUtensorMapSwizzle as Swizzle};

use super::stream::Stream;
use crate::Result;

#[repr(transparent)]
pub struct TensorMap(sys::CUtensorMap);

/// Three dimensions, the innermost first.
struct Geometry {
    element: Type,
    sizes: [usize; 3],
    /// Of the outer two, in bytes.
    strides: [usize; 2],
    box_sizes: [usize; 3],
    swizzle: Swizzle,
}

impl TensorMap {
    /// For a kernel that was compiled without the copy engine.
    pub fn unused() -> Self {
        // SAFETY: the map is plain words.
        Self(unsafe { mem::zeroed() })
    }

    /// The elements have 16 bits. A box has `box_rows` rows and `panels` times 64 columns.
    pub fn new(
        stream: &Stream,
        address: u64,
        [rows, columns]: [usize; 2],
        [box_rows, panels]: [usize; 2],
    ) -> Result<Self> {
        let geometry = Geometry {
            element: Type::CU_TENSOR_MAP_DATA_TYPE_UINT16,
            sizes: [64, rows, columns / 64],
            strides: [2 * columns, 128],
            box_sizes: [64, box_rows, panels],
            swizzle: Swizzle::CU_TENSOR_MAP_SWIZZLE_128B,
        };
        Self::encode(stream, address, geometry)
    }

    /// For quantized weights: `tiles` runs of `panels` each. A box has `box_panels` of each of `box_tiles`.
    pub fn of_tiles(
        stream: &Stream,
        address: u64,
        [panel_bytes, panels, tiles]: [usize; 3],
        [box_panels, box_tiles]: [usize; 2],
    ) -> Result<Self> {
        // A box is at most 256 elements wide.
        let geometry = Geometry {
            element: Type::CU_TENSOR_MAP_DATA_TYPE_UINT64,
            sizes: [panel_bytes / 8, panels, tiles],
            strides: [panel_bytes, panels * panel_bytes],
            box_sizes: [panel_bytes / 8, box_panels, box_tiles],
            swizzle: Swizzle::CU_TENSOR_MAP_SWIZZLE_NONE,
        };
        Self::encode(stream, address, geometry)
    }

    fn encode(stream: &Stream, address: u64, geometry: Geometry) -> Result<Self> {
        let Geometry { element, sizes, strides, box_sizes, swizzle } = geometry;
        let mut map = Self::unused();
        stream.card.bind()?;
        // SAFETY: the lists have the lengths that three dimensions call for.
        unsafe {
            sys::cuTensorMapEncodeTiled(
                &mut map.0,
                element,
                3,
                address as *mut _,
                sizes.map(|size| size as u64).as_ptr(),
                strides.map(|stride| stride as u64).as_ptr(),
                box_sizes.map(|size| size as u32).as_ptr(),
                [1; 3].as_ptr(),
                sys::CUtensorMapInterleave::CU_TENSOR_MAP_INTERLEAVE_NONE,
                swizzle,
                sys::CUtensorMapL2promotion::CU_TENSOR_MAP_L2_PROMOTION_NONE,
                sys::CUtensorMapFloatOOBfill::CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
            )
        }
        .result()?;
        Ok(map)
    }
}
