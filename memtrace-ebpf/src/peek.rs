//! Reads a few bytes of a process's memory for userspace, where that may not open it.

use aya_ebpf::helpers::generated::bpf_copy_from_user_task;
use memtrace_common::kernel::Peek;

use crate::maps::PEEK;
use crate::visit::ThreadVisit;

/// Writes the bytes that userspace has asked for, if they are mapped in the visited thread.
#[inline(always)]
pub(crate) fn visit(visit: &ThreadVisit) -> Option<()> {
    let (task, &Peek { address, length }) = (visit.task()?, PEEK.get(0)?);
    let mut buffer = [0; Peek::MAX_BYTES + 1];
    let bytes = &mut buffer[..length as usize & Peek::MAX_BYTES];
    let (to, length) = (bytes.as_mut_ptr().cast(), bytes.len() as u32);
    // SAFETY: the buffer comes with its length, and the helper checks the source.
    let error = unsafe { bpf_copy_from_user_task(to, length, address as _, task.0 as _, 0) };
    (error == 0).then(|| visit.write(bytes))
}
