//! `memtrace status`.

use anyhow::Result;
use memtrace_profile::render::status;

use super::output::{Format, Output};
use crate::origin::Origin;
use crate::progress::Progress;
use crate::selection::Traces;

#[derive(clap::Args)]
pub(crate) struct Status {
    /// Write text for a person, or JSON for a script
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
        self.output.spare(self.origin.inputs())?;
        let summaries = Progress::during("Reading the traces", || {
            anyhow::Ok(self.origin.open()?.status(&self.traces.filter())?)
        })?;
        if summaries.is_empty() {
            eprintln!("no traced process matches. To trace one, run `sudo memtraced --pid PID`");
        }
        self.output.write(|out| match self.format {
            Format::Text => status::write(&summaries, out),
            Format::Json => writeln!(out, "{}", serde_json::json!({ "traces": summaries })),
        })
    }
}
