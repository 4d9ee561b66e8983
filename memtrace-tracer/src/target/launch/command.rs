//! Forks a process that waits to become a command, under the right user.

use std::ffi::{CString, OsString};
use std::io::{PipeReader, PipeWriter, Read, Write};
use std::os::unix::ffi::OsStringExt;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use anyhow::{Context, Result, anyhow};
use nix::errno::Errno;
use nix::sys::signal::{SigHandler, Signal, signal};
use nix::unistd::{
    ForkResult, Gid, Uid, User, execvpe, fork, getgrouplist, setgid, setgroups, setuid,
};

use super::supervisor::wait_for_exit;
use crate::model::Pid;

/// A command, and who is to run it.
pub struct Command {
    arguments: Vec<CString>,
    environment: Vec<CString>,
    identity: Option<(Uid, Gid, Vec<Gid>)>,
}

impl Command {
    /// The command will run as `user`, a name or a number, or else as `sudo_user`.
    pub fn new(
        arguments: &[OsString],
        user: Option<&str>,
        sudo_user: Option<(Uid, Gid)>,
    ) -> Result<Self> {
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
            None => sudo_user.and_then(|(user, _)| User::from_uid(user).ok()?),
        };
        let mut environment: Vec<(OsString, OsString)> = std::env::vars_os().collect();
        let mut identity = sudo_user.map(|(user, group)| (user, group, vec![group]));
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

    fn exec(&self) -> nix::Result<!> {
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
    pid: Pid,
    program: String,
    start: PipeWriter,
    failure: PipeReader,
}

impl Launched {
    pub fn pid(&self) -> Pid {
        self.pid
    }

    /// Lets the process go on to its exec.
    pub(super) fn start(&mut self) -> std::io::Result<()> {
        self.start.write_all(&[0])
    }

    /// Runs the command without ptrace, and returns once it has called exec.
    pub fn start_unheld(&mut self) -> Result<()> {
        self.start()?;
        self.check_exec()
    }

    /// Waits for the end of a command that is not held.
    pub fn wait(self) -> ExitStatus {
        ExitStatus::from_raw(wait_for_exit(self.pid))
    }

    /// Fails if the exec did. This waits until the process has called exec or has ended.
    pub(super) fn check_exec(&mut self) -> Result<()> {
        let mut errno = [0; 4];
        let Ok(()) = self.failure.read_exact(&mut errno) else { return Ok(()) };
        let cause = Errno::from_raw(i32::from_ne_bytes(errno)).desc();
        Err(anyhow!("cannot run `{}`: {cause}. Check its path and permissions", self.program))
    }
}
