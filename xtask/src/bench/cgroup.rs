//! A cgroup that holds one service, and limits its CPU time or its memory as a container would.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result};
use nix::time::ClockId;
use nix::unistd::Pid;

/// The period over which the kernel enforces a quota. Docker and Kubernetes use the same one.
const PERIOD_MICROSECONDS: f64 = 100_000.0;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Version {
    V1,
    V2,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Controller {
    Cpu,
    Memory,
}

impl Controller {
    fn name(self) -> &'static str {
        match self {
            Self::Cpu => "cpu",
            Self::Memory => "memory",
        }
    }
}

/// The cgroup is removed when this is dropped, so its processes must have ended by then.
pub(super) struct Cgroup {
    directory: PathBuf,
    controller: Controller,
    version: Version,
    /// The parent's `cgroup.subtree_control`, if the controller has to be turned off there afterwards.
    enabled_in: Option<PathBuf>,
}

impl Cgroup {
    pub(super) fn create(controller: Controller, name: &str) -> Result<Self> {
        let (version, parent) = locate(controller, &fs::read_to_string("/proc/self/cgroup")?)
            .with_context(|| format!("/proc/self/cgroup names no {} cgroup", controller.name()))?;
        let directory = parent.join(format!("memtrace-bench-{}-{name}", std::process::id()));
        fs::create_dir(&directory)
            .with_context(|| format!("cannot create the cgroup {}", directory.display()))?;
        let mut cgroup = Self { directory, controller, version, enabled_in: None };
        if version == Version::V2 {
            if !cgroup.directory.join(format!("{}.max", controller.name())).exists() {
                let control = parent.join("cgroup.subtree_control");
                write(&control, &format!("+{}", controller.name()))
                    .context("that controller is not delegated to us")?;
                cgroup.enabled_in = Some(control);
            }
            // A cgroup that has both processes and a controller, as the parent now does, may have
            // only threaded children. See "Threads" in the kernel's cgroup-v2.rst.
            let kind = cgroup.directory.join("cgroup.type");
            if fs::read_to_string(&kind)?.contains("invalid") {
                write(&kind, "threaded")?;
            }
        }
        Ok(cgroup)
    }

    /// A process joins by writing its ID to this file.
    pub(super) fn members_file(&self) -> PathBuf {
        self.directory.join("cgroup.procs")
    }

    /// A command that joins the cgroup before it becomes `program`, so that its children are inside too.
    pub(super) fn command(&self, program: impl AsRef<Path>) -> Command {
        let mut command = Command::new("sh");
        command.args(["-c", r#"echo $$ > "$0" && exec "$@""#]);
        command.arg(self.members_file()).arg(program.as_ref());
        command
    }

    /// The CPU time of the processes that are in it now.
    pub(super) fn cpu_time(&self) -> Result<Duration> {
        let members = fs::read_to_string(self.members_file())?;
        let time_of = |pid: &str| {
            Ok(Duration::from(ClockId::pid_cpu_clock_id(Pid::from_raw(pid.parse()?))?.now()?))
        };
        members.lines().map(time_of).sum()
    }

    pub(super) fn limit_memory(&self, bytes: u64) -> Result<()> {
        let file = if self.version == Version::V1 { "memory.limit_in_bytes" } else { "memory.max" };
        write(&self.directory.join(file), &bytes.to_string())
    }

    pub(super) fn limit_cpu(&self, cores: f64) -> Result<()> {
        let quota = (cores * PERIOD_MICROSECONDS).round();
        let set = |file, value: String| write(&self.directory.join(file), &value);
        match self.version {
            Version::V1 => {
                set("cpu.cfs_period_us", PERIOD_MICROSECONDS.to_string())?;
                set("cpu.cfs_quota_us", quota.to_string())
            }
            Version::V2 => set("cpu.max", format!("{quota} {PERIOD_MICROSECONDS}")),
        }
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        if let Err(error) = fs::remove_dir(&self.directory) {
            eprintln!("cannot remove the cgroup {}: {error}", self.directory.display());
        }
        if let Some(control) = &self.enabled_in {
            let _ = write(control, &format!("-{}", self.controller.name()));
        }
    }
}

fn write(file: &Path, value: &str) -> Result<()> {
    fs::write(file, value).with_context(|| format!("cannot write `{value}` to {}", file.display()))
}

/// Finds the directory in which a process may make such a cgroup, given the text of its `/proc/PID/cgroup`.
fn locate(controller: Controller, memberships: &str) -> Option<(Version, PathBuf)> {
    let path_of = |controller: &str| {
        memberships.lines().find_map(|line| {
            let (controllers, path) = line.split_once(':')?.1.split_once(":/")?;
            controllers.split(',').any(|name| name == controller).then_some(path)
        })
    };
    let root = Path::new("/sys/fs/cgroup");
    match path_of(controller.name()) {
        Some(path) => Some((Version::V1, root.join(controller.name()).join(path))),
        // Only the root may both hold processes and divide memory among its children.
        None if controller == Controller::Memory => Some((Version::V2, root.to_owned())),
        // The line of the unified hierarchy lists no controllers.
        None => Some((Version::V2, root.join(path_of("")?))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_unified_hierarchy_is_used_unless_version_1_has_the_controller() {
        assert_eq!(
            locate(Controller::Cpu, "3:cpuset:/a\n2:cpu,cpuacct:/b\n0::/c\n"),
            Some((Version::V1, "/sys/fs/cgroup/cpu/b".into()))
        );
        assert_eq!(
            locate(Controller::Cpu, "0::/c/d\n"),
            Some((Version::V2, "/sys/fs/cgroup/c/d".into()))
        );
    }
}
