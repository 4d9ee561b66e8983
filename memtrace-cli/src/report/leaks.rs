//! `memtrace leaks`.

use anyhow::{Result, ensure};
use memtrace_profile::analysis;
use memtrace_profile::analysis::leaks::Extent;
use memtrace_profile::render::leaks;
use memtrace_profile::text::printable;
use memtrace_profile::units::{parse_rate, rate};

use super::output::{Format, Output, describe};
use crate::selection::Selection;

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  memtrace leaks
  memtrace leaks -i soak.memtrace --fail-above 1MiB/h")]
pub(crate) struct Leaks {
    /// Exit with 1 if the suspects and findings together grow faster than this, or if there is no verdict
    #[arg(long, value_name = "RATE", value_parser = parse_rate)]
    fail_above: Option<f64>,
    /// How many suspects and findings to show as text
    #[arg(short = 'n', long, value_name = "N", default_value_t = 10)]
    suspects: usize,
    #[arg(long, default_value = "text")]
    format: Format,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    selection: Selection,
}

impl Leaks {
    pub(crate) fn run(self) -> Result<()> {
        let (selection, source) = self.selection.open()?;
        let extent = if self.selection.has_metric() { Extent::Metric } else { Extent::Everything };
        let found = analysis::leaks::Leaks::find(&selection, extent, &*source)?;
        describe(&found.profile);
        found.notices.iter().for_each(|notice| eprintln!("note: {}", printable(notice)));
        self.output.write(|out| match self.format {
            Format::Text => leaks::write_text(&found, self.suspects, out),
            Format::Json => writeln!(out, "{}", leaks::json(&found)),
        })?;
        if let Some(most) = self.fail_above {
            ensure!(
                found.has_verdict && !found.has_gaps,
                "a process has no verdict, so --fail-above cannot pass"
            );
            let total = found.bytes_per_second;
            ensure!(
                total <= most,
                "the suspects and findings grow by {}, and --fail-above is {}",
                rate(total),
                rate(most)
            );
        }
        Ok(())
    }
}
