//! `memtrace flame` and `memtrace graph`.

use anyhow::Result;
use memtrace_profile::analysis;
use memtrace_profile::render::{flame, graph};

use super::output::{Output, describe};
use crate::selection::Selection;

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  memtrace flame --since 10m > out.svg
  memtrace flame --previous --at peak -o before-the-crash.svg")]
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
        self.output.refuse_terminal("a flamegraph is an SVG file, for a browser", "out.svg")?;
        describe(&profile);
        self.output.write(|out| flame::write(&profile, self.reverse, out))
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
    /// [default: svg, or dot for -o FILE.dot]
    #[arg(long)]
    format: Option<GraphFormat>,
    /// The most functions to show
    #[arg(short = 'n', long, value_name = "N", default_value_t = 40, value_parser = clap::value_parser!(u16).range(1..=500))]
    nodes: u16,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    selection: Selection,
}

impl Graph {
    pub(crate) fn run(self) -> Result<()> {
        let profile = self.selection.profile()?;
        let is_dot = self
            .format
            .map_or(self.output.has_extension("dot"), |format| format == GraphFormat::Dot);
        if !is_dot {
            self.output.refuse_terminal("a call graph is an SVG file, for a browser", "out.svg")?;
        }
        describe(&profile);
        let calls = analysis::graph::Graph::new(&profile, self.nodes.into());
        let write = if is_dot { graph::write_dot } else { graph::write_svg };
        self.output.write(|out| write(&profile, &calls, out))
    }
}
