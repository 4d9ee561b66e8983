//! Running other programs, and where their output goes.

use std::env;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

pub(crate) fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("xtask lies inside the workspace")
}

pub(crate) fn target_dir() -> PathBuf {
    root().join(env::var_os("CARGO_TARGET_DIR").unwrap_or("target".into()))
}

pub(crate) fn cargo() -> Command {
    let mut command = Command::new(env::var_os("CARGO").unwrap_or("cargo".into()));
    command.current_dir(root());
    // `cargo run` sets these for xtask, and build scripts that watch them would run again.
    for (name, _) in env::vars() {
        if name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_") {
            command.env_remove(name);
        }
    }
    command
}

pub(crate) fn is_root() -> bool {
    nix::unistd::geteuid().is_root()
}

/// A command that runs as root, through sudo if need be, with these variables set.
pub(crate) fn as_root(variables: &[(&str, &OsStr)], program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(if is_root() { "env" } else { "sudo" });
    if !is_root() {
        command.arg("env");
    }
    for (name, value) in variables {
        command.arg([OsStr::new(name), value].join(OsStr::new("=")));
    }
    command.arg(program);
    command
}

/// Quotes a word for a shell script, so that it stays one word whatever it holds.
pub(crate) fn quoted(word: impl AsRef<OsStr>) -> String {
    format!("'{}'", word.as_ref().to_string_lossy().replace('\'', r"'\''"))
}

pub(crate) trait Run {
    /// Runs to a successful end.
    fn run(&mut self) -> Result<()>;
    /// Runs to a successful end, and returns what was printed.
    fn read(&mut self) -> Result<String>;
}

impl Run for Command {
    fn run(&mut self) -> Result<()> {
        let status = self.status().with_context(|| format!("cannot run `{}`", describe(self)))?;
        ensure!(status.success(), "`{}` failed: {status}", describe(self));
        Ok(())
    }

    fn read(&mut self) -> Result<String> {
        let output = self
            .stderr(Stdio::inherit())
            .output()
            .with_context(|| format!("cannot run `{}`", describe(self)))?;
        ensure!(output.status.success(), "`{}` failed: {}", describe(self), output.status);
        Ok(String::from_utf8_lossy_owned(output.stdout))
    }
}

fn describe(command: &Command) -> String {
    let words = std::iter::once(command.get_program()).chain(command.get_args());
    words.map(OsStr::to_string_lossy).collect::<Vec<_>>().join(" ")
}
