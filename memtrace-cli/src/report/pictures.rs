//! `memtrace flame` and `memtrace graph`.

use anyhow::Result;
use memtrace_profile::analysis;
use memtrace_profile::render::{flame, graph};

use super::footer::Footer;
use super::leave_to_exit;
use super::output::Output;
use crate::selection::Selection;

#[derive(clap::Args)]
#[command(after_help = "\
Each bar is a function, and its width is the memory held by it and by the functions below it, which it calls.

Examples:
  memtrace flame --since 10m > out.svg
  memtrace flame --previous --at peak -o before-the-crash.svg")]
pub(crate) struct Flame {
    /// Start from the functions that allocate, and show their callers below them
    #[arg(long)]
    reverse: bool,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    footer: Footer,
    #[command(flatten)]
    selection: Selection,
}

impl Flame {
    pub(crate) fn run(self) -> Result<()> {
        self.output.spare(self.selection.origin.inputs())?;
        let (profile, notes) = self.selection.profile()?;
        self.output.refuse_terminal("a flamegraph is an SVG file, for a browser", "out.svg")?;
        let written = self.output.write(|out| flame::write(&profile, self.reverse, out));
        self.footer.describe(&profile, notes);
        leave_to_exit(profile);
        written
    }
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum GraphFormat {
    Svg,
    /// For Graphviz
    Dot,
}

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  memtrace graph --since 10m > calls.svg
  memtrace graph --format dot | dot -Tpdf > calls.pdf")]
pub(crate) struct Graph {
    /// The format of the graph [default: svg, or dot for -o FILE.dot]
    #[arg(long)]
    format: Option<GraphFormat>,
    /// Show at most this many functions
    #[arg(short = 'n', long, value_name = "N", default_value_t = 40, value_parser = clap::value_parser!(u16).range(1..=500))]
    nodes: u16,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    footer: Footer,
    #[command(flatten)]
    selection: Selection,
}

impl Graph {
    pub(crate) fn run(self) -> Result<()> {
        self.output.spare(self.selection.origin.inputs())?;
        let (profile, notes) = self.selection.profile()?;
        let is_dot = self
            .format
            .map_or(self.output.has_extension("dot"), |format| format == GraphFormat::Dot);
        if !is_dot {
            self.output.refuse_terminal("a call graph is an SVG file, for a browser", "out.svg")?;
        }
        let calls = || analysis::graph::Graph::new(&profile, self.nodes.into());
        let write = if is_dot { graph::write_dot } else { graph::write_svg };
        let written = self.output.write(|out| write(&profile, &calls(), out));
        self.footer.describe(&profile, notes);
        written
    }
}
