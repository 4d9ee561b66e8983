//! Starts a command under ptrace, and holds it and its descendants at each fork, exec and library
//! load until the probes are in place. If we die, the kernel lets them all go on.

use std::collections::HashSet;
use std::ffi::{CString, OsString};
use std::io::{PipeReader, PipeWriter, Read, Write};
use std::os::unix::ffi::OsStringExt;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use anyhow::{Context, Result, bail};
use memtrace_common::event::HOLD_SIGNAL;
use nix::errno::Errno;
use nix::sys::ptrace::{self, Options};
use nix::sys::signal::{SigHandler, Signal, signal};
use nix::unistd::{
    ForkResult, Gid, Uid, User, execvpe, fork, getgrouplist, setgid, setgroups, setuid,
};

use crate::access::sudo_user;
use crate::collect::{Hold, Remote};
use crate::process::Pid;

/// A command, and who is to run it.
pub struct Command {
    arguments: Vec<CString>,
    environment: Vec<CString>,
    identity: Option<(Uid, Gid, Vec<Gid>)>,
}

impl Command {
    /// It will run as `user`, a name or a number, or else as whoever ran sudo.
    pub fn new(arguments: &[OsString], user: Option<&str>) -> Result<Self> {
        let account = match user {
            Some(name) => {
                let found = name
                    .parse()
                    .map_or_else(|_| User::from_name(name), |id| User::from_uid(Uid::from_raw(id)));
                Some(
                    found?.with_context(|| {
                        format!("there is no user `{name}`. See `getent passwd`")
                    })?,
                )
            }
            None => sudo_user().and_then(|(user, _)| User::from_uid(user).ok()?),
        };
        let mut environment: Vec<(OsString, OsString)> = std::env::vars_os().collect();
        let mut identity = sudo_user().map(|(user, group)| (user, group, vec![group]));
        if let Some(User { name, uid, gid, dir, .. }) = account {
            identity = Some((uid, gid, getgrouplist(&CString::new(name.clone())?, gid)?));
            let own = [
                ("HOME", dir.into_os_string()),
                ("USER", name.clone().into()),
                ("LOGNAME", name.into()),
            ];
            environment.retain(|(key, _)| own.iter().all(|(name, _)| key != name));
            environment.extend(own.map(|(name, value)| (name.into(), value)));
        }
        let c_string = |text: OsString| CString::new(text.into_vec());
        let assignments =
            environment.into_iter().map(|(name, value)| [name, value].join("=".as_ref()));
        Ok(Self {
            arguments: arguments.iter().cloned().map(c_string).collect::<Result<_, _>>()?,
            environment: assignments.map(c_string).collect::<Result<_, _>>()?,
            identity,
        })
    }

    /// Forks a process that waits to become the command. Call this while there is only one thread.
    pub fn fork(&self) -> Result<Launched> {
        let (mut start_reader, start) = std::io::pipe()?;
        let (failure, mut failure_writer) = std::io::pipe()?;
        // SAFETY: there is no other thread, so the child may do as it likes.
        match unsafe { fork() }.context("cannot start a process")? {
            ForkResult::Parent { child } => {
                let program = self.arguments[0].to_string_lossy().into_owned();
                Ok(Launched { pid: Pid(child.as_raw() as u32), program, start, failure })
            }
            ForkResult::Child => {
                drop(start);
                if start_reader.read_exact(&mut [0]).is_ok() {
                    let Err(error) = self.exec();
                    let _ = failure_writer.write_all(&(error as i32).to_ne_bytes());
                }
                // SAFETY: `_exit` runs none of the parent's destructors.
                unsafe { libc::_exit(127) }
            }
        }
    }

    fn exec(&self) -> nix::Result<std::convert::Infallible> {
        // SAFETY: the default action is no handler of ours. Rust's runtime had set this to ignore.
        unsafe { signal(Signal::SIGPIPE, SigHandler::SigDfl)? };
        if let Some((user, group, groups)) = &self.identity {
            setgroups(groups)?;
            setgid(*group)?;
            setuid(*user)?;
        }
        execvpe(&self.arguments[0], &self.arguments, &self.environment)
    }
}

