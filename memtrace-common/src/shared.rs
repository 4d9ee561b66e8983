//! A word of memory that several CPUs, in the kernel and outside it, use at once.

use core::cell::UnsafeCell;

/// Like `AtomicU64` with relaxed ordering, which `core` does not offer on BPF.
#[repr(transparent)]
#[derive(Default)]
pub struct Shared(UnsafeCell<u64>);

// SAFETY: every access is one aligned load, store or atomic operation.
unsafe impl Sync for Shared {}

impl Shared {
    pub const fn new(value: u64) -> Self {
        Self(UnsafeCell::new(value))
    }

    #[inline(always)]
    pub fn subtract(&self, amount: u64) -> u64 {
        self.add(amount.wrapping_neg())
    }
}

#[cfg(target_arch = "bpf")]
impl Shared {
    #[inline(always)]
    pub fn get(&self) -> u64 {
        // SAFETY: the cell is valid and aligned, and BPF loads an aligned word whole.
        unsafe { self.0.get().read_volatile() }
    }

    #[inline(always)]
    pub fn set(&self, value: u64) {
        // SAFETY: the cell is valid and aligned, and BPF stores an aligned word whole.
        unsafe { self.0.get().write_volatile(value) }
    }

    /// Adds, wrapping, and returns the sum.
    #[inline(always)]
    pub fn add(&self, amount: u64) -> u64 {
        use core::intrinsics::{AtomicOrdering, atomic_xadd};
        // SAFETY: the cell is valid and aligned.
        unsafe { atomic_xadd::<_, _, { AtomicOrdering::SeqCst }>(self.0.get(), amount) }
            .wrapping_add(amount)
    }

    /// Stores `new` if the word still holds `old`, and returns whether it did.
    #[inline(always)]
    pub fn replace_if(&self, old: u64, new: u64) -> bool {
        use core::intrinsics::AtomicOrdering::SeqCst;
        // SAFETY: the cell is valid and aligned.
        unsafe {
            core::intrinsics::atomic_cxchg::<_, { SeqCst }, { SeqCst }>(self.0.get(), old, new).1
        }
    }
}

#[cfg(not(target_arch = "bpf"))]
mod native {
    use core::sync::atomic::{AtomicU64, Ordering::SeqCst};

    impl super::Shared {
        fn atomic(&self) -> &AtomicU64 {
            // SAFETY: the cell is valid and aligned, and is only ever accessed whole.
            unsafe { AtomicU64::from_ptr(self.0.get()) }
        }

        pub fn get(&self) -> u64 {
            self.atomic().load(SeqCst)
        }

        pub fn set(&self, value: u64) {
            self.atomic().store(value, SeqCst);
        }

        /// Adds, wrapping, and returns the sum.
        pub fn add(&self, amount: u64) -> u64 {
            self.atomic().fetch_add(amount, SeqCst).wrapping_add(amount)
        }

        /// Stores `new` if the word still holds `old`, and returns whether it did.
        pub fn replace_if(&self, old: u64, new: u64) -> bool {
            self.atomic().compare_exchange(old, new, SeqCst, SeqCst).is_ok()
        }

        /// Returns the value, and leaves zero.
        pub fn take(&self) -> u64 {
            self.atomic().swap(0, SeqCst)
        }
    }
}
