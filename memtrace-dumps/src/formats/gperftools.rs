//! The dumps of gperftools. The word after the first `@` says which kind a dump is.
//!
//! ```text
//! heap profile:   2: 8192 [   5: 20480] @ heapprofile
//!      2: 8192 [   5: 20480] @ 0x557214bd7b9a 0x557214bd7776
//! ```

use memtrace_profile::profile::Metric;

use super::go_text;
use super::lines::{Line, Stacks, counts, split_off_maps};
use crate::dump::{Dump, Format};
use crate::figures::Figures;
use crate::problem::Problem;

pub(super) const MAGIC: &str = "heap profile:";
/// tcmalloc writes such lines before the header when its sampling is off.
pub(super) const WARNING: &str = "%warn";

pub(super) fn parse(text: &str) -> Result<Dump, Problem> {
    let mut lines = Line::all(text).skip_while(|line| line.text().starts_with(WARNING));
    let header = lines.next().filter(|_| lines.next().is_some());
    let header = header.ok_or(Problem::CutShort("it has nothing after its header"))?;
    let fields = header.text().strip_prefix(MAGIC).and_then(|rest| rest.split_once('@'));
    let fields = fields.and_then(|(totals, kind)| Some((counts(totals)?, kind.trim())));
    let ((held, allocated), kind) = fields.ok_or_else(|| header.is_not("the totals"))?;
    let (kind, period) = kind.split_once('/').unwrap_or((kind, ""));
    let period = || period.parse::<u64>().map_err(|_| header.is_not("the sampling interval"));

    // In a sample, tcmalloc repeats the blocks that are held in the place of all that were allocated.
    let has_allocated = allocated.bytes > held.bytes;
    let sampled = &Metric::HEAP[if has_allocated { 0 } else { 2 }..];
    let mut dump = match kind {
        "heapprofile" => Dump::new(Format::HeapProfiler, &Metric::HEAP, 0),
        "heap_v2" | "heapz_v2" if period()? == 0 => return Err(Problem::SamplingOff),
        "heap_v2" | "heapz_v2" => Dump::new(Format::HeapSample, sampled, period()?),
        "growth" | "growthz" => Dump::new(Format::HeapGrowth, &[Metric::MappedSpace], 0),
        // Go states twice its interval.
        "heap" => return go_text::parse(text, period()? / 2),
        _ => return Err(Problem::OtherMeasure(format!("`{kind:.40}`"))),
    };

    let (body, maps) = split_off_maps(text)?;
    let mut stacks = Stacks::default();
    for line in Line::all(body).skip_while(|line| line.text().starts_with(WARNING)).skip(1) {
        let added = line.text().split_once('@').and_then(|(figures, addresses)| {
            let (held, allocated) = counts(figures)?;
            let mut figures = Figures::scaled(held, allocated, dump.sample_interval);
            if dump.format == Format::HeapGrowth {
                figures = Figures::default();
                figures.set(Metric::MappedSpace, held.bytes as f64);
            }
            stacks.add(addresses, figures)
        });
        added.ok_or_else(|| line.is_not("four counts and a stack"))?;
    }
    if dump.format == Format::HeapGrowth {
        dump.notices.push(
            "these stacks made tcmalloc take memory from the system. Others may use that memory now"
                .to_owned(),
        );
    }
    Ok(stacks.complete(dump, maps))
}
