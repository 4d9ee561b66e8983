//! A process as `/proc` shows it. All that it says of itself is untrusted.

mod cgroup;
mod claim;
mod files;
mod maps;
mod resident;

use std::collections::{BTreeSet, HashMap};
use std::io::Read;
use std::os::fd::{AsFd, FromRawFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::time::Duration;
use std::{fmt, fs, io};

use anyhow::{Result, bail};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::time::ClockId;

pub use self::cgroup::Cgroup;
pub(crate) use self::cgroup::Limit;
pub(crate) use self::claim::Claim;
pub(crate) use self::files::{Root, open_regular, path_of};
pub(crate) use self::maps::Mapping;
pub use self::resident::Resident;

/// The ID of a process or a thread, in our own PID namespace.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Pid(pub u32);

impl Pid {
    pub fn own() -> Self {
        Self(std::process::id())
    }

    /// Those of all processes.
    pub fn all() -> io::Result<BTreeSet<Self>> {
        check_proc()?;
        numbered_entries("/proc")
    }

    pub(crate) fn for_nix(self) -> nix::unistd::Pid {
        nix::unistd::Pid::from_raw(self.0 as i32)
    }

    pub(crate) fn status(self) -> io::Result<Status> {
        Ok(Status(String::from_utf8_lossy(&fs::read(format!("/proc/{self}/status"))?).into_owned()))
    }
}

impl fmt::Display for Pid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl FromStr for Pid {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.trim().parse::<i32>() {
            Ok(pid @ 1..) => Ok(Self(pid as u32)),
            _ => Err(format!("`{text}` is not a process ID. Find one with `pgrep` or `ps`")),
        }
    }
}

/// The text of `/proc/PID/status`.
pub(crate) struct Status(String);

impl Status {
    pub(crate) fn text(&self, field: &str) -> Option<&str> {
        self.0.lines().find_map(|line| Some(line.strip_prefix(field)?.strip_prefix(':')?.trim()))
    }

    pub(crate) fn number<T: FromStr>(&self, field: &str) -> Option<T> {
        self.text(field)?.trim_end_matches(" kB").parse().ok()
    }

    /// The ID that the process knows itself by.
    pub(crate) fn innermost_pid(&self) -> Option<u32> {
        self.text("NStgid")?.rsplit('\t').next()?.parse().ok()
    }

    pub(crate) fn effective_user(&self) -> Option<u32> {
        self.text("Uid")?.split('\t').nth(1)?.parse().ok()
    }

    pub(crate) fn has_shadow_stack(&self) -> bool {
        self.text("x86_Thread_features").is_some_and(|features| features.contains("shstk"))
    }

    pub(crate) fn bytes(&self, field: &str) -> Option<u64> {
        self.number::<u64>(field)?.checked_mul(1024)
    }
}

#[derive(Debug)]
pub struct Process {
    pid: Pid,
    /// A thread that is alive. Once the first has exited, `/proc/PID` shows no memory.
    pub(crate) thread: Pid,
    /// Tells this process from a later one with its ID.
    pidfd: OwnedFd,
    cpu_clock: ClockId,
}

impl Process {
    /// Opens a process that a user has named, or says why that cannot be traced.
    pub fn select(pid: Pid) -> Result<Self> {
        check_proc()?;
        let Ok(status) = pid.status() else {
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
            Err(_) if status.text("State").is_some_and(|state| state.starts_with('Z')) => {
                bail!(
                    "pid {pid} has exited, and its memory is gone. Trace the next one from its start"
                )
            }
            Err(error) => bail!("pid {pid} cannot be traced: {error}. Choose a running program"),
        }
    }

    pub fn open(pid: Pid) -> io::Result<Self> {
        // SAFETY: the call takes no addresses.
        let result = unsafe { libc::syscall(libc::SYS_pidfd_open, pid.0, 0) };
        let fd = nix::errno::Errno::result(result)? as i32;
        // SAFETY: the descriptor is new.
        let pidfd = unsafe { OwnedFd::from_raw_fd(fd) };
        let mut process =
            Self { pid, thread: pid, pidfd, cpu_clock: ClockId::pid_cpu_clock_id(pid.for_nix())? };
        process.find_live_thread(None)?;
        Ok(process)
    }

    pub fn pid(&self) -> Pid {
        self.pid
    }

    pub fn parent(&self) -> Option<Pid> {
        self.pid.status().ok()?.number("PPid")
    }

