//! Between the schema's messages and the store's types, both ways.

use std::collections::BTreeMap;

use memtrace_profile::profile::{Frame, Metric, Profile, Sample, Slice, Window};
use memtrace_profile::query::{At, Filter, Query, ScanRequest, Scope, SurveyQuery};
use memtrace_profile::record::{Account, Change, CodeKind, Cut, StackId, Weight};
use memtrace_profile::survey::heap::{
    Call, Group, Heap, Holding, Likeness, Path, Progress, SampledStack, Shape, Structure,
};
use memtrace_profile::survey::reach::{Holder, Reach};
use memtrace_profile::survey::{Kind, Part, Row, Subject, Survey, Usage};
use memtrace_profile::time::{Tick, Time};
use memtrace_profile::trace::{
    End, EndReason, Flows, Levels, Losses, Pod, Point, Summary, Timeline, Trace, TraceId,
};
use memtrace_profile::{Error, Result};
use tonic::{Code, Status};

use crate::v1;

/// A field that is of another type on the wire.
trait Wire: Sized {
    type Form;
    fn encode(self) -> Self::Form;
    fn decode(form: Self::Form) -> Self;
}

/// Converts between a struct and a message whose fields have the same names. Those after `;` go
/// through [`Wire`].
macro_rules! message {
    ($name:ident { $($same:ident),* ; $($other:ident),* }) => {
        impl From<$name> for v1::$name {
            fn from(value: $name) -> Self {
                Self { $($same: value.$same,)* $($other: value.$other.encode(),)* }
            }
        }

        impl From<v1::$name> for $name {
            fn from(message: v1::$name) -> Self {
                Self { $($same: message.$same,)* $($other: Wire::decode(message.$other),)* }
            }
        }
    };
}

/// A struct that another always holds is still optional on the wire.
macro_rules! nested {
    ($($name:ident),*) => {$(
        impl Wire for $name {
            type Form = Option<v1::$name>;

            fn encode(self) -> Self::Form {
                Some(self.into())
            }

            fn decode(form: Self::Form) -> Self {
                form.unwrap_or_default().into()
            }
        }
    )*};
}

macro_rules! optional {
    ($($name:ident),*) => {$(
        impl Wire for Option<$name> {
            type Form = Option<v1::$name>;
            fn encode(self) -> Self::Form {
                self.map(Into::into)
            }
            fn decode(form: Self::Form) -> Self {
                form.map(Into::into)
            }
        }
    )*};
}

macro_rules! repeated {
    ($($name:ident),*) => {$(
        impl Wire for Vec<$name> {
            type Form = Vec<v1::$name>;
            fn encode(self) -> Self::Form {
                self.into_iter().map(Into::into).collect()
            }
            fn decode(form: Self::Form) -> Self {
                form.into_iter().map(Into::into).collect()
            }
        }
    )*};
}

/// A type that wraps a `u32` is that bare number on the wire.
macro_rules! unwrapped {
    ($($name:ident),*) => {$(
        impl Wire for $name {
            type Form = u32;
            fn encode(self) -> u32 {
                self.0
            }
            fn decode(form: u32) -> Self {
                Self(form)
            }
        }
    )*};
}

/// An enum is a number on the wire. Each row pairs one of our values with a variant of the schema's
/// enum. Both directions are a `match` with no catch-all arm, so a variant that is left out on either
/// side does not compile. A number that the schema does not know is read as the value after `else`.
macro_rules! numbered {
    ($name:ty as $form:ty { $([$($value:tt)+] => $variant:ident),* } else $unknown:expr) => {
        impl Wire for $name {
            type Form = i32;

            fn encode(self) -> i32 {
                match self {
                    $($($value)+ => <$form>::$variant.into(),)*
                }
            }

            fn decode(form: i32) -> Self {
                match <$form>::try_from(form) {
                    $(Ok(<$form>::$variant) => $($value)+,)*
                    Err(_) => $unknown,
                }
            }
        }
    };
}

