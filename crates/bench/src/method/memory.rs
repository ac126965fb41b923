//! The process's peak resident memory, which only Linux reports.

use std::fs;

#[derive(Debug, Default)]
pub struct PeakMemory {
    /// The peak before the kernel's mark was last reset.
    earlier: Option<u64>,
    /// The kernel's mark includes work that was to be left out.
    spoiled: bool,
}

impl PeakMemory {
    /// Runs `work`, which frees what it allocates, without counting its memory.
    pub fn leaving_out<T>(&mut self, work: impl FnOnce() -> T) -> T {
        self.earlier = self.bytes();
        let result = work();
        // See proc_pid_clear_refs(5): 5 resets the peak to the present size.
        self.spoiled |= fs::write("/proc/self/clear_refs", "5").is_err();
        result
    }

    /// Since the process started, loading included. `None` where the system cannot tell.
    pub fn bytes(&self) -> Option<u64> {
        let status = fs::read_to_string("/proc/self/status").ok().filter(|_| !self.spoiled)?;
        let mark = status.lines().find_map(|line| line.strip_prefix("VmHWM:"))?;
        let kibibytes: u64 = mark.trim().strip_suffix(" kB")?.parse().ok()?;
        self.earlier.max(Some(kibibytes * 1024))
    }
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use std::hint::black_box;

    use super::PeakMemory;

    #[test]
    fn the_peak_outlasts_freed_memory_and_ignores_what_is_left_out() {
        let touch = |bytes: usize| drop(black_box(vec![1_u8; bytes]));
        let mut peak = PeakMemory::default();
        touch(64 << 20);
        peak.leaving_out(|| touch(256 << 20));
        let bytes = peak.bytes().unwrap();
        assert!((64 << 20..256 << 20).contains(&bytes), "{bytes}");
    }
}
