//! Keeps a target's file from ending the tracing of other targets.
//!
//! A target may overwrite its own libraries at any time, and reading a mapping past the new end of
//! the file raises SIGBUS. The handler puts zeros there, which any parser treats as damage.

use std::cell::Cell;
use std::ffi::c_void;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::OnceLock;

use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, sigaction};
use nix::unistd::{SysconfVar, sysconf};

/// The size of a page, which is set once the handler is in place.
static PAGE_BYTES: OnceLock<usize> = OnceLock::new();

thread_local! {
    /// Any other SIGBUS, such as one in SQLite's shared memory, must not be papered over.
    static IS_GUARDED: Cell<bool> = const { Cell::new(false) };
}

/// Runs `work`, which may read mapped files that shrink. `None` if a parser panicked over one.
pub(crate) fn guarded<T>(work: impl FnOnce() -> T) -> Option<T> {
    PAGE_BYTES.get_or_init(|| {
        let handler = SigHandler::SigAction(on_bus_error);
        let action = SigAction::new(handler, SaFlags::SA_ONSTACK, SigSet::empty());
        // SAFETY: the handler only reads plain values and makes raw system calls.
        unsafe { sigaction(Signal::SIGBUS, &action) }.expect("SIGBUS can be handled");
        sysconf(SysconfVar::PAGE_SIZE).ok().flatten().expect("pages have a size") as usize
    });
    let outer = IS_GUARDED.replace(true);
    let outcome = catch_unwind(AssertUnwindSafe(work));
    IS_GUARDED.set(outer);
    outcome.ok()
}

extern "C" fn on_bus_error(signal: i32, info: *mut libc::siginfo_t, _: *mut c_void) {
    // SAFETY: the kernel passes a valid `siginfo_t`. The page that is replaced has nothing behind it
    // any more, so no data is lost.
    unsafe {
        let is_mended = PAGE_BYTES.get().is_some_and(|&size| {
            let page = (*info).si_addr().map_addr(|address| address & !(size - 1));
            let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED;
            IS_GUARDED.get()
                && (*info).si_code == libc::BUS_ADRERR
                && libc::mmap(page, size, libc::PROT_READ, flags, -1, 0) != libc::MAP_FAILED
        });
        if !is_mended {
            libc::signal(signal, libc::SIG_DFL);
            libc::raise(signal);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use nix::sys::wait::{WaitStatus, waitpid};
    use nix::unistd::{ForkResult, fork};

    use super::*;

    /// This is a whole number of pages on any machine.
    const PIECE: usize = 1 << 16;

    #[test]
    fn the_lost_end_of_a_file_reads_as_zeros_only_inside_the_guard() {
        let mut file = tempfile::tempfile().unwrap();
        file.write_all(&vec![7; 3 * PIECE]).unwrap();
        let mapping = memmap2::MmapRaw::map_raw(&file).unwrap();
        file.set_len(PIECE as u64).unwrap();
        // SAFETY: every offset below lies inside the mapping.
        let read = |offset| unsafe { mapping.as_ptr().add(offset).read_volatile() };
        assert_eq!(guarded(|| [read(0), read(2 * PIECE)]), Some([7, 0]));

        // SAFETY: the child only reads memory and makes raw system calls.
        match unsafe { fork() }.unwrap() {
            // SAFETY: `_exit` runs none of the parent's destructors.
            ForkResult::Child => unsafe {
                libc::setrlimit(libc::RLIMIT_CORE, &libc::rlimit { rlim_cur: 0, rlim_max: 0 });
                libc::_exit(read(PIECE).into())
            },
            ForkResult::Parent { child } => {
                let status = waitpid(child, None).unwrap();
                std::assert_matches!(status, WaitStatus::Signaled(_, Signal::SIGBUS, _));
            }
        }
    }
}
