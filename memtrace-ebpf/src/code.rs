//! Reports new code, and marks its addresses as unknown until userspace has caught up.

use aya_ebpf::helpers::generated::{bpf_probe_read_kernel_str, bpf_send_signal_thread};
use memtrace_common::address::Address;
use memtrace_common::event::{Code, HOLD_SIGNAL, Kind, PATH_BYTES};

use crate::maps::EVENTS;
use crate::ring::{self, Share};
use crate::settings::setting;
use crate::task::{Task, field, read_kernel};
use crate::trace::Trace;

/// The most directories and mounts between a file and the root.
const MAX_PATH_STEPS: usize = 32;

#[inline(always)]
pub(crate) fn mapped(trace: Trace, start: u64, length: u64, descriptor: Option<u32>, offset: u64) {
    let state = trace.state;
    let serial = state.new_code.add(start, start.wrapping_add(length));
    // The hold comes first, so that whoever reads the event knows that a stop is coming.
    if descriptor.is_some() && state.held.get() != 0 {
        hold(trace);
    }
    // Without this event, userspace sees the serial number run ahead, and reads /proc instead.
    if ring::admits(trace, Share::Code)
        && let Some(mut entry) = EVENTS.reserve::<Code>(0)
    {
        // SAFETY: the event is plain integers, in memory that the kernel has initialized.
        let event = unsafe { entry.assume_init_mut() };
        event.header = trace.header(Kind::CODE);
        event.serial = serial;
        event.start = Address(start);
        event.length = length;
        event.file_offset = offset;
        event.inode = 0;
        event.path_length = 0;
        if let Some(descriptor) = descriptor {
            describe_file(event, descriptor);
        }
        entry.submit(ring::WAKE_NOW);
    }
}

#[inline(always)]
fn describe_file(event: &mut Code, descriptor: u32) {
    let task = Task::current().0;
    let files: u64 = field!(task, task_files, files_table, table_files);
    let file: u64 = read_kernel(files, descriptor.wrapping_mul(8));
    event.inode = field!(file, file_inode, inode_number);

    let root: u64 = field!(task, task_fs, fs_root);
    let mut dentry: u64 = field!(file, file_dentry);
    let vfsmount: u64 = field!(file, file_mount);
    let mut mount = vfsmount.wrapping_sub(setting!(offsets.mount_vfsmount).into());
    for _ in 0..MAX_PATH_STEPS {
        // The length is read back from memory, so that the verifier has no different value to track on each path.
        // SAFETY: the field is a valid, aligned integer.
        let used = unsafe { (&raw const event.path_length).read_volatile() };
        if dentry == root || used >= PATH_BYTES as u64 {
            break;
        }
        let top: u64 = field!(mount, mount_root);
        if dentry == top {
            dentry = field!(mount, mount_point);
            mount = field!(mount, mount_parent);
            continue;
        }
        let name: u64 = field!(dentry, dentry_name);
        // SAFETY: `path` has 256 bytes to spare beyond `PATH_BYTES`; the helper checks the source.
        let written = unsafe {
            bpf_probe_read_kernel_str(
                event.path.as_mut_ptr().add(used as usize).cast(),
                256,
                name as _,
            )
        };
        event.path_length = used.wrapping_add_signed(written);
        let parent: u64 = field!(dentry, dentry_parent);
        if parent == dentry {
            break;
        }
        dentry = parent;
    }
}

/// Stops the thread for the tracer that has it under ptrace. Should that tracer die, the signal is
/// one that is ignored by default. Returns whether the thread will stop.
#[inline(always)]
pub(crate) fn hold(trace: Trace) -> bool {
    let blocked: u64 = field!(Task::current().0, task_blocked);
    // A blocked signal would stop nothing, and might be found later by `sigwait`.
    // SAFETY: the helper has no preconditions.
    let is_sent = blocked & 1 << (HOLD_SIGNAL - 1) == 0
        && unsafe { bpf_send_signal_thread(HOLD_SIGNAL) } == 0;
    trace.state.holds.add(is_sent.into());
    is_sent
}
