//! One process from outside: what `/proc` says of it, reading its memory, borrowing a thread
//! of it, and launching it. All that a process says of itself is untrusted.

mod activity;
pub(crate) mod arch;
pub(crate) mod borrow;
mod cgroup;
mod cgroup_gauge;
mod cgroup_mounts;
mod charge;
mod claim;
mod cpu_supply;
mod epoll;
mod footprint;
mod hold;
mod launch;
mod maps;
mod memory;
mod memory_cgroup;
mod own_time;
mod page;
pub(crate) mod perf;
mod pidfd;
mod process;
pub(crate) mod ptrace;
mod regions;
mod resident;
pub(crate) mod restrictions;
mod root;
pub(crate) mod seccomp;
mod shared_files;
pub(crate) mod status;
mod thread;
mod tree;

pub use self::cgroup::Cgroup;
pub(crate) use self::cgroup::MemoryLimit;
pub(crate) use self::cgroup_gauge::CgroupGauge;
pub(crate) use self::charge::Charge;
pub(crate) use self::claim::{Claim, NotAlone};
pub(crate) use self::cpu_supply::CpuSupply;
pub(crate) use self::epoll::epoll_data;
pub use self::footprint::Footprint;
pub(crate) use self::hold::{Hold, HoldCause};
pub(crate) use self::launch::Supervisor;
pub use self::launch::{Command, Launched, OnExit};
pub(crate) use self::memory::TargetMemory;
pub(crate) use self::memory_cgroup::MemoryCgroup;
pub(crate) use self::own_time::thread_cpu_time;
pub(crate) use self::page::{huge_page_bytes, page_bytes};
pub(crate) use self::pidfd::{PidFd, is_readable};
pub use self::process::Process;
pub(crate) use self::regions::Region;
pub(crate) use self::resident::Resident;
pub use self::restrictions::ptrace_ban;
pub(crate) use self::root::{Root, open_regular};
pub use self::shared_files::unescape_mount;
pub(crate) use self::shared_files::{MemoryMounts, SharedFile};
pub(crate) use self::thread::Thread;
pub(crate) use self::tree::children_by_parent;
pub use self::tree::{all_processes, descendants};

#[cfg(feature = "fuzz")]
pub(crate) fn fuzz(bytes: &[u8]) {
    maps::parse(bytes);
    let _ = regions::parse(bytes);
    let status = status::Status::parse(bytes);
    let _ = (status.innermost_pid(), status.effective_user(), status.bytes("VmRSS"));
    cgroup::cgroup_of(&String::from_utf8_lossy(bytes), "memory")
        .and_then(|(_, path)| cgroup::container_id(path, true));
    let steps = bytes.as_chunks().0.iter().map(|&[a, b, jt, jf, k @ ..]: &[u8; 8]| {
        libc::sock_filter { code: u16::from_le_bytes([a, b]), jt, jf, k: u32::from_le_bytes(k) }
    });
    let call = seccomp::SystemCall { name: "", number: 9, arguments: [1; 6] };
    seccomp::evaluate(&steps.collect::<Vec<_>>(), &call);
}
