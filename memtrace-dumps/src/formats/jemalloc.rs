//! The dumps of jemalloc's profiler, from version 4 on. Older ones have gperftools' format.
//!
//! ```text
//! heap_v2/524288
//!   t*: 3: 12288 [0: 0]
//! @ 0x7f3fd72a2630 0x564e3510435a
//!   t*: 3: 12288 [0: 0]
//!   t0: 3: 12288 [0: 0]
//! ```
//!
//! The line `t*` sums the threads that follow it. The counts in brackets are 0 without `prof_accum`.

use memtrace_profile::profile::Metric;

use super::lines::{Line, Stacks, counts, split_off_maps};
use crate::dump::{Dump, Format};
use crate::figures::Figures;
use crate::problem::Problem;

pub(super) const MAGIC: &str = "heap_v2/";

pub(super) fn parse(text: &str) -> Result<Dump, Problem> {
    let (body, maps) = split_off_maps(text)?;
    let mut lines = Line::all(body);
    let header = lines.next().ok_or(Problem::Unknown)?;
    let interval = header.text().strip_prefix(MAGIC).and_then(|number| number.parse().ok());
    let interval = interval.ok_or_else(|| header.is_not("the sampling interval"))?;

    let (mut stacks, mut lacks_accumulation) = (Stacks::default(), false);
    // This is the last stack, until its counts have been read.
    let mut open: Option<Line<'_>> = None;
    let uncounted = |stack: Line<'_>| stack.is_not("followed by its counts");
    for line in lines {
        if line.text().starts_with('@') {
            open.replace(line).map_or(Ok(()), |earlier| Err(uncounted(earlier)))?;
        } else if let Some(text) = line.text().strip_prefix("t*:") {
            let (held, allocated) = counts(text).ok_or_else(|| line.is_not("four counts"))?;
            // The counts before the first stack are the totals of the samples, which cannot be scaled.
            let Some(stack) = open.take() else { continue };
            lacks_accumulation |= held.bytes > 0 && allocated.bytes == 0;
            let figures = Figures::scaled(held, allocated, interval);
            stacks.add(&stack.text()[1..], figures).ok_or_else(|| stack.is_not("addresses"))?;
        } else if !is_other_record(line.text()) {
            return Err(line.is_not("a stack or its counts"));
        }
    }
    open.map_or(Ok(()), |stack| Err(uncounted(stack)))?;
    let metrics = match lacks_accumulation {
        true => &[Metric::InuseObjects, Metric::InuseSpace][..],
        false => &Metric::HEAP,
    };
    Ok(stacks.complete(Dump::new(Format::Jemalloc, metrics, interval), maps))
}

/// Whether the line is a thread's counts, or a record that a newer jemalloc adds, as `f:` and `frag_util:` are.
fn is_other_record(line: &str) -> bool {
    line.split_once(':').is_some_and(|(key, _)| {
        key.starts_with(|c: char| c.is_ascii_lowercase())
            && key.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
    })
}
