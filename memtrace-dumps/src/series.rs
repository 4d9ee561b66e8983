//! The history of one process: its dumps in order, with their names.

use std::path::Path;

use foldhash::HashMap;
use memtrace_profile::profile::{Metric, Profile, Sample};
use memtrace_profile::time::{Tick, start_of};
use memtrace_profile::trace::{End, EndReason, Flows, Levels, Point, Summary, Trace, TraceId};

use crate::dump::Format;
use crate::moment::Moment;
use crate::naming::{Named, Namer};
use crate::process::{Identity, Process};

pub(crate) struct Series {
    trace: Trace,
    format: Format,
    /// There is at least one, and the oldest comes first.
    moments: Vec<Moment>,
    named: Named,
}

/// The dumps of a series that answer a query.
#[derive(Clone, Copy)]
pub(crate) struct Span<'a> {
    /// The dump whose figures are subtracted.
    pub(crate) base: Option<&'a Moment>,
    /// The dumps whose figures are added. Only profiles of CPU time make more than one.
    pub(crate) added: &'a [Moment],
}

impl Series {
    pub(crate) fn new(id: TraceId, process: Process, namer: &mut Namer) -> Self {
        let named = namer.name(&process);
        let Process { identity, mut moments, .. } = process;
        Moment::put_in_order(&mut moments);
        let Identity { format, pid, name, executable, .. } = identity;
        let program = executable.as_deref().and_then(|path| Path::new(path).file_name()?.to_str());
        let (first, last) = (&moments[0], &moments[moments.len() - 1]);
        let mut notices = named.notices.clone();
        if moments.iter().any(Moment::was_moved) {
            notices.push(
                "some dumps have the same time, or times that are out of order, so they are shown one second apart"
                    .to_owned(),
            );
        }
        let trace = Trace {
            id,
            pid: pid.unwrap_or(0),
            name: name.unwrap_or_else(|| program.unwrap_or(first.file_name()).to_owned()),
            executable: executable.unwrap_or_default(),
            started_ms: start_of(first.tick()),
            end: Some(End { at_ms: start_of(last.tick()), reason: EndReason::Dumped }),
            allocators: vec![format.writer().to_owned()],
            probes: format!("{} dump{}", moments.len(), if moments.len() > 1 { "s" } else { "" }),
            notices,
            blind: moments.iter().any(Moment::is_incomplete),
            ..Trace::default()
        };
        Self { trace, format, moments, named }
    }

    pub(crate) fn trace(&self) -> &Trace {
        &self.trace
    }

    pub(crate) fn format(&self) -> Format {
        self.format
    }

    pub(crate) fn moments(&self) -> &[Moment] {
        &self.moments
    }

    pub(crate) fn first_tick(&self) -> Tick {
        self.moments[0].tick()
    }

    pub(crate) fn last_tick(&self) -> Tick {
        self.moments[self.moments.len() - 1].tick()
    }

    /// The dumps that were taken no later than `tick`.
    pub(crate) fn up_to(&self, tick: Tick) -> &[Moment] {
        &self.moments[..self.moments.partition_point(|moment| moment.tick() <= tick)]
    }

    pub(crate) fn has(&self, metric: Metric) -> bool {
        self.moments.iter().all(|moment| moment.has(metric))
    }

    /// One period for each dump, which ends with that dump.
    pub(crate) fn points(&self) -> Vec<Point> {
        let (mut start, mut allocated_before) = (self.first_tick() - 1, 0);
        let point = |moment: &Moment| {
            let levels = Levels {
                heap_bytes: moment.total(Metric::InuseSpace),
                heap_objects: moment.total(Metric::InuseObjects),
                mapped_bytes: moment.total(Metric::MappedSpace),
                ..Levels::default()
            };
            let (end, allocated) = (moment.tick(), moment.total(Metric::AllocSpace));
            let flows = Flows {
                watched_ms: start_of(end) - start_of(start.max(self.first_tick())),
                allocated_bytes: allocated.saturating_sub(allocated_before),
                sample_interval: moment.sample_interval(),
                peak_heap_bytes: levels.heap_bytes,
                peak_heap_objects: levels.heap_objects,
                peak_mapped_bytes: levels.mapped_bytes,
                ..Flows::default()
            };
            let point = Point { start, end, levels, flows };
            (start, allocated_before) = (end, allocated);
            point
        };
        self.moments.iter().map(point).collect()
    }

    pub(crate) fn summary(&self) -> Summary {
        let mut totals = Point { start: self.first_tick() - 1, ..Point::default() };
        self.points().iter().for_each(|point| totals.extend(point));
        Summary { trace: self.trace.clone(), totals }
    }

    /// Adds this process to `profile`, with the value of each of its stacks over `span`.
    pub(crate) fn add_to(&self, profile: &mut Profile, span: Span<'_>) {
        let (metric, mut trace) = (profile.metric, self.trace.clone());
        let mut sums = vec![(0.0, 0.0); self.named.stacks.len()];
        let added = span.added.iter().map(|moment| (moment, 1.0));
        for (moment, sign) in added.chain(span.base.map(|moment| (moment, -1.0))) {
            let interval = if metric == Metric::Cpu { 0 } else { moment.sample_interval() };
            profile.sample_interval = profile.sample_interval.max(interval);
            for (stack, figures) in moment.rows() {
                let (value, variance) =
                    &mut sums[self.named.stack_indices[*stack as usize] as usize];
                *value += sign * figures.get(metric);
                *variance += figures.variance(metric, interval);
            }
        }
        trace.notices.extend_from_slice(span.added.last().map_or(&[], Moment::notices));

        let mut indices = HashMap::default();
        for ((frames, cut), (value, variance)) in self.named.stacks.iter().zip(sums) {
            // A stack that has shrunk has gained nothing, which is what this conversion makes of it.
            let value = value.round() as u64;
            let frames = frames.iter().map(|&frame| {
                *indices.entry(frame).or_insert_with(|| {
                    profile.frames.push(self.named.frames[frame as usize].clone());
                    profile.frames.len() as u32 - 1
                })
            });
            if value > 0 {
                let (trace, frames, cut) = (trace.id, frames.collect(), *cut);
                let sample = Sample { trace, frames, cut, value, variance, history: Vec::new() };
                profile.samples.push(sample);
            }
        }
        profile.traces.push(trace);
    }
}
