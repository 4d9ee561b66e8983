//! Where a report is written.

use std::fs::File;
use std::io::{self, BufWriter, IsTerminal, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use crate::progress::Progress;

const WRITING: &str = "Writing the report";

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub(super) enum Format {
    Text,
    Json,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub(super) enum PictureFormat {
    Text,
    Json,
    Svg,
}

#[derive(clap::Args)]
pub(super) struct Output {
    /// Write the report to this file, and not to standard output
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

    /// The format that was `chosen`, or else the one that the file's name asks for. A picture is not for a terminal.
    pub(super) fn picture_format(&self, chosen: Option<PictureFormat>) -> Result<PictureFormat> {
        let usual =
            if self.has_extension("svg") { PictureFormat::Svg } else { PictureFormat::Text };
        let format = chosen.unwrap_or(usual);
        if format == PictureFormat::Svg {
            self.refuse_terminal("the picture is an SVG file, for a browser", "out.svg")?;
        }
        Ok(format)
    }

    /// Fails if the report would replace a dump that is one of these `inputs`, or that lies in one.
    pub(super) fn spare(&self, inputs: &[PathBuf]) -> Result<()> {
        let Some(output) = self.path().and_then(|path| path.canonicalize().ok()) else {
            return Ok(());
        };
        let places = || output.ancestors().take(2);
        let is_read = |input: &PathBuf| {
            places().any(|it| same_file::is_same_file(it, input).unwrap_or(false))
        };
        ensure!(
            !inputs.iter().any(is_read) || !memtrace_dumps::is_dump(&output),
            "{} is a dump that this report reads, and would be lost. Choose another -o",
            output.display()
        );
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
                .and_then(|mut file| Progress::during(WRITING, || write(&mut file)))
                .with_context(|| format!("cannot write {}", path.display())),
            None => Ok(write(&mut Stdout(Some(Progress::start(WRITING))))?),
        }
    }
}

/// Standard output, which may lead to the terminal, also through a pager. So progress ends at its first byte.
struct Stdout(Option<Progress>);

impl Write for Stdout {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.take();
        io::stdout().write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        io::stdout().flush()
    }
}
