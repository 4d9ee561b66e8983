//! A copy of a few hundred bytes of the current thread's memory.
//!
//! A call of `bpf_probe_read_user` costs about as much for these as for one word, and a walk reads
//! words that lie close together: the next return addresses, or the fields of one Python object.

use aya_ebpf::helpers::generated::bpf_probe_read_user;
use memtrace_common::shared::Shared;

/// With one more, a thread's state would outgrow the kernel's 8 KiB size class.
const WORDS: usize = 56;
const BYTES: u64 = WORDS as u64 * 8;
/// No architecture has smaller pages. A copy stops at such a boundary, since the next page may be absent.
const PAGE_BYTES: u64 = 4096;

#[repr(C)]
pub(super) struct Window {
    start: Shared,
    /// A whole word has been copied from each of this many addresses.
    reach: Shared,
    /// The last word is never filled. It lets a read take two words without a second bounds check.
    words: [Shared; WORDS + 1],
}

impl Window {
    /// Forgets the copy, which must be done before the thread runs again.
    #[inline(always)]
    pub(super) fn close(&self) {
        self.reach.set(0);
    }

    #[inline(always)]
    pub(super) fn holds(&self, address: u64) -> bool {
        address.wrapping_sub(self.start.get()) < self.reach.get()
    }

    /// Copies the memory from `address` on. If that fails, the window is empty.
    #[inline(always)]
    pub(super) fn open(&self, address: u64) {
        let start = address & !7;
        let length = (PAGE_BYTES - start % PAGE_BYTES).min(BYTES);
        let words = self.words.as_ptr().cast_mut().cast();
        // SAFETY: the words are cells with room for `length` bytes, and the helper checks the source.
        let status = unsafe { bpf_probe_read_user(words, length as u32, start as _) };
        self.start.set(start);
        // The status is 0 or negative. A mask in place of a branch spares the verifier a path.
        self.reach.set((length - 7) & !(status >> 63) as u64);
    }

    /// The word at `address`, which need not be aligned, if it has been copied.
    #[inline(always)]
    pub(super) fn read(&self, address: u64) -> Option<u64> {
        let offset = address.wrapping_sub(self.start.get());
        let index = core::hint::black_box((offset < self.reach.get()).then_some(offset / 8)?);
        let [low, high] = self.words.get(index as usize..)?.first_chunk()?;
        let shift = offset % 8 * 8;
        Some(low.get() >> shift | high.get() << 1 << (63 - shift))
    }
}
