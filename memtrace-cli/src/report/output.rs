//! Where a report is written, and the caption that goes to standard error beside it.

use std::fs::File;
use std::io::{self, BufWriter, IsTerminal, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use memtrace_profile::profile::Profile;
use memtrace_profile::render::caption;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub(super) enum Format {
    Text,
    Json,
}

#[derive(clap::Args)]
pub(super) struct Output {
    /// Write here, not to standard output
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    #[arg(skip)]
    is_private: bool,
}

impl Output {
    /// Makes the file readable by its owner alone, if it has to be created.
    pub(super) fn private(self) -> Self {
        Self { is_private: true, ..self }
    }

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

    pub(super) fn has_extension(&self, extension: &str) -> bool {
        self.path().is_some_and(|path| path.extension() == Some(extension.as_ref()))
    }

    /// Fails if the report would go to a terminal, where nobody could read it. The error says `what` it
    /// is, and suggests `file`.
    pub(super) fn refuse_terminal(&self, what: &str, file: &str) -> Result<()> {
        if self.output.is_none() && io::stdout().is_terminal() {
            bail!("{what}. Add `> {file}`");
        }
        Ok(())
    }

    /// Call this once there is an answer, so that a failure leaves an older file alone.
    pub(super) fn write(
        &self,
        render: impl FnOnce(&mut dyn Write) -> io::Result<()>,
    ) -> Result<()> {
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
pub(super) fn describe(profile: &Profile) {
    eprintln!("{}", caption::headline(profile));
    caption::notices(profile).iter().for_each(|notice| eprintln!("note: {notice}"));
}
