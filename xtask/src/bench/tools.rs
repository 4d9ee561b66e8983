//! The tracers under comparison, and how each is put to a process.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::Result;
use tempfile::TempDir;

use crate::arch::Arch;
use crate::session::Session;

pub(super) const LIBC: &str = "libc.so.6";
pub(super) const JEMALLOC: &str = "libjemalloc.so.2";

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Tool {
    Untraced,
    /// With these options, and no budget.
    Memtrace(&'static str),
    /// memtrace, with these switches in `MEMTRACE_DEBUG`.
    Switched(&'static str),
    /// The usual three probes: `malloc`, its return, and `free`.
    Bpftrace,
    Heaptrack,
    Jemalloc {
        profiles: bool,
    },
}

pub(super) struct Lab {
    pub(super) target_dir: PathBuf,
    pub(super) runs: u32,
    pub(super) scratch: TempDir,
}

/// A tracer that has attached, and what that took of its CPU time.
pub(super) struct Attached {
    pub(super) session: Session,
    setup: Duration,
    ends_by_itself: bool,
}

impl Attached {
    pub(super) fn setup(&self) -> Duration {
        self.setup
    }

    /// Its CPU time since it attached. The target must have exited.
    pub(super) fn finish(self) -> Result<Duration> {
        let total =
            if self.ends_by_itself { self.session.finish()? } else { self.session.cpu_time()? };
        Ok(total.saturating_sub(self.setup))
    }
}

impl Lab {
    pub(super) fn new(target_dir: PathBuf, runs: u32) -> Result<Self> {
        let scratch = tempfile::tempdir()?;
        // bpftrace probes every user of a file, so its target alone gets these copies.
        for library in [LIBC, JEMALLOC] {
            fs::copy(
                format!("/usr/lib/{}-linux-gnu/{library}", Arch::HOST.gnu()),
                scratch.path().join(library),
            )?;
        }
        Ok(Self { target_dir, runs, scratch })
    }

    pub(super) fn volume(&self) -> String {
        self.target_dir.join("programs/volume-glibc").to_string_lossy().into_owned()
    }

    /// A command that runs `words`, under the tool if that is one which must start it.
    pub(super) fn command(&self, tool: Tool, words: &[&str]) -> Command {
        let prefix: &[&str] =
            if tool == Tool::Heaptrack { &["heaptrack", "-o", "heaptrack"] } else { &[] };
        let words = [prefix, words].concat();
        let mut command = Command::new(words[0]);
        command.args(&words[1..]).current_dir(&self.scratch);
        command.env("PYTHONMALLOC", "malloc");
        if tool == Tool::Bpftrace {
            command.env("LD_LIBRARY_PATH", self.scratch.path());
        }
        if let Tool::Jemalloc { profiles } = tool {
            command.env("LD_PRELOAD", JEMALLOC).env("MALLOC_CONF", format!("prof:{profiles}"));
        }
        command
    }

    /// Attaches the tool, if it is one which does that, to a process whose `malloc` is in `library`.
    pub(super) fn attach(&self, tool: Tool, pid: u32, library: &str) -> Result<Option<Attached>> {
        let (command, greeting) = match tool {
            Tool::Memtrace(options) => (self.memtraced(pid, options), "tracing pid"),
            Tool::Switched(switch) => {
                let mut command = self.memtraced(pid, "--sample 512KiB");
                command.env("MEMTRACE_DEBUG", switch);
                (command, "tracing pid")
            }
            Tool::Bpftrace => (bpftrace(&self.scratch.path().join(library), pid), "attached"),
            _ => return Ok(None),
        };
        let mut session = Session::start(command)?;
        session.read_until(greeting)?;
        Ok(Some(Attached {
            setup: session.cpu_time()?,
            session,
            ends_by_itself: tool != Tool::Bpftrace,
        }))
    }

    pub(super) fn memtraced(&self, pid: u32, options: &str) -> Command {
        let mut command = Command::new(self.target_dir.join("release/memtraced"));
        command.args([
            "--pid",
            &pid.to_string(),
            "--max-overhead",
            "none",
            "--listen",
            "unix:socket",
            "--data-dir",
            "data",
        ]);
        command.args(options.split_whitespace()).current_dir(&self.scratch);
        command
    }
}

/// The amount of work that takes a minute on this machine, by the seconds that a `trial` amount takes.
pub(super) fn work_of_a_minute(trial: u32, seconds: f64) -> u32 {
    (f64::from(trial) * 60.0 / seconds) as u32
}

fn bpftrace(library: &Path, pid: u32) -> Command {
    let library = library.display();
    let script = format!(
        r#"uprobe:{library}:malloc /pid == {pid}/ {{ @size[tid] = arg0; }}
        uretprobe:{library}:malloc /@size[tid]/ {{
            @bytes[retval] = @size[tid]; @stack[retval] = ustack; delete(@size[tid]);
        }}
        uprobe:{library}:free /pid == {pid}/ {{ delete(@bytes[arg0]); delete(@stack[arg0]); }}
        interval:ms:100 /!@said/ {{ @said = 1; printf("attached\n"); }}
        END {{ clear(@bytes); clear(@stack); }}"#
    );
    let mut command = Command::new("bpftrace");
    command.args(["-B", "line", "-e", &script]);
    command
}
