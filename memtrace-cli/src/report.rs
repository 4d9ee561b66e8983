//! The commands that ask a question and write the answer.

use std::fs::File;
use std::io::{self, BufWriter, IsTerminal, Write};
use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use memtrace_profile::profile::Profile;
use memtrace_profile::render::{caption, flame, folded, json, status};

use crate::selection::{Origin, Selection, Traces};

#[derive(clap::Args)]
struct Output {
    /// Write here, not to standard output
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
}

impl Output {
    /// Call this once there is an answer, so that a failure leaves an older file alone.
    fn write(&self, render: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<()> {
        let write = |sink: &mut dyn Write| {
            let mut out = BufWriter::new(sink);
            render(&mut out).and_then(|()| out.flush())
        };
        match self.output.as_ref().filter(|path| path.as_os_str() != "-") {
            Some(path) if memtrace_profile::store::is_store(path) => {
                bail!("{} is a recording, and would be lost. Choose another -o", path.display())
            }
            Some(path) => File::create(path)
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

#[derive(clap::Args)]
pub(crate) struct Flame {
    /// Grow the graph from the innermost frames, so that callers of one function merge
    #[arg(long)]
    reverse: bool,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    selection: Selection,
}

impl Flame {
    pub(crate) fn run(self) -> Result<()> {
        let profile = self.selection.profile()?;
        if self.output.output.is_none() && io::stdout().is_terminal() {
            bail!("a flamegraph is an SVG file. Add `> out.svg`, and open that in a browser");
        }
        describe(&profile);
        self.output.write(|out| flame::write(&profile, self.reverse, out))
    }
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum ExportFormat {
    /// One line for each stack, as flamegraph tools and speedscope read
    Folded,
    /// Every stack with its files and lines
    Json,
}

#[derive(clap::Args)]
pub(crate) struct Export {
    #[arg(long, default_value = "folded")]
    format: ExportFormat,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    selection: Selection,
}

impl Export {
    pub(crate) fn run(self) -> Result<()> {
        let profile = self.selection.profile()?;
        describe(&profile);
        self.output.write(|out| match self.format {
            ExportFormat::Folded => folded::write(&profile, out),
            ExportFormat::Json => json::write(&profile, out),
        })
    }
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    Text,
    Json,
}

#[derive(clap::Args)]
pub(crate) struct Status {
    #[arg(long, default_value = "text")]
    format: Format,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    traces: Traces,
    #[command(flatten)]
    origin: Origin,
}

impl Status {
    pub(crate) fn run(self) -> Result<()> {
        let summaries = self.origin.open()?.status(&self.traces.filter())?;
        if summaries.is_empty() {
            eprintln!("no trace matches");
        }
        self.output.write(|out| match self.format {
            Format::Text => status::write(&summaries, out),
            Format::Json => writeln!(out, "{}", serde_json::json!({ "traces": summaries })),
        })
    }
}