/// A process that will become the command once it is supervised, and exits if this is dropped.
pub struct Launched {
    pub pid: Pid,
    program: String,
    start: PipeWriter,
    failure: PipeReader,
}

impl Launched {
    /// Lets the command run. Calls `on_exit` when it has ended, and returns when the last of its
    /// descendants has.
    pub fn supervise(
        mut self,
        tracer: &Remote,
        with_children: bool,
        mut on_exit: impl FnMut(ExitStatus, bool),
    ) -> Result<()> {
        let mut options = Options::PTRACE_O_TRACEEXEC
            | Options::PTRACE_O_TRACECLONE
            | Options::PTRACE_O_TRACEEXIT;
        options.set(Options::PTRACE_O_TRACEFORK | Options::PTRACE_O_TRACEVFORK, with_children);
        ptrace::seize(self.pid.for_nix(), options)
            .context("cannot hold the command with ptrace. Is memtrace itself under a debugger?")?;
        self.start.write_all(&[0])?;

        let mut threads = HashSet::from([self.pid]);
        while let Some((thread, status)) = wait_for_any()? {
            if libc::WIFSTOPPED(status) {
                on_stop(tracer, thread, status, threads.insert(thread));
            } else if threads.remove(&thread) && thread == self.pid {
                let mut errno = [0; 4];
                if self.failure.read_exact(&mut errno).is_ok() {
                    let error = Errno::from_raw(i32::from_ne_bytes(errno));
                    bail!(
                        "cannot run `{}`: {}. Check its path and permissions",
                        self.program,
                        error.desc()
                    );
                }
                on_exit(ExitStatus::from_raw(status), !threads.is_empty());
            }
        }
        Ok(())
    }
}

/// nix cannot report real-time signals, which programs do use.
fn wait_for_any() -> Result<Option<(Pid, i32)>> {
    let mut status = 0;
    loop {
        // SAFETY: `status` is a valid place for the result.
        match Errno::result(unsafe { libc::waitpid(-1, &mut status, libc::__WALL) }) {
            Ok(thread) => return Ok(Some((Pid(thread as u32), status))),
            Err(Errno::ECHILD) => return Ok(None),
            Err(Errno::EINTR) => {}
            Err(error) => return Err(error.into()),
        }
    }
}

fn on_stop(tracer: &Remote, thread: Pid, status: i32, is_new: bool) {
    let signal = libc::WSTOPSIG(status);
    let is_from_kernel =
        || ptrace::getsiginfo(thread.for_nix()).is_ok_and(|info| info.si_code == libc::SI_KERNEL);
    let process =
        || thread.status().ok().and_then(|status| status.number::<Pid>("Tgid")).unwrap_or(thread);
    let hold = |reason| tracer.hold(process(), reason);
    let (mut request, mut deliver) = (libc::PTRACE_CONT, 0);
    match status >> 16 {
        libc::PTRACE_EVENT_EXEC => _ = hold(Hold::Executed),
        libc::PTRACE_EVENT_EXIT => _ = hold(Hold::Exiting(thread)),
        libc::PTRACE_EVENT_STOP => {
            if is_new && process() == thread {
                hold(Hold::Forked);
            }
            // Job control has stopped it, and it must stay so until it is continued.
            if signal != libc::SIGTRAP {
                request = libc::PTRACE_LISTEN;
            }
        }
        0 if signal == HOLD_SIGNAL as i32 && is_from_kernel() && hold(Hold::MappedCode) => {}
        0 => deliver = signal,
        _ => {}
    }
    // SAFETY: the request takes no addresses. It fails only if the thread has been killed meanwhile.
    unsafe { libc::ptrace(request, thread.0, 0_usize, deliver as usize) };
}
