//! When the C allocator gives a buffer a mapping of its own.

#![allow(unsafe_code)]

/// Makes large buffers go back to the system when they are freed. Call it before any thread is started.
///
/// Left to itself, glibc raises that size to the largest buffer freed so far, up to 32 MiB, and each of its arenas then
/// keeps twice as much. A server whose many threads handle context files would creep up by hundreds of megabytes.
pub fn return_large_buffers() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    for (setting, bytes) in [(libc::M_MMAP_THRESHOLD, 1 << 20), (libc::M_TRIM_THRESHOLD, 2 << 20)] {
        // SAFETY: it takes no pointer, holds the allocator's lock, and only changes where later allocations lie.
        unsafe { libc::mallopt(setting, bytes) };
    }
}
