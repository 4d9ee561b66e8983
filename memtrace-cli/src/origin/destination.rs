//! Keeps a report from being written over a dump that it was made from.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use clap::CommandFactory;

/// Fails if the command's `--output` is one of these dumps, or a dump in one of these directories.
pub(super) fn check_spares(inputs: &[PathBuf]) -> Result<()> {
    let Some(output) = output() else { return Ok(()) };
    let directory = output.parent();
    let is_read = |input: &PathBuf| {
        is_same(&output, input) || directory.is_some_and(|directory| is_same(directory, input))
    };
    ensure!(
        !inputs.iter().any(is_read) || !memtrace_dumps::is_dump(&output),
        "{} is a dump that this report reads, and would be lost. Choose another -o",
        output.display()
    );
    Ok(())
}

/// The file that `--output` names, if that exists. Each report has the option as its own field, which
/// an origin cannot see, so the command line is parsed again.
fn output() -> Option<PathBuf> {
    let matches = crate::Command::command().try_get_matches().ok()?;
    matches.subcommand()?.1.try_get_one::<PathBuf>("output").ok()??.canonicalize().ok()
}

fn is_same(one: &Path, other: &Path) -> bool {
    let identity = |path: &Path| path.metadata().ok().map(|it| (it.dev(), it.ino()));
    identity(one).is_some_and(|one| Some(one) == identity(other))
}
