//! Feeds any bytes to the parsers, and makes reports of what they accept. Nothing may panic.

use std::path::Path;

use memtrace_profile::Source;
use memtrace_profile::analysis::top::{self, By};
use memtrace_profile::profile::Metric;
use memtrace_profile::query::{At, Filter, Query};
use memtrace_profile::render::caption;
use memtrace_profile::time::Time;

use crate::naming::Namer;
use crate::process::Processes;
use crate::{Dumps, formats};

/// Reads the bytes as a series of two equal dumps, between which nothing can have grown.
pub fn dumps(bytes: &[u8]) {
    let Ok(dump) = formats::read(bytes) else { return };
    let mut processes = Processes::default();
    for name in ["a.0001.heap", "a.0002.heap"] {
        processes.add(Path::new(name), 1_800_000_000_000, &dump);
    }
    let dumps = Dumps::new(processes, Vec::new(), &mut Namer::without_binaries());
    assert!(dumps.status(&Filter::default()).is_ok_and(|traces| !traces.is_empty()));
    for metric in Metric::ALL {
        let query = Query { metric, at: Some(At::Peak), ..Query::default() };
        if let Ok(profile) = dumps.profile(&query) {
            caption::headline(&profile);
            top::rows(&profile, By::Function, true);
        }
        let growth = dumps.profile(&Query { since: Some(Time::Ago(1000)), at: None, ..query });
        // Figures near the limit lose their last bits when they are added up.
        let is_small = |total| metric == Metric::Cpu || total < 1 << 20;
        assert!(growth.map_or(true, |profile| is_small(profile.total())));
    }
}
