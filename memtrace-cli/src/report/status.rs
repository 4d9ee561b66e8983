//! `memtrace status`.

use anyhow::Result;
use memtrace_profile::render::status;

use super::output::{Format, Output};
use crate::origin::Origin;
use crate::selection::Traces;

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
