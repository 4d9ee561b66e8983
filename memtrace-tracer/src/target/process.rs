//! A process as `/proc` shows it.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, bail};
use memtrace_binary::path_of;
use memtrace_common::address::Address;
use nix::time::ClockId;
use procfs_core::FromRead;
use procfs_core::process::{Stat, StatFlags};

use super::maps::{self, without_deleted};
use super::pidfd::PidFd;
use super::root::{Root, open_regular};
use super::status::Status;
use super::thread::descriptor_of;
use super::tree::{check_proc, threads_of};
use crate::model::{Mapping, Pid};

#[derive(Debug)]
pub struct Process {
    pid: Pid,
    /// The thread through which the process is read. Once the first thread has exited, `/proc/PID`
    /// shows no memory, so another takes its place.
    thread: Pid,
    pidfd: PidFd,
    cpu_clock: ClockId,
}

impl Process {
    /// Opens a process that a user has named, or says why that cannot be traced.
    pub fn select(pid: Pid) -> Result<Self> {
        check_proc()?;
        let Ok(status) = Status::of(pid) else {
            bail!(
                "there is no process with pid {pid}. Find it with `pgrep`; for one in a container, use its pid on the host"
            );
        };
        match status.number::<Pid>("Tgid") {
            Some(process) if process != pid => {
                bail!(
                    "{pid} is a thread of process {process}, and memory belongs to the process. Use --pid {process}"
                )
            }
            _ if pid == Pid::own() => {
                bail!("pid {pid} is memtrace itself. Start a second one to trace it")
            }
            _ => {}
        }
        match Self::open(pid) {
            Ok(process) => Ok(process),
            Err(_) if status.is_zombie() => {
                bail!(
                    "pid {pid} has exited, and its memory is gone. To trace the program from its \
                     start, run it with `memtrace record -- COMMAND`"
                )
            }
            Err(error) => bail!("pid {pid} cannot be traced: {error}. Choose a running program"),
        }
    }

    pub fn open(pid: Pid) -> io::Result<Self> {
        let (pidfd, cpu_clock) = (PidFd::open(pid)?, ClockId::pid_cpu_clock_id(pid.for_nix())?);
        let mut process = Self { pid, thread: pid, pidfd, cpu_clock };
        process.choose_thread(&BTreeSet::new())?;
        Ok(process)
    }

    pub fn pid(&self) -> Pid {
        self.pid
    }

    pub(crate) fn thread(&self) -> Pid {
        self.thread
    }

    pub fn parent(&self) -> Option<Pid> {
        Status::of(self.pid).ok()?.number("PPid")
    }

    /// Chooses a live thread that is not among those `leaving`. It prefers the first thread, and then
    /// the oldest, which is likely to stay.
    pub(crate) fn choose_thread(&mut self, leaving: &BTreeSet<Pid>) -> io::Result<()> {
        let is_fit = |thread: &Pid| !leaving.contains(thread) && self.has_live_thread(*thread);
        self.thread = match Some(self.pid).filter(is_fit) {
            Some(first) => first,
            None => (self.threads()?.into_iter().find(is_fit))
                .ok_or_else(|| io::Error::other("it has no user memory, like a kernel thread"))?,
        };
        Ok(())
    }

    /// Whether a thread has memory, and has not begun to exit. `do_exit` sets `PF_EXITING` before it
    /// passes `sched_process_exit`, so the exit of a thread that is live now is still to be reported.
    pub(crate) fn has_live_thread(&self, thread: Pid) -> bool {
        self.stat(thread)
            .is_some_and(|stat| stat.vsize != 0 && stat.flags & StatFlags::PF_EXITING.bits() == 0)
    }

    pub fn has_exited(&self) -> bool {
        self.pidfd.has_exited()
    }

    /// Lets the process go on after a SIGSTOP.
    pub(crate) fn resume(&self) -> io::Result<()> {
        self.pidfd.resume()
    }

    /// Whether the process has exited or is exiting, which makes whatever is done to it fail.
    pub(crate) fn is_gone(&self) -> bool {
        let threads = || self.threads().unwrap_or_default().into_iter();
        self.has_exited() || !threads().any(|thread| self.has_live_thread(thread))
    }

