//! Compiled kernels on the card.

use std::collections::BTreeMap;
use std::ffi::CString;
use std::ptr;
use std::sync::{Arc, Mutex, PoisonError};

use cudarc::driver::sys::CUfunction_attribute as Attribute;
use cudarc::driver::{result, sys};

use super::card::Card;
use super::compile::{Target, Unit};
use crate::Result;

/// A loaded [`Unit`]. It is never unloaded, so its kernels stay valid.
#[derive(Clone, Copy)]
pub struct Module {
    card: &'static Card,
    raw: sys::CUmodule,
    pub hopper: bool,
}

// SAFETY: the driver lets any thread use a module.
unsafe impl Send for Module {}

pub struct Kernel {
    pub function: sys::CUfunction,
    /// Whether it may start before earlier kernels end, and waits for them itself.
    pub starts_early: bool,
}

// SAFETY: the driver lets any thread launch a kernel.
unsafe impl Send for Kernel {}

impl Module {
    pub fn load(card: &'static Card, unit: Unit, target: Target) -> Result<Self> {
        // Each has a lock of its own, so that it is compiled once while others are compiled too.
        type Slot = Arc<Mutex<Option<Module>>>;
        static LOADED: Mutex<BTreeMap<(usize, [u8; 32]), Slot>> = Mutex::new(BTreeMap::new());
        let key = (ptr::from_ref(card).addr(), unit.fingerprint(target).into());
        let slot = LOADED.lock().unwrap_or_else(PoisonError::into_inner).entry(key).or_default().clone();
        let mut slot = slot.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(module) = *slot {
            return Ok(module);
        }
        let code = unit.machine_code(target)?;
        card.bind()?;
        // SAFETY: the code is whole, as NVRTC made it.
        let raw = unsafe { result::module::load_data(code.as_ptr().cast()) }?;
        Ok(*slot.insert(Self { card, raw, hopper: target.hopper }))
    }

    pub fn kernel(self, name: &str) -> Result<Kernel> {
        self.card.bind()?;
        // SAFETY: the module is loaded.
        let function = unsafe { result::module::get_function(self.raw, CString::new(name).expect("a name is text")) }?;
        let kernel = Kernel { function, starts_early: self.hopper };
        // Kernels can share a multiprocessor only if they divide its L1 cache and shared memory alike.
        kernel.set(Attribute::CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, 100)?;
        Ok(kernel)
    }

    /// A kernel that may ask for all the shared memory there is.
    pub fn staged_kernel(self, name: &str) -> Result<Kernel> {
        let kernel = self.kernel(name)?;
        kernel.set(Attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, self.card.shared_bytes as i32)?;
        Ok(kernel)
    }
}

impl Kernel {
    fn set(&self, attribute: Attribute, value: i32) -> Result<()> {
        // SAFETY: the function is loaded.
        Ok(unsafe { result::function::set_function_attribute(self.function, attribute, value) }?)
    }
}