message!(Filter { pids, names, containers, pods, namespaces; trace });
message!(Levels {
    heap_bytes, heap_objects, mapped_bytes, resident_bytes, anonymous_bytes, shared_bytes, swapped_bytes, limit_bytes,
    overhead;
});
message!(Flows { watched_ms, skipped_ms, allocated_bytes, probe_hits, overhead_ns, sample_interval, mapping_interval, peak_heap_bytes, peak_heap_objects, peak_mapped_bytes; losses });
message!(Point { ; start, end, levels, flows });
message!(Trace {
    pid, name, executable, container, started_ms, resident_at_attach, anonymous_at_attach, shared_at_attach, allocators, probes, runtime, notices, blind;
    id, end, pod
});
message!(Pod { namespace, name, container, workload, node; });
message!(Summary { ; trace, totals });
message!(Timeline { ; trace, points });
message!(Frame { function, file, line, inlined, library, build_id, offset; kind });
message!(Sample { frames, value, variance; trace, cut, history });
message!(Slice { seconds, held, kept, kept_variance, freed_at_this_age; });
message!(Subject { pid, name, executable, cgroup, container, started_ms; trace, pod, end });
message!(Survey { at_ms, share_bytes, notices; root, usage, heap });
message!(Usage { bytes, working_set_bytes, unreclaimable_bytes, limit_bytes, room_bytes; });
message!(Part {
    name, pid, bytes, size_bytes, swapped_bytes, huge_bytes, reclaimable_bytes, returnable_bytes, traced_bytes, count;
    kind, arenas, sizes, pools, parts
});
message!(Row { name, blocks, in_use_bytes, free_bytes, returnable_bytes; });
message!(ScanRequest { with_holders, max_bytes; filter });
message!(Progress { step, share; });
message!(Heap { allocators, blocks, bytes; groups, structures, holding });
message!(Group { size, blocks, bytes, type_name, library, structure; shape, likeness, reach });
message!(Structure { count, bytes; });
message!(Likeness { samples; calls });
message!(Call { function, source, inlined, is_origin; });
message!(Holding { has_verdict, passes; reach, paths, stacks });
message!(Reach { lost_blocks, lost_bytes, held_blocks, held_bytes, unknown_blocks, unknown_bytes; holders });
message!(Holder { name, blocks, bytes, sole_bytes, path; });
message!(Path { names, bytes; });
message!(SampledStack { ; calls, reach });
nested!(Filter, Levels, Flows, Point, Trace, Part, Reach);
optional!(Pod, Usage, Heap, Holding, Likeness, Reach);
repeated!(Point, Slice, Part, Row, Group, Structure, Call, Holder, Path, SampledStack);
unwrapped!(Tick, TraceId);

numbered!(Metric as v1::Metric {
    [Metric::InuseSpace] => InuseSpace,
    [Metric::InuseObjects] => InuseObjects,
    [Metric::AllocSpace] => AllocSpace,
    [Metric::AllocObjects] => AllocObjects,
    [Metric::MappedSpace] => MappedSpace,
    [Metric::Cpu] => Cpu
} else Metric::Cpu);
numbered!(CodeKind as v1::frame::Kind {
    [CodeKind::Native] => Native,
    [CodeKind::Kernel] => Kernel,
    [CodeKind::Java] => Java,
    [CodeKind::Python] => Python,
    [CodeKind::Jit] => Jit
} else CodeKind::Native);
numbered!(Option<Cut> as v1::Cut {
    [None] => Whole,
    [Some(Cut::TooDeep)] => TooDeep,
    [Some(Cut::Unreadable)] => Unreadable,
    [Some(Cut::NoUnwindTable)] => NoUnwindTable,
    [Some(Cut::Lost)] => FramesLost
} else Some(Cut::Lost));
numbered!(Account as v1::change::Account {
    [Account::Heap] => Heap,
    [Account::Mapped] => Mapped,
    [Account::Cpu] => CpuTime
} else Account::Cpu);

