//! The time that a hypervisor takes from this machine. CPU samples count it, and a thread's own clock does not.

const NANOSECONDS_PER_TICK: u64 = 10_000_000;

/// Runs `work`, and adds the nanoseconds that were stolen meanwhile, from all CPUs together.
pub fn with_stolen_time<T>(work: impl FnOnce() -> T) -> (T, u64) {
    let before = stolen_ticks();
    (work(), (stolen_ticks() - before) * NANOSECONDS_PER_TICK)
}

fn stolen_ticks() -> u64 {
    let stat = std::fs::read_to_string("/proc/stat").unwrap();
    stat.split_whitespace().nth(8).unwrap().parse().unwrap()
}
