//! A leak verdict as text for a terminal, or as JSON.

use std::io::{self, Write};

use serde_json::json;

use super::notes::Notes;
use super::verdict::{Call, Entry, Verdict};
use crate::analysis::leaks::Leaks;
use crate::time::{rfc3339, start_of};

/// So many of the innermost frames of a suspect's stack are shown.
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
    let Verdict { answer, growth, parts, entries, unlisted, innocents, .. } =
        Verdict::new(leaks, count);
    writeln!(out, "{answer}")?;
    growth.iter().try_for_each(|growth| writeln!(out, "\n{growth}"))?;
    parts.iter().try_for_each(|(change, name)| writeln!(out, "  {change:>11}  {name}"))?;
    (1..).zip(&entries).try_for_each(|(rank, entry)| write_entry(rank, entry, out))?;
    if unlisted > 0 {
        writeln!(out, "\nand {unlisted} more, which --suspects shows")?;
    }
    innocents.iter().try_for_each(|innocents| writeln!(out, "\n{innocents}"))
}

fn write_entry(rank: u32, entry: &Entry, out: &mut dyn Write) -> io::Result<()> {
    let Entry { title, figures, history, sentences, stack } = entry;
    let gap = if history.is_empty() { "" } else { "  " };
    writeln!(out, "\n{rank}. {title}\n   {}{gap}{figures}", sparkline(history))?;
    sentences.iter().try_for_each(|sentence| writeln!(out, "   {sentence}"))?;
    let calls = stack.as_ref().map_or(&[][..], |stack| &stack.calls);
    for Call { name, source, .. } in calls.iter().take(MAX_FRAMES) {
        let source = source.as_ref().map(|source| format!("  {source}")).unwrap_or_default();
        writeln!(out, "     {name}{source}")?;
    }
    match calls.len().saturating_sub(MAX_FRAMES) {
        0 => Ok(()),
        more => writeln!(out, "     and {more} outer frames"),
    }
}

/// The notes of the verdict, and then those of the profile that it rests on.
pub fn notes(leaks: &Leaks) -> Notes {
    Notes::from_sentences(&leaks.notices).and_those_of(&leaks.profile)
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
        "notices": notes(leaks).sentences(),
    })
}
