//! Leak verdicts, for a person or a script.

use std::io::{self, Write};

use serde_json::json;

use super::caption;
use crate::analysis::explain::Finding;
use crate::analysis::interpreter;
use crate::analysis::leaks::{Account, Leaks, MIN_HISTORY_MS, Suspect};
use crate::text::printable;
use crate::time::{rfc3339, start_of};
use crate::units::{bytes, duration, percent, rate, signed_bytes};

/// Of a suspect's stack, the innermost.
const MAX_FRAMES: usize = 16;
/// The account lists this many parts, and none that has changed by less than this.
const MAX_PARTS: usize = 8;
const MIN_PART_BYTES: u64 = 64 << 10;

fn sparkline(values: &[u64]) -> String {
    const BARS: [char; 8] = ['▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];
    let (low, high) = (values.iter().min().unwrap_or(&0), values.iter().max().unwrap_or(&0));
    values
        .iter()
        .map(|value| BARS[(7.0 * (value - low) as f64 / (high - low) as f64).round() as usize])
        .collect()
}

pub fn write_text(leaks: &Leaks, count: usize, out: &mut dyn Write) -> io::Result<()> {
    // An account of a few seconds would say nothing.
    if leaks.has_verdict || leaks.account.seconds * 1000 >= MIN_HISTORY_MS {
        write_account(&leaks.account, out)?;
    }
    let (mut suspects, mut findings) =
        (leaks.suspects.iter().peekable(), leaks.findings.iter().peekable());
    let all = suspects.len() + findings.len();
    for rank in 1..=all.min(count) {
        write!(out, "{}{rank}. ", if rank > 1 { "\n" } else { "" })?;
        let next_speed = findings.peek().and_then(|finding| finding.bytes_per_second);
        match suspects.next_if(|suspect| Some(suspect.bytes_per_second) >= next_speed) {
            Some(suspect) => write_suspect(suspect, leaks.shows_interpreter, out)?,
            None => {
                findings.next().into_iter().try_for_each(|finding| write_finding(finding, out))?
            }
        }
    }
    match all {
        0 if !leaks.has_verdict => writeln!(out, "No verdict."),
        0 if leaks.has_gaps => writeln!(
            out,
            "No leak found where there is a verdict, but some of the memory has none."
        ),
        0 if leaks.is_still => writeln!(out, "No leak found: nothing keeps growing."),
        0 => writeln!(
            out,
            "No leak found: no stack that was judged keeps growing without freeing its old blocks."
        ),
        _ if all > count => writeln!(out, "\nand {} more, which --suspects shows", all - count),
        _ => Ok(()),
    }
}

fn write_account(account: &Account, out: &mut dyn Write) -> io::Result<()> {
    let (time, change) =
        (duration(account.seconds.saturating_mul(1000)), account.bytes.unsigned_abs());
    write!(
        out,
        "In {time}, the memory has {} by {}.",
        if account.bytes < 0 { "shrunk" } else { "grown" },
        bytes(change)
    )?;
    let share = |bytes: u64| percent(bytes as f64 / change.max(1) as f64);
    match (account.explained_bytes, account.found_bytes) {
        (0, 0) => writeln!(out)?,
        (explained, 0) => writeln!(out, " The suspects explain {} of that.", share(explained))?,
        (0, found) => writeln!(out, " The findings explain {} of that.", share(found))?,
        (explained, found) => writeln!(
            out,
            " The suspects explain {} of that, and the findings {}.",
            share(explained),
            share(found)
        )?,
    }
    let least = account
        .parts
        .iter()
        .map(|part| part.bytes.unsigned_abs() / 50)
        .max()
        .unwrap_or(0)
        .max(MIN_PART_BYTES);
    for part in
        account.parts.iter().filter(|part| part.bytes.unsigned_abs() >= least).take(MAX_PARTS)
    {
        writeln!(out, "  {:>11}  {}", signed_bytes(part.bytes), printable(&part.name))?;
    }
    if account.cache_bytes >= least as i64 {
        let cache = signed_bytes(account.cache_bytes);
        writeln!(
            out,
            "  {cache:>11}  page cache, which the kernel can reclaim, and which does not count"
        )?;
    }
    writeln!(out)
}

fn write_finding(finding: &Finding, out: &mut dyn Write) -> io::Result<()> {
    let place = if finding.owner.is_empty() {
        String::new()
    } else {
        format!(" in {}", printable(&finding.owner))
    };
    let speed = rate(finding.speed());
    writeln!(
        out,
        "{}{place}\n   {} more, growing by {speed}",
        printable(&finding.name),
        bytes(finding.bytes)
    )?;
    writeln!(out, "   {}\n   {}", printable(&finding.text), printable(&finding.remedy))
}

fn write_suspect(
    suspect: &Suspect,
    shows_interpreter: bool,
    out: &mut dyn Write,
) -> io::Result<()> {
    let Suspect { function, process, pid, evidence, frames, .. } = suspect;
    let spread = if suspect.stacks > 1 {
        format!(", through {} stacks", suspect.stacks)
    } else {
        String::new()
    };
    writeln!(
        out,
        "{} in {} (pid {pid}){spread}",
        printable(suspect.pool.as_ref().map_or(function, |pool| pool.kind)),
        printable(process)
    )?;
    writeln!(
        out,
        "   {}  {}, growing by {}",
        sparkline(&suspect.history),
        bytes(suspect.bytes),
        rate(suspect.bytes_per_second)
    )?;
    writeln!(out, "   {}", printable(evidence))?;
    if let Some(origin) = suspect.origin.as_ref().filter(|_| suspect.pool.is_none()) {
        let source = origin.source().map(|source| format!(", at {source}")).unwrap_or_default();
        writeln!(out, "   It begins in {}{}.", printable(&origin.name()), printable(&source))?;
    }
    if let (Some(limit), Some(seconds)) = (suspect.limit_bytes, suspect.seconds_to_limit) {
        writeln!(
            out,
            "   At this rate the limit of {} is reached in {}.",
            bytes(limit),
            duration(seconds.saturating_mul(1000).min(1 << 60))
        )?;
    }
    let mut shown: Vec<u32> = (0..frames.len() as u32).collect();
    if !shows_interpreter {
        interpreter::fold_stack(&mut shown, frames);
    }
    for frame in shown.iter().rev().take(MAX_FRAMES).map(|&index| &frames[index as usize]) {
        let source = frame.source().map(|source| format!("  {source}")).unwrap_or_default();
        writeln!(out, "     {}{}", printable(&frame.name()), printable(&source))?;
    }
    match shown.len().saturating_sub(MAX_FRAMES) {
        0 => Ok(()),
        more => writeln!(out, "     and {more} outer frames"),
    }
}

pub fn json(leaks: &Leaks) -> serde_json::Value {
    let profile = &leaks.profile;
    json!({
        "suspects": leaks.suspects,
        "findings": leaks.findings,
        "growth": leaks.account,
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
