//! A process that runs beside a task, which reads its lines and ends it.

use std::io::{BufRead, BufReader, PipeReader, Read, Write};
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result, bail};
use nix::sys::signal::{Signal, kill};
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

    pub(crate) fn send(&mut self, line: &str) -> Result<()> {
        Ok(writeln!(self.child.stdin.as_mut().context("its input is closed")?, "{line}")?)
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        let _ = kill(Pid::from_raw(self.pid() as i32), Signal::SIGTERM);
        let _ = self.child.wait();
    }
}