numbered!(Scope as v1::survey_query::Scope {
    [Scope::Roots] => Roots,
    [Scope::Traces] => Traces,
    [Scope::Everything] => Everything,
    [Scope::Heaps] => Heaps
} else Scope::Roots);
numbered!(Shape as v1::group::Shape {
    [Shape::Data] => Data,
    [Shape::Text] => Text,
    [Shape::Pointers] => Pointers,
    [Shape::Linked] => Linked,
    [Shape::Object] => Object
} else Shape::Data);

impl Wire for Option<TraceId> {
    type Form = Option<u32>;
    fn encode(self) -> Self::Form {
        self.map(Wire::encode)
    }
    fn decode(form: Self::Form) -> Self {
        form.map(Wire::decode)
    }
}

impl Wire for Losses {
    type Form = BTreeMap<String, u64>;
    fn encode(self) -> Self::Form {
        self.iter().map(|(name, count)| (name.to_owned(), count)).collect()
    }
    fn decode(form: Self::Form) -> Self {
        Self::from_names(form)
    }
}

impl Wire for Kind {
    type Form = String;
    fn encode(self) -> String {
        self.name().to_owned()
    }
    fn decode(form: String) -> Self {
        Self::named(&form)
    }
}

impl Wire for Option<End> {
    type Form = Option<v1::End>;

    fn encode(self) -> Self::Form {
        use v1::end::Reason;
        let End { at_ms, reason } = self?;
        let (reason, code) = match reason {
            EndReason::Exited { status } => (Reason::Exited, status),
            EndReason::Killed { signal } => (Reason::Killed, signal),
            EndReason::OomKilled => (Reason::OomKilled, 0),
            EndReason::Exec => (Reason::Exec, 0),
            EndReason::Detached | EndReason::Dumped => (Reason::Detached, 0),
            EndReason::Lost => (Reason::Lost, 0),
        };
        Some(v1::End { at_ms, reason: reason.into(), code })
    }

    fn decode(form: Self::Form) -> Self {
        use v1::end::Reason;
        let end = form?;
        let reason = match end.reason() {
            Reason::Exited => EndReason::Exited { status: end.code },
            Reason::Killed => EndReason::Killed { signal: end.code },
            Reason::OomKilled => EndReason::OomKilled,
            Reason::Exec => EndReason::Exec,
            Reason::Detached => EndReason::Detached,
            Reason::Lost => EndReason::Lost,
        };
        Some(End { at_ms: end.at_ms, reason })
    }
}

impl Wire for Option<Time> {
    type Form = Option<v1::Time>;

    fn encode(self) -> Self::Form {
        let time = match self? {
            Time::Ago(milliseconds) => v1::time::Time::AgoMs(milliseconds),
            Time::Absolute(moment) => v1::time::Time::UnixMs(moment),
        };
        Some(v1::Time { time: Some(time) })
    }

    fn decode(form: Self::Form) -> Self {
        Some(match form?.time? {
            v1::time::Time::AgoMs(milliseconds) => Time::Ago(milliseconds),
            v1::time::Time::UnixMs(moment) => Time::Absolute(moment),
        })
    }
}

impl From<Query> for v1::Query {
    fn from(query: Query) -> Self {
        let moment = query.at.and_then(|at| match at {
            At::Time(time) => Some(time).encode().map(v1::query::Moment::At),
            At::Peak => Some(v1::query::Moment::AtPeak(true)),
        });
        let Query { metric, filter, previous, since, until, with_history, without_surveys, .. } =
            query;
        Self {
            metric: metric.encode(),
            filter: filter.encode(),
            previous,
            since: since.encode(),
            until: until.encode(),
            moment,
            with_history,
            with_surveys: !without_surveys,
        }
    }
}

impl From<SurveyQuery> for v1::SurveyQuery {
    fn from(SurveyQuery { query, cgroup, scope }: SurveyQuery) -> Self {
        Self { query: Some(query.into()), cgroup, scope: scope.encode() }
    }
}

impl TryFrom<v1::SurveyQuery> for SurveyQuery {
    type Error = Error;

