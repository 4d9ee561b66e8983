//! Go's heap profile as text, which `/debug/pprof/heap?debug=1` serves.
//!
//! It has gperftools' lines, and no list of mappings. Instead each stack is followed by a comment for
//! each frame, in which tabs divide the address, `function+0x25` and `file:line`.

use memtrace_profile::profile::Metric;
use memtrace_profile::record::Function;

use super::lines::{Line, counts, hexadecimal};
use crate::Numbered;
use crate::dump::{Dump, Format, Part, Sample, Site};
use crate::figures::Figures;
use crate::problem::Problem;

/// Go's statistics follow the last stack, under this heading.
const STATISTICS_HEADING: &str = "# runtime.MemStats";

pub(super) fn parse(text: &str, interval: u64) -> Result<Dump, Problem> {
    let (body, _) = text.split_once(STATISTICS_HEADING).ok_or(Problem::CutShort(
        "it ends before Go's runtime.MemStats, so stacks may be missing",
    ))?;
    // At an interval of one byte, Go records every block.
    let interval = if interval > 1 { interval } else { 0 };
    let (mut sites, mut samples) = (Numbered::default(), Vec::<Sample>::new());
    for line in Line::all(body).skip(1) {
        if let Some(comment) = line.text().strip_prefix('#') {
            let frame = site(comment).zip(samples.last_mut());
            let (site, sample) = frame.ok_or_else(|| line.is_not("a frame of a stack"))?;
            sample.sites.push(sites.insert_full(site).0 as u32);
        } else {
            let figures = line.text().split_once('@').and_then(|(figures, _)| counts(figures));
            let (held, allocated) =
                figures.ok_or_else(|| line.is_not("four counts and a stack"))?;
            let figures = Figures::scaled(held, allocated, interval);
            samples.push(Sample { sites: Vec::new(), figures });
        }
    }
    let mut dump = Dump::new(Format::GoText, &Metric::HEAP, interval);
    dump.sites = sites.into_iter().collect();
    dump.parts = vec![Part { samples, ..Part::default() }];
    Ok(dump)
}

fn site(comment: &str) -> Option<Site> {
    let (address, rest) = first_word(comment);
    let (name, rest) = rest.split_once("+0x").unwrap_or((rest, ""));
    let source = first_word(rest).1.rsplit_once(':');
    let function = (!name.is_empty()).then(|| Function {
        name: name.to_owned(),
        file: source.map(|(file, _)| file.to_owned()),
        line: source.and_then(|(_, line)| line.parse().ok()),
    });
    Some(Site { module: None, offset: hexadecimal(address)?, functions: Vec::from_iter(function) })
}

fn first_word(text: &str) -> (&str, &str) {
    let text = text.trim_start();
    text.split_once(char::is_whitespace).map_or((text, ""), |(word, rest)| (word, rest.trim()))
}
