//! A PID namespace, in which `--all` can reach no stranger, and cgroups of a test's own.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::{Running, Tree, command, memtrace, wait_until};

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

/// A cgroup with one controller, of whichever version the kernel has that in.
pub struct Cgroup(pub PathBuf);

impl Cgroup {
    pub fn with_limit(name: &str, bytes: u64) -> Self {
        let (cgroup, is_legacy) = Self::new("memory", name);
        let files = match is_legacy {
            true => ["memory.limit_in_bytes", "memory.swappiness"],
            false => ["memory.max", "memory.swap.max"],
        };
        fs::write(cgroup.0.join(files[0]), bytes.to_string()).unwrap();
        // A kernel without swap has no such file.
        let _ = fs::write(cgroup.0.join(files[1]), "0");
        cgroup
    }

    /// The kernel's period is 100 ms unless it is told otherwise.
    pub fn with_quota(name: &str, cores: f64) -> Self {
        let (cgroup, is_legacy) = Self::new("cpu", name);
        let file = if is_legacy { "cpu.cfs_quota_us" } else { "cpu.max" };
        fs::write(cgroup.0.join(file), format!("{:.0}", cores * 100_000.0)).unwrap();
        cgroup
    }

    /// Returns the new cgroup, and whether it is of version 1.
    fn new(controller: &str, name: &str) -> (Self, bool) {
        let (directory, is_legacy) = Self::place(controller, name);
        fs::create_dir(&directory).unwrap();
        (Self(directory), is_legacy)
    }

    /// The directory for a cgroup of this test's own, and whether that is in a hierarchy of version 1.
    pub fn place(controller: &str, name: &str) -> (PathBuf, bool) {
        let membership = fs::read_to_string("/proc/self/cgroup").unwrap();
        let own = membership.lines().find_map(|line| {
            let (controllers, path) = line.split_once(':')?.1.split_once(":/")?;
            controllers.split(',').any(|name| name == controller).then_some(path)
        });
        let root = Path::new("/sys/fs/cgroup");
        let parent = own.map_or(root.into(), |own| root.join(controller).join(own));
        (parent.join(format!("memtrace-test-{}-{name}", std::process::id())), own.is_some())
    }

    /// A cgroup below this one, with no limit of its own.
    pub fn child(&self) -> Self {
        fs::create_dir(self.0.join("child")).unwrap();
        Self(self.0.join("child"))
    }

    /// The words of a command that joins the cgroup before it runs, so that all its memory is charged there.
    pub fn joining<'a>(&'a self, words: &[&'a str]) -> Vec<&'a str> {
        let join = r#"echo $$ > "$0/cgroup.procs" && exec "$@""#;
        [&["sh", "-c", join, self.0.to_str().unwrap()], words].concat()
    }

    /// All that the kernel charges to it.
    pub fn charge(&self) -> u64 {
        let read = |name| fs::read_to_string(self.0.join(name));
        read("memory.current")
            .or_else(|_| read("memory.usage_in_bytes"))
            .unwrap()
            .trim()
            .parse()
            .unwrap()
    }

    pub fn explain(&self) -> Tree {
        Tree::from(&mut memtrace(&["explain", "--cgroup", self.0.to_str().unwrap()]))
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
