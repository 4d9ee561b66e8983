//! The context of an iterator over threads.

use aya_ebpf::cty::c_void;
use aya_ebpf::helpers::generated::bpf_seq_write;

use crate::task::Task;

/// This is the kernel's `struct bpf_iter__task`.
#[repr(C)]
pub(crate) struct ThreadVisit {
    /// A `struct bpf_iter_meta` begins with the file that the iterator writes to.
    output: &'static *mut c_void,
    task: u64,
}

impl ThreadVisit {
    /// The thread that is visited. The last visit has none.
    #[inline(always)]
    pub(crate) fn task(&self) -> Option<Task> {
        (self.task != 0).then_some(Task(self.task))
    }

    /// Adds to what userspace reads from the iterator.
    #[inline(always)]
    pub(crate) fn write(&self, bytes: &[u8]) {
        // SAFETY: the file is the iterator's own, and the bytes come with their length.
        unsafe { bpf_seq_write(self.output.cast(), bytes.as_ptr().cast(), bytes.len() as u32) };
    }
}
