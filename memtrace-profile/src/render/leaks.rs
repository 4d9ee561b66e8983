//! Leak verdicts, for a person or a script.

use std::io::{self, Write};

use serde_json::json;

use super::caption;
use crate::analysis::leaks::{Leaks, Suspect};
use crate::text::printable;
use crate::time::{rfc3339, start_of};
use crate::units::{bytes, duration, rate};

/// Of a suspect's stack, the innermost.
const MAX_FRAMES: usize = 16;

fn sparkline(values: &[u64]) -> String {
    const BARS: [char; 8] = ['▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];
    let (low, high) = (values.iter().min().unwrap_or(&0), values.iter().max().unwrap_or(&0));
    values
        .iter()
        .map(|value| BARS[(7.0 * (value - low) as f64 / (high - low) as f64).round() as usize])
        .collect()
}

pub fn write_text(leaks: &Leaks, count: usize, out: &mut dyn Write) -> io::Result<()> {
    match leaks.suspects.len() {
        0 if leaks.has_verdict && leaks.has_gaps => {
            writeln!(out, "No leak found where there is a verdict, but some processes have none.")?
        }
        0 if leaks.has_verdict => {
            writeln!(out, "No leak found: nothing keeps growing without freeing its old blocks.")?
        }
        0 => writeln!(out, "No verdict.")?,
        _ => {}
    }
    for (rank, suspect) in leaks.suspects.iter().take(count).enumerate() {
        write!(out, "{}{}. ", if rank > 0 { "\n" } else { "" }, rank + 1)?;
        write_suspect(suspect, out)?;
    }
    match leaks.suspects.len().saturating_sub(count) {
        0 => Ok(()),
        more => writeln!(out, "\nand {more} more, which --suspects shows"),
    }
}

fn write_suspect(suspect: &Suspect, out: &mut dyn Write) -> io::Result<()> {
    let Suspect { function, process, pid, evidence, frames, .. } = suspect;
    let spread = if suspect.stacks > 1 {
        format!(", through {} stacks", suspect.stacks)
    } else {
        String::new()
    };
    writeln!(out, "{} in {} (pid {pid}){spread}", printable(function), printable(process))?;
    writeln!(
        out,
        "   {}  {}, growing by {}",
        sparkline(&suspect.history),
        bytes(suspect.bytes),
        rate(suspect.bytes_per_second)
    )?;
    writeln!(out, "   {evidence}")?;
    if let (Some(limit), Some(seconds)) = (suspect.limit_bytes, suspect.seconds_to_limit) {
        writeln!(
            out,
            "   At this rate the limit of {} is reached in {}.",
            bytes(limit),
            duration(seconds.saturating_mul(1000).min(1 << 60))
        )?;
    }
    for frame in frames.iter().rev().take(MAX_FRAMES) {
        let source = frame.source().map(|source| format!("  {source}")).unwrap_or_default();
        writeln!(out, "     {}{}", printable(&frame.name()), printable(&source))?;
    }
    match frames.len().saturating_sub(MAX_FRAMES) {
        0 => Ok(()),
        more => writeln!(out, "     and {more} outer frames"),
    }
}

pub fn json(leaks: &Leaks) -> serde_json::Value {
    let profile = &leaks.profile;
    json!({
        "suspects": leaks.suspects,
        "has_verdict": leaks.has_verdict,
        "has_gaps": leaks.has_gaps,
        "since": rfc3339(start_of(profile.window.since)),
        "at": rfc3339(start_of(profile.window.at)),
        "exact": profile.is_exact(),
        "complete": profile.is_complete(),
        "losses": profile.losses,
        "notices": ([leaks.notices.clone(), caption::notices(profile)].concat()),
    })
}
