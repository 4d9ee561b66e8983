//! `memtrace leaks`.

use anyhow::{Result, ensure};
use memtrace_profile::analysis;
use memtrace_profile::analysis::leaks::Extent;
use memtrace_profile::render::{leaks, verdict};
use memtrace_profile::units::{parse_rate, rate};

use super::footer::Footer;
use super::leave_to_exit;
use super::output::{Format, Output};
use crate::progress::Progress;
use crate::selection::Selection;

#[derive(clap::Args)]
#[command(after_help = "\
It needs at least 20 seconds of tracing. A suspect is a stack that keeps what it allocates. A finding is a part
of the memory that grows without such a stack, such as free memory that malloc keeps, or a file in /dev/shm.

Examples:
  memtrace leaks
  memtrace leaks -i soak.memtrace --fail-above 1MiB/h")]
pub(crate) struct Leaks {
    /// Exit with 1 if the memory keeps growing faster than this, such as 1MiB/h, or cannot be judged
    #[arg(long, value_name = "RATE", value_parser = parse_rate)]
    fail_above: Option<f64>,
    /// How many suspects and findings to show as text
    #[arg(short = 'n', long, value_name = "N", default_value_t = 10)]
    suspects: usize,
    /// Write text for a person, or JSON for a script
    #[arg(long, default_value = "text")]
    format: Format,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    footer: Footer,
    #[command(flatten)]
    selection: Selection,
}

impl Leaks {
    pub(crate) fn run(self) -> Result<()> {
        let (selection, source) = self.selection.open()?;
        let extent = if self.selection.has_metric() { Extent::Metric } else { Extent::Everything };
        let find = || analysis::leaks::Leaks::find(&selection, extent, &*source);
        let found = leave_to_exit(Progress::during("Judging the growth", find)?);
        let written = self.output.write(|out| match self.format {
            Format::Text => leaks::write_text(found, self.suspects, out),
            Format::Json => writeln!(out, "{}", leaks::json(found)),
        });
        self.footer.begin(&verdict::headline(found));
        self.footer.note(leaks::notes(found));
        written?;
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
