//! Completions and man pages, from the definitions that `--help` comes from.

use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::{Context, Result};

#[derive(clap::Args)]
#[command(after_help = "\
Example:
  source <(memtrace completions bash)")]
pub(crate) struct Completions {
    /// The shell to print a tab-completion script for
    shell: clap_complete::Shell,
}

impl Completions {
    pub(crate) fn run(self, mut command: clap::Command) -> Result<()> {
        // The generator would panic on a closed pipe.
        let mut script = Vec::new();
        clap_complete::generate(self.shell, &mut command, "memtrace", &mut script);
        Ok(io::stdout().write_all(&script)?)
    }
}

#[derive(clap::Args)]
#[command(after_help = "\
Example:
  sudo memtrace manual /usr/local/share/man/man1")]
pub(crate) struct Manual {
    /// The directory to write the man pages into; it is created if it does not exist
    directory: PathBuf,
}

impl Manual {
    pub(crate) fn run(self, command: clap::Command) -> Result<()> {
        std::fs::create_dir_all(&self.directory)
            .and_then(|()| clap_mangen::generate_to(command, &self.directory))
            .with_context(|| format!("cannot write to {}", self.directory.display()))
    }
}
