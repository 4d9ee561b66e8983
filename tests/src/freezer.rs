//! Freezes a process with a version 2 cgroup, as `docker pause` does.

use std::fs;
use std::path::{Path, PathBuf};

use crate::wait_until;

/// A cgroup below the test's own. Make it before its process, so that it is dropped after that.
pub struct Freezer(PathBuf);

impl Freezer {
    pub fn new(name: &str) -> Self {
        // A host that also has version 1 hierarchies mounts this one beside them.
        let root = ["/sys/fs/cgroup", "/sys/fs/cgroup/unified"]
            .map(Path::new)
            .into_iter()
            .find(|root| root.join("cgroup.controllers").exists())
            .expect("cgroup v2 is not mounted");
        let membership = fs::read_to_string("/proc/self/cgroup").unwrap();
        let own = membership.lines().find_map(|line| line.strip_prefix("0::/")).unwrap();
        let path = root.join(own).join(format!("memtrace-test-{}-{name}", std::process::id()));
        fs::create_dir(&path).unwrap();
        Self(path)
    }

    /// Returns once all threads of the process are frozen.
    pub fn freeze(&self, pid: &str) {
        fs::write(self.0.join("cgroup.procs"), pid).unwrap();
        fs::write(self.0.join("cgroup.freeze"), "1").unwrap();
        wait_until("the cgroup is frozen", || {
            fs::read_to_string(self.0.join("cgroup.events")).unwrap().contains("frozen 1")
        });
    }

    pub fn thaw(&self) {
        fs::write(self.0.join("cgroup.freeze"), "0").unwrap();
    }
}

impl Drop for Freezer {
    fn drop(&mut self) {
        wait_until("the cgroup is empty", || fs::remove_dir(&self.0).is_ok());
    }
}