    /// Prefers the first thread, and then the oldest, which is likely to stay.
    pub(crate) fn find_live_thread(&mut self, except: Option<Pid>) -> io::Result<()> {
        let has_memory = |thread: &Pid| {
            Some(*thread) != except
                && thread.status().is_ok_and(|status| status.text("VmRSS").is_some())
        };
        self.thread = match Some(self.pid).filter(has_memory) {
            Some(first) => first,
            None => (self.threads()?.into_iter().find(has_memory))
                .ok_or_else(|| io::Error::other("it has no user memory, like a kernel thread"))?,
        };
        Ok(())
    }

    pub fn has_exited(&self) -> bool {
        is_readable(&self.pidfd)
    }

    pub(crate) fn path(&self, entry: &str) -> PathBuf {
        format!("/proc/{}/{entry}", self.thread).into()
    }

    pub fn name(&self) -> io::Result<String> {
        let name = fs::read(format!("/proc/{}/comm", self.pid))?;
        Ok(String::from_utf8_lossy(name.strip_suffix(b"\n").unwrap_or(&name)).into_owned())
    }

    pub fn executable(&self) -> io::Result<PathBuf> {
        Ok(maps::without_deleted(fs::read_link(self.path("exe"))?.as_os_str()).into())
    }

    /// What kind of program this is, if it is not one for x86-64.
    pub(crate) fn foreign_architecture(&self) -> Option<&'static str> {
        let mut ident = [0; 5];
        open_regular(&self.path("exe")).ok()?.read_exact(&mut ident).ok()?;
        (ident[4] == object::elf::ELFCLASS32).then_some("a 32-bit program")
    }

    pub(crate) fn threads(&self) -> io::Result<BTreeSet<Pid>> {
        numbered_entries(&format!("/proc/{}/task", self.pid))
    }

    pub(crate) fn cpu_time(&self) -> io::Result<Duration> {
        Ok(self.cpu_clock.now()?.into())
    }

    /// Where the `brk` heap begins.
    pub(crate) fn heap_start(&self) -> Option<u64> {
        self.stat_field(47)
    }

    /// How long ago it was forked.
    pub(crate) fn age(&self) -> Option<Duration> {
        // In ticks of 10 ms since the boot.
        let born = Duration::from_millis(self.stat_field(22)?.checked_mul(10)?);
        Some(Duration::from(ClockId::CLOCK_BOOTTIME.now().ok()?).saturating_sub(born))
    }

    /// By its number in proc_pid_stat(5).
    fn stat_field(&self, number: usize) -> Option<u64> {
        let stat = fs::read(self.path("stat")).ok()?;
        // The name, which is the second field, may hold anything.
        String::from_utf8_lossy(&stat).rsplit_once(") ")?.1.split(' ').nth(number - 3)?.parse().ok()
    }
}

pub(crate) fn is_readable(fd: impl AsFd) -> bool {
    poll(&mut [PollFd::new(fd.as_fd(), PollFlags::POLLIN)], PollTimeout::ZERO) == Ok(1)
}

fn check_proc() -> io::Result<()> {
    match fs::read_link("/proc/self") {
        Ok(own) if own == Path::new(&Pid::own().to_string()) => Ok(()),
        _ => Err(io::Error::other(
            "/proc does not belong to this PID namespace. Mount one that does",
        )),
    }
}

fn numbered_entries(directory: &str) -> io::Result<BTreeSet<Pid>> {
    Ok(fs::read_dir(directory)?
        .filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok())
        .collect())
}

/// The children of each process that has any.
pub(crate) fn family_tree() -> io::Result<HashMap<Pid, Vec<Pid>>> {
    let mut children: HashMap<Pid, Vec<Pid>> = HashMap::new();
    for pid in Pid::all()? {
        if let Some(parent) = pid.status().ok().and_then(|status| status.number("PPid")) {
            children.entry(parent).or_default().push(pid);
        }
    }
    Ok(children)
}

/// Parents first, and never ourselves.
pub(crate) fn descendants(pid: Pid) -> io::Result<Vec<Pid>> {
    let (mut tree, mut found, mut next) = (family_tree()?, vec![pid], 0);
    while let Some(parent) = found.get(next) {
        found
            .extend(tree.remove(parent).into_iter().flatten().filter(|&child| child != Pid::own()));
        next += 1;
    }
    Ok(found.split_off(1))
}

#[cfg(feature = "fuzz")]
pub(crate) fn fuzz(bytes: &[u8]) {
    maps::parse(bytes);
    let status = Status(String::from_utf8_lossy(bytes).into_owned());
    let _ = (status.innermost_pid(), status.effective_user(), status.bytes("VmRSS"));
    cgroup::memory_cgroup(&status.0).and_then(|(_, path)| cgroup::container_id(path, true));
}
