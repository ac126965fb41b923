//! What the machine offers: its cores and its memory.

use std::num::NonZero;

use sysinfo::{
    CGroupLimits, CpuRefreshKind, MemoryRefreshKind, ProcessRefreshKind, ProcessesToUpdate, RefreshKind, System,
};

/// The physical cores, within the process's affinity and quota. Two threads on one core share its multipliers. A Mac's
/// efficiency cores do not count.
pub fn default_threads() -> usize {
    let allowed = std::thread::available_parallelism().map_or(1, NonZero::get);
    performance_cores().or_else(System::physical_core_count).unwrap_or(allowed).clamp(1, allowed)
}

/// Every operation of a step would wait for the last task of an efficiency core.
#[cfg(target_os = "macos")]
fn performance_cores() -> Option<usize> {
    let (mut cores, mut size): (libc::c_int, _) = (0, size_of::<libc::c_int>());
    // SAFETY: the name ends with a zero, `cores` has the size that is passed, and no value is set.
    let status = unsafe {
        let name = c"hw.perflevel0.physicalcpu".as_ptr();
        libc::sysctlbyname(name, (&raw mut cores).cast(), &raw mut size, std::ptr::null_mut(), 0)
    };
    usize::try_from(cores).ok().filter(|&cores| status == 0 && cores > 0)
}

#[cfg(not(target_os = "macos"))]
fn performance_cores() -> Option<usize> {
    None
}

pub fn processor_name() -> String {
    let system = System::new_with_specifics(RefreshKind::nothing().with_cpu(CpuRefreshKind::nothing()));
    let brand = system.cpus().first().map(|cpu| cpu.brand().trim());
    brand.filter(|brand| !brand.is_empty()).unwrap_or("CPU").to_owned()
}

/// The bytes of RAM that the process can still take, within the limits of its control groups.
pub fn free_memory() -> usize {
    let memory = MemoryRefreshKind::nothing().with_ram();
    let mut system = System::new_with_specifics(RefreshKind::nothing().with_memory(memory));
    let own = sysinfo::Pid::from_u32(std::process::id());
    system.refresh_processes_specifics(ProcessesToUpdate::Some(&[own]), false, ProcessRefreshKind::nothing());
    let groups = [system.process(own).and_then(|process| process.cgroup_limits()), system.cgroup_limits()];
    groups.iter().flatten().map(free_in).fold(system.available_memory(), u64::min) as usize
}

/// A group's own figure for free memory counts cached files as used, such as the checkpoint that was just read.
fn free_in(group: &CGroupLimits) -> u64 {
    group.total_memory.saturating_sub(group.rss)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_group_that_is_full_of_cached_files_has_free_memory() {
        assert_eq!(free_in(&CGroupLimits { total_memory: 16 << 30, rss: 1 << 30, ..Default::default() }), 15 << 30);
    }
}
