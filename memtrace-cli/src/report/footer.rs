//! What follows a report, on standard error: what it covers, and the notes on how far it can be trusted.

use std::io::{self, IsTerminal};

use memtrace_profile::profile::Profile;
use memtrace_profile::render::caption;
use memtrace_profile::render::notes::{Notes, Sorted};

#[derive(clap::Args)]
pub(super) struct Footer {
    /// Show every note in full. By default, those that need no action are gathered into one line
    #[arg(long)]
    notes: bool,
}

impl Footer {
    pub(super) fn describe(&self, profile: &Profile, notes: Notes) {
        self.begin(&caption::headline(profile));
        self.note(notes);
    }

    /// A script finds the headline on the first line, and a person finds it set off from the report.
    pub(super) fn begin(&self, headline: &str) {
        let is_below_report = io::stdout().is_terminal() && io::stderr().is_terminal();
        eprintln!("{}{headline}", if is_below_report { "\n" } else { "" });
    }

    pub(super) fn note(&self, notes: Notes) {
        let Sorted { important, minor, gist } = notes.sorted();
        important.iter().for_each(|note| eprintln!("note: {note}"));
        if self.notes {
            minor.iter().for_each(|note| eprintln!("note: {note}"));
        } else if !minor.is_empty() {
            eprintln!("minor notes (--notes shows them): {gist}");
        }
    }
}
