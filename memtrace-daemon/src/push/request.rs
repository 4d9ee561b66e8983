//! One trace's profile for one window, as Pyroscope's `push.v1.PushRequest`.

use std::ops::Range;

use memtrace_profile::profile::{Metric, Profile, Sample};
use memtrace_profile::query::{At, Filter, PackedProfile, Query, View};
use memtrace_profile::render::pprof::Pprof;
use memtrace_profile::store::Reader;
use memtrace_profile::text::printable;
use memtrace_profile::time::{Tick, Time, start_of};
use memtrace_profile::trace::Summary;
use memtrace_profile::{Error, Result};
use prost::Message;

/// Pyroscope's default `max_profile_stacktrace_samples`.
const MAX_SAMPLES: usize = 16_000;
/// Pyroscope charges the uncompressed profile and its labels to a rate limiter, whose default
/// `ingestion_burst_size_mb` is 2. A larger request never passes. The margin is for the labels.
const MAX_BYTES: usize = (2 << 20) - (64 << 10);

pub(super) struct Request {
    body: Vec<u8>,
    size: usize,
}

impl Request {
    pub(super) fn body(&self) -> &[u8] {
        &self.body
    }

    /// The bytes that Pyroscope charges to its rate limit.
    pub(super) fn size(&self) -> usize {
        self.size
    }
}

#[derive(Message)]
struct PushRequest {
    #[prost(message, repeated, tag = "1")]
    series: Vec<Series>,
}

#[derive(Message)]
struct Series {
    #[prost(message, repeated, tag = "1")]
    labels: Vec<Label>,
    #[prost(message, repeated, tag = "2")]
    samples: Vec<RawSample>,
}

#[derive(Message)]
struct Label {
    #[prost(string, tag = "1")]
    name: String,
    #[prost(string, tag = "2")]
    value: String,
}

#[derive(Message)]
struct RawSample {
    #[prost(bytes, tag = "1")]
    raw_profile: Vec<u8>,
}

/// Unpacks the `count` largest stacks, and sums the others into one more sample, which has no frames.
fn largest(profile: PackedProfile, count: usize) -> Profile {
    let (header, mut rest) = profile.into_parts();
    let mut samples: Vec<_> = rest.by_ref().take(count).collect();
    let rest = rest.map(|Sample { trace, value, .. }| Sample { trace, value, ..Sample::default() });
    samples.extend(rest.reduce(|sum, next| Sample { value: sum.value + next.value, ..sum }));
    Profile { samples, ..header }
}

/// Whether the trace has any history in the window.
pub(super) fn overlaps(Summary { totals, .. }: &Summary, window: &Range<Tick>) -> bool {
    window.start < totals.end && totals.start < window.end
}

/// The request that carries a trace's profile of `metric`, or `None` if it has nothing in this window.
/// A metric of the heap brings all four columns, which are read from one view of the store.
pub(super) fn build(
    store: &Reader,
    Summary { trace, totals }: &Summary,
    window: &Range<Tick>,
    metric: Metric,
) -> Result<Option<Request>> {
    let [since, at] =
        [window.start, window.end.min(totals.end)].map(|tick| Time::Absolute(start_of(tick)));
    let (view, mut pprof) = (View::new(store)?, Pprof::empty(metric));
    // The columns may have no stack in common.
    let mut count = MAX_SAMPLES / pprof.columns.len() - 1;
    let mut charge = store.charge(0)?;
    for column in &mut pprof.columns {
        // Pyroscope adds up what was allocated, and takes what is in use as it comes.
        let query = Query {
            metric: column.metric,
            filter: Filter { trace: Some(trace.id), ..Filter::default() },
            since: (!column.metric.is_outstanding()).then_some(since),
            at: Some(At::Time(at)),
            ..Query::default()
        };
        match view.packed_profile(&query) {
            Err(Error::NotCovered(_)) => return Ok(None),
            profile => *column = largest(profile?, count),
        }
        charge.add(Pprof::bytes_to_encode(column))?;
    }
    drop(view);
    if pprof.columns.iter().all(|column| column.samples.is_empty()) {
        return Ok(None);
    }
    pprof.fold_tail(count);
    let mut size = pprof.encode().len();
    while size > MAX_BYTES && count > 0 {
        // The size goes roughly with the number of stacks. A twentieth less spares most second rounds.
        let stacks = pprof.columns.iter().map(|column| column.samples.len()).max().unwrap_or(0);
        count = count.min(stacks) * MAX_BYTES / size * 19 / 20;
        pprof.fold_tail(count);
        size = pprof.encode().len();
    }

    let service = trace
        .pod
        .as_ref()
        .map_or(trace.name.clone(), |pod| format!("{}/{}", pod.namespace, pod.workload));
    let own = [
        ("__name__", if metric == Metric::Cpu { "process_cpu" } else { "memory" }.to_owned()),
        // Otherwise one of its two stores would subtract each profile from the next.
        ("__delta__", "false".to_owned()),
        ("service_name", if service.is_empty() { "unnamed".to_owned() } else { service }),
        (
            "instance",
            std::fs::read_to_string("/proc/sys/kernel/hostname")
                .unwrap_or_default()
                .trim()
                .to_owned(),
        ),
    ];
    let labels = own.into_iter().chain(trace.labels()).filter(|(_, value)| !value.is_empty());
    let labels = labels.map(|(name, value)| Label {
        name: name.to_owned(),
        value: printable(&value).into_owned(),
    });
    let labels: Vec<_> = labels.collect();
    size += labels.iter().map(|label| label.name.len() + label.value.len()).sum::<usize>();
    let series = Series { labels, samples: vec![RawSample { raw_profile: pprof.compressed() }] };
    Ok(Some(Request { body: PushRequest { series: vec![series] }.encode_to_vec(), size }))
}
