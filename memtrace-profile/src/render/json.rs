//! A profile as JSON, for scripts. docs/command-line.md lists the fields.

use std::io::{self, Write};

use serde::Serialize;

use super::notes::Notes;
use crate::profile::{Frame, Profile};
use crate::record::Cut;
use crate::time::{rfc3339, start_of};
use crate::trace::{Losses, Trace, TraceId};

#[derive(Serialize)]
struct Document<'a> {
    metric: &'static str,
    unit: &'static str,
    total: u64,
    exact: bool,
    complete: bool,
    margin: Option<u64>,
    sample_interval: u64,
    since: String,
    until: String,
    at: String,
    watched_ms: u64,
    in_bursts: bool,
    losses: &'a Losses,
    notices: Vec<String>,
    traces: &'a [Trace],
    samples: Vec<Sample<'a>>,
}

#[derive(Serialize)]
struct Sample<'a> {
    value: u64,
    trace: TraceId,
    pid: Option<u32>,
    truncated: Option<Cut>,
    stack: Vec<String>,
    frames: Vec<&'a Frame>,
}

pub fn write(profile: &Profile, out: &mut dyn Write) -> io::Result<()> {
    let samples = profile.samples.iter().map(|sample| Sample {
        value: sample.value,
        trace: sample.trace,
        pid: profile.trace_of(sample).map(|trace| trace.pid),
        truncated: sample.cut,
        stack: profile.names_of(sample),
        frames: profile.frames_of(sample).collect(),
    });
    let document = Document {
        metric: profile.metric.name(),
        unit: profile.metric.unit().name(),
        total: profile.total(),
        exact: profile.is_exact(),
        complete: profile.is_complete(),
        margin: profile.margin(),
        sample_interval: profile.sample_interval,
        since: rfc3339(start_of(profile.window.since)),
        until: rfc3339(start_of(profile.window.until)),
        at: rfc3339(start_of(profile.window.at)),
        watched_ms: profile.watched_ms,
        in_bursts: profile.in_bursts,
        losses: &profile.losses,
        notices: Notes::of(profile).sentences(),
        traces: &profile.traces,
        samples: samples.collect(),
    };
    serde_json::to_writer(&mut *out, &document)?;
    writeln!(out)
}
