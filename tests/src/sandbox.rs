//! A PID namespace, in which `--all` can reach no stranger, and cgroups of a test's own.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::{Running, command, wait_until};

/// Everything in it dies with it.
pub struct Sandbox {
    _holder: Running,
    init: String,
}

impl Default for Sandbox {
    fn default() -> Self {
        let unshare = ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc"];
        let holder = Running::target(
            &[&unshare[..], &["sh", "-c", "echo ready; while :; do sleep 1000; done"]].concat(),
        );
        Self { init: holder.child_pid(), _holder: holder }
    }
}

impl Sandbox {
    pub fn command(&self, words: &[&str]) -> Command {
        command(&[&["nsenter", "-t", &self.init, "-p", "-m"], words].concat())
    }

    /// Starts one of the test programs, and waits until it is ready.
    pub fn target(&self, words: &[&str]) -> Running {
        let mut target = Running::start(self.command(words));
        target.read_until("ready");
        target
    }
}

/// One with a memory controller, of whichever version the kernel has that in.
pub struct Cgroup(pub PathBuf);

impl Cgroup {
    pub fn with_limit(name: &str, bytes: u64) -> Self {
        let membership = fs::read_to_string("/proc/self/cgroup").unwrap();
        let (parent, files) = match membership.lines().find_map(|line| line.split_once(":memory:/"))
        {
            Some((_, own)) => (
                Path::new("/sys/fs/cgroup/memory").join(own),
                ["memory.limit_in_bytes", "memory.swappiness"],
            ),
            None => ("/sys/fs/cgroup".into(), ["memory.max", "memory.swap.max"]),
        };
        let cgroup = Self(parent.join(format!("memtrace-test-{}-{name}", std::process::id())));
        fs::create_dir(&cgroup.0).unwrap();
        fs::write(cgroup.0.join(files[0]), bytes.to_string()).unwrap();
        // A kernel without swap has no such file.
        let _ = fs::write(cgroup.0.join(files[1]), "0");
        cgroup
    }

    pub fn add(&self, pid: &str) {
        fs::write(self.0.join("cgroup.procs"), pid).unwrap();
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        wait_until("the cgroup is empty", || fs::remove_dir(&self.0).is_ok());
    }
}
