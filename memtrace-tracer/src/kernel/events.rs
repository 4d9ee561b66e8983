//! Decodes the records of the ring buffer.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use bytemuck::Pod;
use memtrace_common::event::{self, Header, Kind};
use memtrace_common::ledger::{StackHash, TraceId};
use memtrace_common::unwind::{Frame, Outcome, Registers};
use memtrace_profile::trace::EndReason;

use crate::process::{Mapping, Pid};

pub(crate) enum Event {
    Trace(TraceId, TraceEvent),
    Process(Pid, LifeEvent),
}

pub(crate) enum TraceEvent {
    Stack(StackHash, RawStack),
    Snapshot { hash: StackHash, registers: Registers, bytes: Vec<u8> },
    Mapping(event::Mapping),
    Change(event::Change),
    Code { serial: u64, mapping: Mapping },
}

pub(crate) enum LifeEvent {
    Forked { parent: Pid, shares_memory: bool },
    Executed,
    Exited(EndReason),
    AnchorExited,
}

#[derive(Clone, Debug)]
pub(crate) struct RawStack {
    /// Innermost first.
    pub(crate) frames: Vec<Frame>,
    pub(crate) outcome: Outcome,
}

fn split<T: Pod>(record: &[u8]) -> Option<(T, &[u8])> {
    let (head, rest) = record.split_at_checked(size_of::<T>())?;
    Some((bytemuck::pod_read_unaligned(head), rest))
}

impl Event {
    pub(super) fn decode(record: &[u8]) -> Option<Self> {
        let (Header { kind, trace }, _) = split(record)?;
        let event = match kind {
            Kind::STACK => {
                let (stack, frames) = split::<event::Stack>(record)?;
                let frames = frames.chunks_exact(8).map(bytemuck::pod_read_unaligned).collect();
                TraceEvent::Stack(
                    stack.hash,
                    RawStack { frames, outcome: Outcome::from_code(stack.outcome) },
                )
            }
            Kind::SNAPSHOT => {
                let (event::Snapshot { hash, registers, length, .. }, bytes) = split(record)?;
                TraceEvent::Snapshot {
                    hash,
                    registers,
                    bytes: bytes.get(..length as usize)?.to_vec(),
                }
            }
            Kind::MAPPING => TraceEvent::Mapping(split(record)?.0),
            Kind::CHANGE => TraceEvent::Change(split(record)?.0),
            Kind::CODE => new_code(&split(record)?.0),
            _ => return life(split(record)?.0),
        };
        Some(Self::Trace(trace, event))
    }
}

fn new_code(code: &event::Code) -> TraceEvent {
    let components =
        code.path.get(..code.path_length as usize).unwrap_or_default().rsplit(|&byte| byte == 0);
    let path = components.fold(PathBuf::from("/"), |path, name| path.join(OsStr::from_bytes(name)));
    let mapping = Mapping {
        range: code.start..code.start + code.length.next_multiple_of(4096),
        is_accessible: true,
        is_executable: true,
        offset: code.file_offset,
        inode: code.inode,
        path,
    };
    TraceEvent::Code { serial: code.serial, mapping }
}

fn life(event::Life { header, pid, source, detail, .. }: event::Life) -> Option<Event> {
    let status = detail as i32;
    let event = match header.kind {
        Kind::FORK => LifeEvent::Forked { parent: Pid(source), shares_memory: detail != 0 },
        Kind::EXEC => LifeEvent::Executed,
        Kind::EXIT if detail == event::OOM_KILLED => LifeEvent::Exited(EndReason::OomKilled),
        Kind::EXIT if libc::WIFEXITED(status) => {
            LifeEvent::Exited(EndReason::Exited { status: libc::WEXITSTATUS(status) })
        }
        Kind::EXIT => LifeEvent::Exited(EndReason::Killed { signal: libc::WTERMSIG(status) }),
        Kind::ANCHOR_EXIT => LifeEvent::AnchorExited,
        _ => return None,
    };
    Some(Event::Process(Pid(pid), event))
}
