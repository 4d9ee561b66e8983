//! The time that a hypervisor takes from this machine. CPU samples count it, and a thread's own clock does not.

use std::fs;

use crate::{command, text};

const NANOSECONDS_PER_TICK: u64 = 10_000_000;

/// Pins a process to one CPU and runs `work`. Also returns the nanoseconds that were stolen from that
/// CPU meanwhile, which is the most that can have been stolen from the process.
pub fn with_stolen_time<T>(pid: &str, work: impl FnOnce() -> T) -> (T, u64) {
    let cpu = last_cpu(pid);
    pin(pid, cpu);
    let before = stolen_ticks(cpu);
    (work(), (stolen_ticks(cpu) - before) * NANOSECONDS_PER_TICK)
}

/// The CPU on which a process last ran: field 39 of its `stat`, in which its name is field 2.
fn last_cpu(pid: &str) -> u32 {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).unwrap();
    let (_, after_name) = stat.rsplit_once(") ").unwrap();
    after_name.split(' ').nth(39 - 3).unwrap().parse().unwrap()
}

fn pin(pid: &str, cpu: u32) {
    for thread in fs::read_dir(format!("/proc/{pid}/task")).unwrap().flatten() {
        let mut taskset = command(&["/usr/bin/taskset", "--cpu-list", "--pid", &cpu.to_string()]);
        let output = taskset.arg(thread.file_name()).output().unwrap();
        // A JVM's compiler threads come and go.
        assert!(output.status.success() || !thread.path().exists(), "{}", text(&output.stderr));
    }
}

fn stolen_ticks(cpu: u32) -> u64 {
    let stat = fs::read_to_string("/proc/stat").unwrap();
    let times = stat.lines().find_map(|line| line.strip_prefix(&format!("cpu{cpu} "))).unwrap();
    times.split(' ').nth(7).unwrap().parse().unwrap()
}