    /// Whether the process has been killed or has exited, so that its memory may be going.
    pub(crate) fn is_dying(&self) -> bool {
        let is_killed = |status: Status| {
            let pending = status.text("ShdPnd").and_then(|mask| u64::from_str_radix(mask, 16).ok());
            pending.is_some_and(|mask| mask >> (libc::SIGKILL - 1) & 1 == 1)
        };
        self.status().is_ok_and(is_killed) || self.is_gone()
    }

    /// An address in the descriptor of each thread that has told the kernel one.
    pub(crate) fn thread_descriptors(&self) -> Vec<u64> {
        self.threads().unwrap_or_default().into_iter().filter_map(descriptor_of).collect()
    }

    pub(crate) fn path(&self, entry: &str) -> PathBuf {
        format!("/proc/{}/{entry}", self.thread).into()
    }

    pub(crate) fn status(&self) -> io::Result<Status> {
        Status::of(self.thread)
    }

    pub fn name(&self) -> io::Result<String> {
        let name = fs::read(format!("/proc/{}/comm", self.pid))?;
        Ok(String::from_utf8_lossy(name.trim_suffix(b"\n")).into_owned())
    }

    pub fn executable(&self) -> io::Result<PathBuf> {
        Ok(without_deleted(fs::read_link(self.path("exe"))?.as_os_str()).into())
    }

    pub(crate) fn is_32_bit(&self) -> bool {
        let mut ident = [0; 5];
        let read = open_regular(&self.path("exe")).and_then(|mut file| file.read_exact(&mut ident));
        read.is_ok() && ident[4] == object::elf::ELFCLASS32.0
    }

    pub(crate) fn threads(&self) -> io::Result<BTreeSet<Pid>> {
        threads_of(self.pid)
    }

    pub(crate) fn mappings(&self) -> io::Result<Vec<Mapping>> {
        let text = fs::read(self.path("maps"))?;
        Ok(text.split(|&byte| byte == b'\n').filter_map(maps::parse).collect())
    }

    pub(crate) fn root(&self) -> io::Result<Root> {
        Root::new(&self.path("root"))
    }

    /// The link that leads to the file behind a mapping, for as long as that is mapped.
    pub(crate) fn link_to(&self, Mapping { range, .. }: &Mapping) -> PathBuf {
        self.path(&format!("map_files/{:x}-{:x}", range.start.0, range.end.0))
    }

    /// Opens the file behind a mapping, which may have been deleted, or may no longer be mapped.
    pub(crate) fn open_mapped(&self, mapping: &Mapping, root: &Root) -> io::Result<File> {
        let Mapping { path, inode, .. } = mapping;
        let is_same = |file: &File| file.metadata().is_ok_and(|metadata| metadata.ino() == *inode);
        // Some file systems give `stat` another inode number than they give the kernel.
        let has_same_name = |file: &File| {
            let target = fs::read_link(path_of(file)).unwrap_or_default();
            Path::new(without_deleted(target.as_os_str())).file_name() == path.file_name()
        };
        let by_link = open_regular(&self.link_to(mapping)).ok();
        by_link
            .filter(|file| is_same(file) || has_same_name(file))
            .or_else(|| root.open(path).ok().filter(is_same))
            .ok_or_else(|| io::Error::other("the file cannot be opened, or has been replaced"))
    }

    pub fn cpu_time(&self) -> io::Result<Duration> {
        Ok(self.cpu_clock.now()?.into())
    }

    /// Where the `brk` heap begins.
    pub(crate) fn heap_start(&self) -> Option<Address> {
        self.stat(self.thread)?.start_brk.map(Address)
    }

    /// How long ago the process was forked.
    pub(crate) fn age(&self) -> Option<Duration> {
        let ticks = self.stat(self.pid)?.starttime;
        let born = ticks.checked_mul(1000)? / rustix::param::clock_ticks_per_second();
        let now = Duration::from(ClockId::CLOCK_BOOTTIME.now().ok()?);
        Some(now.saturating_sub(Duration::from_millis(born)))
    }

    fn stat(&self, thread: Pid) -> Option<Stat> {
        Stat::from_file(format!("/proc/{}/task/{thread}/stat", self.pid)).ok()
    }
}