    fn try_from(v1::SurveyQuery { query, cgroup, scope }: v1::SurveyQuery) -> Result<Self> {
        Ok(Self {
            query: query.unwrap_or_default().try_into()?,
            cgroup,
            scope: Scope::decode(scope),
        })
    }
}

impl TryFrom<v1::Query> for Query {
    type Error = Error;

    fn try_from(query: v1::Query) -> Result<Self> {
        if v1::Metric::try_from(query.metric).is_err() {
            return Err(Error::Invalid(format!(
                "this daemon has no metric {}. Upgrade memtraced, or choose another --metric",
                query.metric
            )));
        }
        Ok(Self {
            metric: Wire::decode(query.metric),
            filter: Wire::decode(query.filter),
            previous: query.previous,
            with_history: query.with_history,
            without_surveys: !query.with_surveys,
            since: Wire::decode(query.since),
            until: Wire::decode(query.until),
            at: query.moment.and_then(|moment| match moment {
                v1::query::Moment::At(time) => Option::<Time>::decode(Some(time)).map(At::Time),
                v1::query::Moment::AtPeak(is_set) => is_set.then_some(At::Peak),
            }),
        })
    }
}

impl From<&Profile> for v1::Header {
    fn from(profile: &Profile) -> Self {
        let Window { since, until, at } = profile.window;
        Self {
            metric: profile.metric.encode(),
            since: since.encode(),
            until: until.encode(),
            at: at.encode(),
            watched_ms: profile.watched_ms,
            in_bursts: profile.in_bursts,
            sample_interval: profile.sample_interval,
            losses: profile.losses.clone().encode(),
            notices: profile.notices.clone(),
        }
    }
}

impl From<v1::Header> for Profile {
    fn from(header: v1::Header) -> Self {
        let v1::Header {
            metric,
            since,
            until,
            at,
            watched_ms,
            in_bursts,
            sample_interval,
            losses,
            notices,
        } = header;
        let (metric, window) =
            (Wire::decode(metric), Window { since: Tick(since), until: Tick(until), at: Tick(at) });
        let losses = Wire::decode(losses);
        Self {
            metric,
            window,
            watched_ms,
            in_bursts,
            sample_interval,
            losses,
            notices,
            ..Self::default()
        }
    }
}

impl v1::Stack {
    pub fn new(id: u32, frames: Vec<u32>, cut: Option<Cut>) -> Self {
        Self { id, frames, cut: cut.encode() }
    }
}

impl From<(Account, Change)> for v1::Change {
    fn from((account, change): (Account, Change)) -> Self {
        Self {
            account: account.encode(),
            stack: change.stack.0,
            born: change.born.encode(),
            allocated_bytes: change.allocated.bytes,
            allocated_objects: change.allocated.objects,
            freed_bytes: change.freed.bytes,
            freed_objects: change.freed.objects,
        }
    }
}

impl From<v1::Change> for (Account, Change) {
    fn from(change: v1::Change) -> Self {
        let allocated = Weight::exact(change.allocated_bytes, change.allocated_objects);
        let freed = Weight::exact(change.freed_bytes, change.freed_objects);
        (
            Wire::decode(change.account),
            Change { stack: StackId(change.stack), born: Tick(change.born), allocated, freed },
        )
    }
}

pub fn status_of(error: Error) -> Status {
    match error {
        Error::Invalid(message) => Status::invalid_argument(message),
        Error::NotCovered(message) => Status::not_found(message),
        Error::Unavailable(_) | Error::Damaged(_) => Status::failed_precondition(error.to_string()),
    }
}

pub(crate) fn error_of(status: Status) -> Error {
    let message = status.message().to_owned();
    match status.code() {
        Code::InvalidArgument => Error::Invalid(message),
        Code::NotFound => Error::NotCovered(message),
        Code::FailedPrecondition | Code::Unauthenticated | Code::PermissionDenied => {
            Error::Unavailable(message)
        }
        _ => Error::Unavailable(format!(
            "the daemon did not answer: {message}. If it has stopped, try again"
        )),
    }
}
