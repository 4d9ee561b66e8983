//! `memtrace export`.

use std::io;

use anyhow::{Result, ensure};
use memtrace_profile::render::notes::Notes;
use memtrace_profile::render::pprof::Pprof;
use memtrace_profile::render::{folded, json};

use super::footer::Footer;
use super::output::Output;
use crate::progress::Progress;
use crate::selection::Selection;

const READING: &str = "Reading the stacks";

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Format {
    /// One line for each stack, as flamegraph tools and speedscope read
    Folded,
    /// For `go tool pprof`, Pyroscope and Parca
    Pprof,
    /// Every stack with its files and lines
    Json,
    /// The selected traces and window, with their history, for `memtrace -i` on any machine
    Recording,
}

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  memtrace export --format pprof -o heap.pb.gz && go tool pprof -top heap.pb.gz
  memtrace export --format recording --previous --since 1h -o crash.memtrace")]
pub(crate) struct Export {
    /// What to write
    #[arg(long, default_value = "folded")]
    format: Format,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    footer: Footer,
    #[command(flatten)]
    selection: Selection,
}

impl Export {
    pub(crate) fn run(self) -> Result<()> {
        self.output.spare(self.selection.origin.inputs())?;
        let (selection, source) = self.selection.open()?;
        match self.format {
            Format::Folded | Format::Json => {
                let profile = Progress::during(READING, || selection.profile(&*source))?;
                self.footer.describe(&profile, Notes::of(&profile));
                let write = if self.format == Format::Json { json::write } else { folded::write };
                self.output.write(|out| write(&profile, out))
            }
            Format::Pprof => {
                self.output.refuse_terminal("a pprof profile is binary", "out.pb.gz")?;
                let pprof = Progress::during(READING, || Pprof::of(&selection, &*source))?;
                self.footer.describe(pprof.main(), Notes::of(pprof.main()));
                self.output.write(|out| out.write_all(&pprof.compressed()))
            }
            Format::Recording => {
                self.output.refuse_terminal("a recording is binary", "out.memtrace")?;
                ensure!(
                    selection.focus.is_none() && selection.ignore.is_none(),
                    "a recording keeps every stack. Give --focus and --ignore when you read it"
                );
                let mut file = Progress::during(READING, || source.recording(&selection.query))?;
                self.output.private().write(|out| io::copy(&mut file, out).map(drop))
            }
        }
    }
}
