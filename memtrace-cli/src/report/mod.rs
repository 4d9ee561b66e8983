//! The commands that ask a question and write the answer.

mod export;
mod leaks;
mod pictures;
mod status;
mod tables;

use std::fs::File;
use std::io::{self, BufWriter, IsTerminal, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use memtrace_profile::profile::Profile;
use memtrace_profile::render::caption;

pub(crate) use self::export::Export;
pub(crate) use self::leaks::Leaks;
pub(crate) use self::pictures::{Flame, Graph};
pub(crate) use self::status::Status;
pub(crate) use self::tables::{Diff, Top};

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Format {
    Text,
    Json,
}

#[derive(clap::Args)]
struct Output {
    /// Write here, not to standard output
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    #[arg(skip)]
    is_private: bool,
}

impl Output {
    fn path(&self) -> Option<&PathBuf> {
        self.output.as_ref().filter(|path| path.as_os_str() != "-")
    }

    fn create(&self, path: &Path) -> io::Result<File> {
        let mut options = File::options();
        // A recording is for its owner alone, as the history that it was cut from is.
        #[cfg(unix)]
        std::os::unix::fs::OpenOptionsExt::mode(
            &mut options,
            if self.is_private { 0o600 } else { 0o666 },
        );
        options.write(true).create(true).truncate(true).open(path)
    }

    fn has_extension(&self, extension: &str) -> bool {
        self.path().is_some_and(|path| path.extension() == Some(extension.as_ref()))
    }

    /// For what nobody could read on a terminal.
    fn refuse_terminal(&self, what: &str, file: &str) -> Result<()> {
        if self.output.is_none() && io::stdout().is_terminal() {
            bail!("{what}. Add `> {file}`");
        }
        Ok(())
    }

    /// Call this once there is an answer, so that a failure leaves an older file alone.
    fn write(&self, render: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<()> {
        let write = |sink: &mut dyn Write| {
            let mut out = BufWriter::new(sink);
            render(&mut out).and_then(|()| out.flush())
        };
        match self.path() {
            Some(path) if memtrace_profile::store::is_store(path) => {
                bail!("{} is a recording, and would be lost. Choose another -o", path.display())
            }
            Some(path) => self
                .create(path)
                .and_then(|mut file| write(&mut file))
                .with_context(|| format!("cannot write {}", path.display())),
            None => Ok(write(&mut io::stdout().lock())?),
        }
    }
}

/// Says on standard error what a report covers, and how far it can be trusted.
fn describe(profile: &Profile) {
    eprintln!("{}", caption::headline(profile));
    caption::notices(profile).iter().for_each(|notice| eprintln!("note: {notice}"));
}
