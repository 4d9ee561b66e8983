//! Decodes what the programs report into the types of the rest of memtrace.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use bytemuck::Pod;
use memtrace_common::address::FileOffset;
use memtrace_common::event::{self, Ending, Header, Kind};
use memtrace_common::ledger::{ChangeKey, Clock, HeapId, StackHash};
use memtrace_common::memory::Outcome;
use memtrace_common::sampling::{self, RawWeight};
use memtrace_profile::record::{self, Account, Weight};
use memtrace_profile::time::Tick;
use memtrace_profile::trace::{EndReason, TraceId};

use crate::model::{Mapping, Pid, RawChange, RawStack};
use crate::target::page_bytes;

const _: () = assert!(sampling::VARIANCE_UNIT == record::VARIANCE_UNIT);

pub(crate) enum Event {
    Trace(TraceId, TraceEvent),
    Process(Pid, LifeEvent),
}

pub(crate) enum TraceEvent {
    Stack(StackHash, RawStack),
    /// A stack that userspace must walk, with its bytes from the stack pointer up.
    Snapshot(Box<event::Snapshot>, Vec<u8>),
    /// The words of the Python frames that belong to the next snapshot with this hash.
    PythonFrames(StackHash, RawStack),
    MappingCall(event::Mapping),
    /// A change that the maps had no room for, and the clock that it belongs to.
    Spilled(Clock, RawChange),
    /// A private heap has been destroyed while this clock held.
    HeapDestroyed(Clock, HeapId),
    Code {
        serial: u64,
        mapping: Mapping,
    },
}

pub(crate) enum LifeEvent {
    Forked {
        parent: Pid,
        shares_memory: bool,
    },
    /// The program has ended, by an exec or with its process.
    Ended(EndReason),
    LinkThreadExited,
}

fn split<T: Pod>(record: &[u8]) -> Option<(T, &[u8])> {
    let (head, rest) = record.split_at_checked(size_of::<T>())?;
    Some((bytemuck::pod_read_unaligned(head), rest))
}

impl Event {
    pub(super) fn decode(record: &[u8], cpu_period_ns: u64) -> Option<Self> {
        let (Header { kind, trace }, _) = split(record)?;
        let event = match kind {
            Kind::STACK | Kind::PYTHON_FRAMES => {
                let (event::Stack { hash, outcome, .. }, frames) = split(record)?;
                let frames =
                    frames.as_chunks::<8>().0.iter().copied().map(bytemuck::cast).collect();
                let event =
                    if kind == Kind::STACK { TraceEvent::Stack } else { TraceEvent::PythonFrames };
                event(hash, RawStack::new(frames, Outcome::from_code(outcome)))
            }
            Kind::SNAPSHOT => {
                let (snapshot, bytes) = split::<event::Snapshot>(record)?;
                TraceEvent::Snapshot(snapshot.into(), bytes.get(..snapshot.length as usize)?.into())
            }
            Kind::MAPPING => TraceEvent::MappingCall(split(record)?.0),
            Kind::CHANGE => {
                let (event::Change { clock, key, weight, is_free, .. }, _) = split(record)?;
                let mut weights = [RawWeight::default(); 2];
                weights[usize::from(is_free != 0)] = weight;
                TraceEvent::Spilled(clock, raw_change(&key, weights, clock, cpu_period_ns))
            }
            Kind::HEAP_DESTROYED => {
                let (event::HeapDestroyed { clock, heap, .. }, _) = split(record)?;
                TraceEvent::HeapDestroyed(clock, heap)
            }
            Kind::CODE => new_code(&split(record)?.0),
            _ => return life(split(record)?.0),
        };
        Some(Self::Trace(TraceId(trace), event))
    }
}

/// `weights` are what was allocated and what was freed while `clock` held.
pub(super) fn raw_change(
    &ChangeKey { stack, born, .. }: &ChangeKey,
    weights: [RawWeight; 2],
    clock: Clock,
    cpu_period_ns: u64,
) -> RawChange {
    let [allocated, freed] =
        weights.map(|RawWeight { bytes, objects, variance }| Weight { bytes, objects, variance });
    let (account, born, allocated) = match born {
        ChangeKey::CPU => {
            let samples = allocated.objects;
            (Account::Cpu, clock.second(), Weight::exact(samples * cpu_period_ns, samples))
        }
        born => (Account::Heap, born, allocated),
    };
    RawChange { account, stack, origin: stack, born: Tick(born), allocated, freed }
}

fn new_code(code: &event::Code) -> TraceEvent {
    let components =
        code.path.get(..code.path_length as usize).unwrap_or_default().rsplit(|&byte| byte == 0);
    let path = components.fold(PathBuf::from("/"), |path, name| path.join(OsStr::from_bytes(name)));
    let mapping = Mapping {
        range: code.start..code.start + code.length.next_multiple_of(page_bytes()),
        is_accessible: true,
        is_executable: true,
        // The event does not say, and only a fresh look at `/proc` is ever asked.
        is_writable: false,
        offset: FileOffset(code.file_offset),
        inode: code.inode,
        path,
    };
    TraceEvent::Code { serial: code.serial, mapping }
}

fn life(event::Life { header, pid, source, detail, .. }: event::Life) -> Option<Event> {
    let event = match header.kind {
        Kind::FORK => LifeEvent::Forked { parent: Pid(source), shares_memory: detail != 0 },
        Kind::LINK_THREAD_EXIT => LifeEvent::LinkThreadExited,
        kind => LifeEvent::Ended(end_reason(Ending { kind, detail })?),
    };
    Some(Event::Process(Pid(pid), event))
}

pub(super) fn end_reason(Ending { kind, detail }: Ending) -> Option<EndReason> {
    let status = detail as i32;
    Some(match kind {
        Kind::EXEC => EndReason::Exec,
        Kind::EXIT if detail == event::OOM_KILLED => EndReason::OomKilled,
        Kind::EXIT if libc::WIFEXITED(status) => {
            EndReason::Exited { status: libc::WEXITSTATUS(status) }
        }
        Kind::EXIT => EndReason::Killed { signal: libc::WTERMSIG(status) },
        _ => return None,
    })
}

#[cfg(test)]
mod tests {
    use memtrace_common::ledger::round_birth;
    use memtrace_profile::time::period_of;
    use proptest::prelude::*;

    use super::*;

    fn assert_rounds_with_the_store(born: u32, now: u32) {
        let (start, width) = period_of(Tick(born), Tick(now));
        let rounded = round_birth(born, now);
        assert_eq!(period_of(Tick(rounded), Tick(now)), (start, width), "{born} at {now}");
        assert!(rounded.is_multiple_of((width / 2).max(1)), "{born} at {now}");
    }

    #[test]
    fn the_kernel_rounds_every_birth_around_the_first_wide_periods_with_the_store() {
        for now in 1_800_000_000..1_800_000_256 {
            for age in 0..1200 {
                assert_rounds_with_the_store(now - age, now);
            }
        }
    }

    proptest! {
        #[test]
        fn the_kernel_rounds_a_birth_within_the_stores_period_and_to_half_its_width_at_least(
            now in 1_700_000_000..2_000_000_000_u32,
            age in (0..28_u32).prop_flat_map(|bits| 0..1_u32 << bits),
        ) {
            assert_rounds_with_the_store(now - age, now);
        }
    }
}
