//! Folded stacks: one line for each, from the process's name to the innermost frame.

use std::collections::BTreeMap;
use std::io::{self, Write};

use crate::profile::{Profile, TRUNCATED};
use crate::text::printable;

/// A name that readers of this format will take for one frame, and for nothing else.
pub(super) fn frame_name(name: &str) -> String {
    let mut name = printable(name.trim()).replace(';', ":");
    // A number after the last space would pass for a count.
    if let Some((before, last)) = name.rsplit_once(' ')
        && last.parse::<f64>().is_ok()
    {
        name = format!("{before}_{last}");
    }
    match name.strip_prefix('#') {
        Some(comment) => format!("_{comment}"),
        None if name.is_empty() => "?".to_owned(),
        None => name,
    }
}

/// Sorted, with stacks that read the same summed.
pub fn write(profile: &Profile, out: &mut dyn Write) -> io::Result<()> {
    let names: Vec<String> = profile.frames.iter().map(|frame| frame_name(&frame.name())).collect();
    let mut stacks: BTreeMap<String, u64> = BTreeMap::new();
    for sample in &profile.samples {
        let mut stack = frame_name(profile.trace_of(sample).map_or("", |trace| &trace.name));
        let frames =
            sample.frames.iter().filter_map(|&index| Some(names.get(index as usize)?.as_str()));
        for name in sample.cut.map(|_| TRUNCATED).into_iter().chain(frames) {
            stack.push(';');
            stack.push_str(name);
        }
        let sum = stacks.entry(stack).or_default();
        *sum = sum.saturating_add(sample.value);
    }
    stacks.iter().try_for_each(|(stack, value)| writeln!(out, "{stack} {value}"))
}
