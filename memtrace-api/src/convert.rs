//! Between the schema's messages and the store's types, both ways.

use memtrace_profile::profile::{Frame, Metric, Profile, Sample, Slice, Window};
use memtrace_profile::query::{At, Filter, Query};
use memtrace_profile::record::{Account, Change, CodeKind, Cut, StackId, Weight};
use memtrace_profile::time::Time;
use memtrace_profile::trace::{
    End, EndReason, Flows, Levels, Pod, Point, Summary, Timeline, Trace,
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

/// An enum is a number on the wire. One that is not known is read as the last that is listed.
macro_rules! numbered {
    ($name:ty: $($value:expr => $form:expr),*) => {
        impl Wire for $name {
            type Form = i32;

            fn encode(self) -> i32 {
                [$(($value, $form as i32)),*].into_iter().find(|pair| pair.0 == self).map_or(0, |pair| pair.1)
            }

            fn decode(form: i32) -> Self {
                let pairs = [$(($value, $form as i32)),*];
                pairs.into_iter().find(|pair| pair.1 == form).unwrap_or(pairs[pairs.len() - 1]).0
            }
        }
    };
}

message!(Filter { pids, names, containers, pods, namespaces, trace; });
message!(Levels {
    heap_bytes, heap_objects, mapped_bytes, resident_bytes, anonymous_bytes, swapped_bytes, limit_bytes,
    overhead;
});
message!(Flows { watched_ms, skipped_ms, allocated_bytes, probe_hits, overhead_ns, sample_interval, losses; });
message!(Point { start, end; levels, flows });
message!(Trace {
    id, pid, name, executable, container, started_ms, resident_at_attach, anonymous_at_attach, allocators, probes, runtime, notices;
    end, pod
});
message!(Pod { namespace, name, container, workload, node; });
message!(Summary { ; trace, totals });
message!(Timeline { ; trace, points });
message!(Frame { function, file, line, inlined, library, build_id, offset; kind });
message!(Sample { trace, frames, value, variance; cut, history });
message!(Slice { seconds, held, kept, kept_variance, freed_at_this_age; });
nested!(Filter, Levels, Flows, Point, Trace);
repeated!(Point, Slice);

numbered!(Metric:
    Metric::InuseSpace => v1::Metric::InuseSpace,
    Metric::InuseObjects => v1::Metric::InuseObjects,
    Metric::AllocSpace => v1::Metric::AllocSpace,
    Metric::AllocObjects => v1::Metric::AllocObjects,
    Metric::MappedSpace => v1::Metric::MappedSpace,
    Metric::Cpu => v1::Metric::Cpu
);
numbered!(CodeKind:
    CodeKind::Kernel => v1::frame::Kind::Kernel,
    CodeKind::Java => v1::frame::Kind::Java,
    CodeKind::Jit => v1::frame::Kind::Jit,
    CodeKind::Native => v1::frame::Kind::Native
);
numbered!(Option<Cut>:
    None => v1::Cut::Whole,
    Some(Cut::TooDeep) => v1::Cut::TooDeep,
    Some(Cut::Unreadable) => v1::Cut::Unreadable,
    Some(Cut::NoUnwindTable) => v1::Cut::NoUnwindTable,
    Some(Cut::Lost) => v1::Cut::FramesLost
);
numbered!(Account:
    Account::Heap => v1::change::Account::Heap,
    Account::Mapped => v1::change::Account::Mapped,
    Account::Cpu => v1::change::Account::CpuTime
);

impl Wire for Option<Pod> {
    type Form = Option<v1::Pod>;
    fn encode(self) -> Self::Form {
        self.map(Into::into)
    }
    fn decode(form: Self::Form) -> Self {
        form.map(Into::into)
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
            EndReason::Detached => (Reason::Detached, 0),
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
        let Query { metric, filter, previous, since, until, with_history, .. } = query;
        Self {
            metric: metric.encode(),
            filter: filter.encode(),
            previous,
            since: since.encode(),
            until: until.encode(),
            moment,
            with_history,
        }
    }
}

impl TryFrom<v1::Query> for Query {
    type Error = Error;

    fn try_from(query: v1::Query) -> Result<Self> {
        if v1::Metric::try_from(query.metric).is_err() {
            return Err(Error::Invalid(format!(
                "this daemon has no metric {}. Upgrade it",
                query.metric
            )));
        }
        Ok(Self {
            metric: Wire::decode(query.metric),
            filter: Wire::decode(query.filter),
            previous: query.previous,
            with_history: query.with_history,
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
            since,
            until,
            at,
            watched_ms: profile.watched_ms,
            in_bursts: profile.in_bursts,
            sample_interval: profile.sample_interval,
            losses: profile.losses.clone(),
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
        let (metric, window) = (Wire::decode(metric), Window { since, until, at });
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
            born: change.born,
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
            Change { stack: StackId(change.stack), born: change.born, allocated, freed },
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
