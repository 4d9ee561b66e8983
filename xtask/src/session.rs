//! A process that runs beside a task, which reads its lines and ends it.

use std::io::{BufRead, BufReader, PipeReader, Read, Write};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::signal::{Signal, kill};
use nix::sys::time::TimeValLike;
use nix::time::clock_getcpuclockid;
use nix::unistd::Pid;

pub(crate) struct Session {
    child: Child,
    output: BufReader<PipeReader>,
}

impl Session {
    pub(crate) fn start(mut command: Command) -> Result<Self> {
        let (reader, writer) = std::io::pipe()?;
        command.stdin(Stdio::piped()).stdout(writer.try_clone()?).stderr(writer);
        let child = command.spawn().with_context(|| format!("cannot run {command:?}"))?;
        Ok(Self { child, output: BufReader::new(reader) })
    }

    pub(crate) fn pid(&self) -> u32 {
        self.child.id()
    }

    /// Returns the next line that holds `phrase`.
    pub(crate) fn read_until(&mut self, phrase: &str) -> Result<String> {
        let mut before = String::new();
        for line in self.output.by_ref().lines() {
            match line? {
                line if line.contains(phrase) => return Ok(line),
                line => before += &(line + "\n"),
            }
        }
        bail!("a process ended without saying `{phrase}`:\n{before}")
    }

    /// Returns once it and all of its descendants have closed their output.
    pub(crate) fn read_to_end(&mut self) -> Result<()> {
        Ok(std::io::copy(&mut self.output, &mut std::io::sink()).map(drop)?)
    }

    pub(crate) fn close_input(&mut self) {
        self.child.stdin = None;
    }

    /// Ends its input, waits for it to exit, and returns the CPU time of it and its children.
    pub(crate) fn finish(mut self) -> Result<Duration> {
        self.close_input();
        self.read_to_end()?;
        let reaped = || {
            let usage = getrusage(UsageWho::RUSAGE_CHILDREN)?;
            nix::Result::Ok(Duration::from_micros(
                (usage.user_time() + usage.system_time()).num_microseconds() as u64,
            ))
        };
        let before = reaped()?;
        let status = self.child.wait()?;
        ensure!(status.success(), "a process failed: {status}");
        Ok(reaped()? - before)
    }

    pub(crate) fn cpu_time(&self) -> Result<Duration> {
        cpu_time(self.pid())
    }

    pub(crate) fn send(&mut self, line: &str) -> Result<()> {
        Ok(writeln!(self.child.stdin.as_mut().context("its input is closed")?, "{line}")?)
    }
}

pub(crate) fn cpu_time(pid: u32) -> Result<Duration> {
    Ok(clock_getcpuclockid(Pid::from_raw(pid as i32))?.now()?.into())
}

impl Drop for Session {
    fn drop(&mut self) {
        // Once it has been waited for, its ID may be another's.
        if let Ok(None) = self.child.try_wait() {
            let _ = kill(Pid::from_raw(self.pid() as i32), Signal::SIGTERM);
            let _ = self.child.wait();
        }
    }
}
